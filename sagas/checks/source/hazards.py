"""Identifies the calls that a replay must not repeat: nondeterministic values and side effects.

Calls are matched by qualified name, so that no library has to be imported or installed.
"""

import ast
import random
import re
from enum import Flag, auto
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from django.core.cache import BaseCache, cache, caches
from django.core.mail import get_connection
from django.core.mail.backends.base import BaseEmailBackend

from sagas.checks.source.functions import UNKNOWN, BoundMethod, Instance, ParsedFunction, is_instance


class Hazard(Flag):
    NONE = 0
    VALUE = auto()  # the call returns another value in each replay
    EFFECT = auto()  # each replay repeats the call's effect
    ALL = VALUE | EFFECT


def _compile_names(*patterns: str) -> re.Pattern[str]:
    """In ``patterns``, a dot is literal and ``*`` matches any part of a name."""
    return re.compile("|".join(patterns).replace(".", r"\.").replace("*", r"[\w.]*"))


_HTTP_METHODS = "(get|post|put|patch|delete|head|options|request|stream|send|urlopen)"
_VALUES = _compile_names(
    "datetime.(datetime.(now|utcnow)|date.today)",
    "time.(time|monotonic|perf_counter)(_ns)?",
    "_?random.(Random|SystemRandom).(?!seed)*",
    "secrets.(?!compare_digest)*",
    "(posix|nt).urandom",
    "uuid.uuid[1467]",
    "django.utils.crypto.get_random_string",
    "django.core.cache.backends.base.BaseCache.(get|get_many|get_or_set|has_key|add|incr|decr|__contains__)",
)
# These are nondeterministic only if they have no argument.
_VALUES_WITHOUT_ARGUMENTS = _compile_names("time.(localtime|gmtime|ctime|asctime)", "uuid.uuid8")
_EFFECTS = _compile_names(
    "django.core.mail.(send_mail|send_mass_mail|mail_admins|mail_managers)",
    "django.core.mail.(message.EmailMessage.send|backends.base.BaseEmailBackend.send_messages)",
    "*.email_user",
    "smtplib.SMTP.(sendmail|send_message)",
    "django[._]tasks.base.Task.enqueue",
    "celery.*.(delay|apply_async|send_task)(_on_commit)?",
    f"(requests|niquests|httpx|urllib3|aiohttp)(.api|._api|.client)?.{_HTTP_METHODS}",
    f"(requests|niquests|httpx|urllib3|aiohttp).*(Session|Client|PoolManager|ConnectionPool).{_HTTP_METHODS}",
    "urllib.request.(urlopen|urlretrieve|OpenerDirector.open)",
    "http.client.HTTPConnection.request",
)
# Methods of django.tasks and Celery whose result is enqueued like the object itself.
_CHAINED_METHODS = ("using", "s", "si", "signature", "set")


def get_hazard(function: ParsedFunction, node: ast.AST) -> Hazard:
    """Classify a call, or an ``in`` test."""
    match node:
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[container]):
            names = _get_method_names(function, container, "__contains__")
        case ast.Call(func=callee):
            names = _get_callee_names(function, callee)
            if not (node.args or node.keywords) and any(map(_VALUES_WITHOUT_ARGUMENTS.fullmatch, names)):
                return Hazard.VALUE
        case _:
            return Hazard.NONE
    if any(map(_EFFECTS.fullmatch, names)):
        return Hazard.EFFECT
    return Hazard.VALUE if any(map(_VALUES.fullmatch, names)) else Hazard.NONE


def _get_callee_names(function: ParsedFunction, node: ast.expr) -> list[str]:
    node = function.expand_alias(node)
    if isinstance(node, ast.Call) and node.args and function.resolve(node.func) is partial:
        node = node.args[0]
    value = function.resolve(node)
    value = value.func if is_instance(value, partial) else value
    if isinstance(node, ast.Attribute) and (names := _get_method_names(function, node.value, node.attr)):
        return names
    if is_instance(value, BoundMethod):
        return _qualify_method(value.owner.cls, value.function.__name__)
    if not is_instance(value, FunctionType | BuiltinFunctionType | MethodType):
        return [f"unknown.{node.attr}"] if isinstance(node, ast.Attribute) else []
    owner = getattr(value, "__self__", None)
    if owner is None or is_instance(owner, ModuleType):
        return [f"{value.__module__}.{value.__name__}"]
    return _qualify_method(owner if is_instance(owner, type) else type(owner), value.__name__)


def _get_method_names(function: ParsedFunction, owner: ast.expr, method: str) -> list[str]:
    cls = _infer_class(function, owner)
    return _qualify_method(cls, method) if cls else []


def _qualify_method(cls: type, method: str) -> list[str]:
    return [f"{base.__module__}.{base.__qualname__}.{method}" for base in cls.__mro__]


def _infer_class(function: ParsedFunction, node: ast.expr, max_depth: int = 10) -> type | None:
    node = _expand_variable(function, node)
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _CHAINED_METHODS and max_depth:
            return _infer_class(function, owner, max_depth - 1)
        case ast.Call(func=callee) if function.resolve(callee) is get_connection:
            return BaseEmailBackend
        case ast.Call(func=callee, args=[_]) if function.resolve(callee) is random.Random:
            return object  # a seeded generator is deterministic
        case ast.Subscript(value=container) if function.resolve(container) is caches:
            return BaseCache
    value: Any = function.resolve(node)
    if value is UNKNOWN or is_instance(value, ModuleType):
        return None
    if value is cache:
        return BaseCache
    cls: type = value.cls if is_instance(value, Instance) else value if is_instance(value, type) else type(value)
    return cls


def _expand_variable(function: ParsedFunction, node: ast.expr) -> ast.expr:
    """Like ``expand_alias``, and for ``with value as name`` too: clients return themselves from ``__enter__``."""
    match function.bindings.get(node.id, []) if isinstance(node, ast.Name) else []:
        case [binding] if isinstance(item := function.parents[binding], ast.withitem):
            return item.context_expr
    return function.expand_alias(node)

"""The rules that apply to a single call or statement."""

import ast
import asyncio
import inspect
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import NamedTuple

from asgiref.sync import SyncToAsync, sync_to_async
from django.db.models import Manager, Model, QuerySet

from sagas.checks.source.api_calls import JOINS, LEGS, format_label, get_api_name, get_argument, has_starred
from sagas.checks.source.functions import BoundMethod, Instance, NestedFunction, ParsedFunction, is_instance

_UNDO_INDEXES = {"saga.run": 2, "branch": 2, "saga.map": 3, "saga.add_undo": 1}
_CONCURRENCY_INDEXES = {"saga.parallel": None, "saga.map": 4}
# asyncio.run() is not listed, because it creates its own event loop.
_LOOP_NAMES = ("sleep", "gather", "wait", "wait_for", "shield", "to_thread", "as_completed", "create_task")
_EVENT_LOOP_FUNCTIONS = {
    id(getattr(asyncio, name)): name for name in (*_LOOP_NAMES, "ensure_future", "TaskGroup", "timeout", "timeout_at")
}
_ASYNC_ORM = {f"a{name}" for kind in (QuerySet, Model) for name in vars(kind) if f"a{name}" in vars(kind)}
_ASYNC_ORM |= {"aadd", "aremove", "aclear", "aset"}
_NO_LOOP = "but a body runs without an event loop."


class Finding(NamedTuple):
    code: str
    node: ast.expr | ast.stmt
    problem: str
    hint: str


def check_node(function: ParsedFunction, node: ast.AST) -> Iterator[Finding]:
    if isinstance(node, ast.Call):
        api_name = get_api_name(function, node)
        if api_name in JOINS:
            yield from _check_join(function, node, api_name)
        if api_name in _CONCURRENCY_INDEXES:
            yield from _check_group(node, api_name)
        if api_name:
            yield from _check_callable_arguments(function, node, api_name)
        elif function.is_async:
            yield from _check_event_loop(function, node)
        if api_name == "once" and isinstance(function.parents[node], ast.Await):
            problem = f"The step {format_label(node)} is awaited, but once() returns its result synchronously."
            yield Finding("E511", node, problem, "Remove `await`.")
    elif isinstance(node, ast.AsyncFor | ast.comprehension) and getattr(node, "is_async", True):
        source = function.expand_alias(node.iter)
        method = source.func.attr if isinstance(source, ast.Call) and isinstance(source.func, ast.Attribute) else ""
        if hasattr(QuerySet, method) and _is_orm(function, source):
            yield Finding("E510", node.iter, f"`async for` uses the async ORM, {_NO_LOOP}", "Use `for`.")


def _check_join(function: ParsedFunction, call: ast.Call, api_name: str) -> Iterator[Finding]:
    if api_name in ("when_all", "first_finished") and get_argument(call, None, "losers"):
        problem = f"{api_name}() has no losers, so it takes no losers=."
        yield Finding("E504", call, problem, "Remove it, or use when_any() or when().")
    if api_name == "when_all" or has_starred(call.args) or (api_name == "when" and not call.args):
        return
    required_count, handles = (_evaluate_literal(call.args[0]), call.args[1:]) if api_name == "when" else (1, call.args)
    if len(handles) == 1 and isinstance(handles[0], ast.List | ast.Tuple) and not has_starred(handles[0].elts):
        handles = handles[0].elts
    elif len(handles) == 1 and get_api_name(function, function.expand_alias(handles[0])) not in (*LEGS, "start_task"):
        return  # it may be a list
    if isinstance(required_count, int) and not 0 <= required_count <= len(handles):
        problem = f"{api_name}() requires {required_count} of {len(handles)} legs, which is impossible."
        yield Finding("E503", call, problem, "The count must be from 0 to the number of handles.")


def _check_group(call: ast.Call, api_name: str) -> Iterator[Finding]:
    if api_name == "saga.parallel" and len(call.args) < 2 and not has_starred(call.args):
        hint = "Use saga.run() for one leg, and unpack a list of branches with *."
        yield Finding("E507", call, "saga.parallel() needs at least two branches.", hint)
    argument = get_argument(call, _CONCURRENCY_INDEXES[api_name], "concurrency")
    if (
        argument is not None
        and (limit := _evaluate_literal(argument)) is not None
        and (type(limit) is not int or limit < 1)
    ):
        hint = "Pass a positive integer, or omit it for no limit."
        yield Finding("E508", argument, f"The concurrency of {api_name}() cannot be {limit!r}.", hint)


def _evaluate_literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except ValueError, TypeError:
        return None


def _check_callable_arguments(function: ParsedFunction, call: ast.Call, api_name: str) -> Iterator[Finding]:
    undo = get_argument(call, _UNDO_INDEXES[api_name], "undo") if api_name in _UNDO_INDEXES else None
    if undo is not None:
        stored = function.expand_alias(undo)
        if isinstance(stored, ast.Call) and stored.args and function.resolve(stored.func) is partial:
            stored = stored.args[0]
        if (kind := _describe_callable(function, stored)) in ("lambda", "nested function", "bound method"):
            hint = "Pass a module-level function or an activity, and bind arguments with functools.partial."
            yield Finding("E505", undo, f"The undo of {format_label(call)} is a {kind}, which cannot be stored.", hint)
    if api_name in (*JOINS, "start_task"):
        for task in call.args:
            if kind := _describe_callable(function, task):
                hint = "Write an async def and pass a call of it, as in start_task(collect(row))."
                yield Finding("E506", task, f"{api_name}() receives a {kind}, which cannot be a task.", hint)
    work = get_argument(call, 1, "work") if api_name in (*LEGS, "branch") else None
    if work is not None and (kind := _describe_callable(function, work)):
        hint = "Pass a row, an activity call such as charge(order), or functools.partial(function, …)."
        yield Finding("E506", work, f"The work of {format_label(call)} is a {kind}, which cannot be a leg.", hint)


def _describe_callable(function: ParsedFunction, node: ast.expr) -> str:
    value = function.resolve(node)
    if isinstance(function.expand_alias(node), ast.Lambda):
        return "lambda"
    if is_instance(value, FunctionType):
        return "lambda" if value.__name__ == "<lambda>" else "function that is not called"
    if is_instance(value, BoundMethod):
        return "class method" if value.is_class_method else "bound method"
    return "nested function" if is_instance(value, NestedFunction) else ""


def _check_event_loop(function: ParsedFunction, call: ast.Call) -> Iterator[Finding]:
    callee = function.resolve(call.func)
    parent = function.parents[call]
    name = _EVENT_LOOP_FUNCTIONS.get(id(callee))
    # A coroutine that is created but not awaited here may be passed to asyncio.run().
    if name and (isinstance(parent, ast.Await | ast.withitem | ast.Expr) or not inspect.iscoroutinefunction(callee)):
        hint = "Use sagas.sleep(), when_all() or start_task(), and put async I/O in an @activity."
        yield Finding("E510", call, f"asyncio.{name}() is called, {_NO_LOOP}", hint)
    if not isinstance(parent, ast.Await):
        return
    if is_instance(callee, SyncToAsync) or (
        isinstance(call.func, ast.Call) and function.resolve(call.func.func) is sync_to_async
    ):
        yield Finding("E510", call, f"sync_to_async() is awaited, {_NO_LOOP}", "Call the synchronous function.")
    is_project_method = is_instance(callee, BoundMethod) and not callee.function.__module__.startswith("django.")
    match call.func:
        case ast.Attribute(owner, method) if (
            method in _ASYNC_ORM and not is_project_method and _is_orm(function, owner)
        ):
            hint = f"Call .{method[1:]}() with no await. Put a write in once(), unless it saves self.item."
            yield Finding("E510", call, f".{method}() is the async ORM, {_NO_LOOP}", hint)


def _is_orm(function: ParsedFunction, node: ast.expr, max_depth: int = 20) -> bool:
    """Whether a chain of attributes and calls begins at a model, a manager or ``self.item``."""
    value = function.resolve(node)
    kind = value.cls if is_instance(value, Instance) else value if is_instance(value, type) else type(value)
    if issubclass(kind, Model | Manager | QuerySet):
        return True
    inner = node.func if isinstance(node, ast.Call) else node.value if isinstance(node, ast.Attribute) else None
    inner = inner or function.expand_alias(node)
    return inner is not node and max_depth > 0 and _is_orm(function, inner, max_depth - 1)

"""What a replay needs to know about the source of a body: whether it has changed, and how a call is written."""

import ast
import dis
import inspect
import linecache
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from django.apps import apps
from django.conf import settings

from sagas.call_sites import get_project_frame
from sagas.replay.identity import compute_digest

_LIBRARY_PATHS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class _SourceDigest(NamedTuple):
    value: str
    # The global functions that it covers. Rebinding one of them makes it stale.
    bindings: list[tuple[dict[str, Any], str, object]]


_digests: dict[tuple[CodeType, type], _SourceDigest] = {}


def get_source_digest(code: CodeType, namespace: dict[str, Any], workflow: type) -> str:
    """Return a digest of ``code``, and of the project's code that it may execute, as far as names show."""
    digest = _digests.get((code, workflow))
    if digest is None or any(namespace.get(name) is not value for namespace, name, value in digest.bindings):
        digest = _digests[code, workflow] = _compute_source_digest(code, namespace, workflow)
    return digest.value


def _compute_source_digest(code: CodeType, namespace: dict[str, Any], workflow: type) -> _SourceDigest:
    pending, codes = [(code, namespace)], set()
    bindings: list[tuple[dict[str, Any], str, object]] = []
    filenames: set[str | None] = set()
    while pending:
        code, namespace = pending.pop()
        if code in codes:
            continue
        codes.add(code)
        filenames.add(code.co_filename)
        names = set(_iter_names(code))
        values = {name: namespace[name] for name in names if name in namespace}
        bindings += [(namespace, name, value) for name, value in values.items() if type(value) is FunctionType]
        owners = [
            workflow,
            *(value for value in values.values() if type(value) is ModuleType or issubclass(type(value), type)),
        ]
        members = [
            inspect.getattr_static(owner, name, None) for owner in owners if _is_project_code(owner) for name in names
        ]
        # A method of a model is called on an instance whose class the code does not name.
        members += [method for name in names for method in _get_model_methods().get(name, ())]
        functions = [function for each in (*values.values(), *members) if (function := _get_function(each))]
        pending += [(function.__code__, function.__globals__) for function in functions if _is_project_code(function)]
        # A constant is covered by the file that defines it.
        filenames.update(_get_filename(owner) for owner in owners if _is_project_code(owner))
        filenames.update(
            each for name, value in values.items() if not callable(value) for each in _find_definitions(name, value)
        )
        if "settings" in values:
            filenames.add(_get_filename(sys.modules.get(settings.SETTINGS_MODULE or "")))
    parts = sorted([*map(_describe_code, codes), *(_get_file_digest(name) for name in filenames if name)])
    return _SourceDigest(compute_digest("".join(parts))[:16], bindings)


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)


def _describe_code(code: CodeType) -> str:
    constants = [
        _describe_code(each)
        if isinstance(each, CodeType)
        else sorted(map(repr, each))
        if isinstance(each, frozenset)
        else each
        for each in code.co_consts
    ]
    return compute_digest(repr((code.co_code, code.co_names, constants)))


def _get_function(value: object) -> FunctionType | None:
    if issubclass(type(value), property | staticmethod | classmethod):
        value = getattr(value, "fget", None) or getattr(value, "__func__", None)
    return inspect.unwrap(value) if type(value) is FunctionType and inspect.isfunction(inspect.unwrap(value)) else None


def _get_filename(value: object) -> str | None:
    module = value if isinstance(value, ModuleType) else sys.modules.get(getattr(value, "__module__", ""))
    return (
        value.__code__.co_filename
        if isinstance(value, FunctionType)
        else getattr(module, "__dict__", {}).get("__file__")
    )


def _is_project_code(value: object) -> bool:
    name = getattr(value, "__module__", None) or getattr(value, "__name__", "")
    if f"{name}.".startswith(("sagas.", "django.")):
        return False
    return (
        not (_get_filename(value) or _LIBRARY_PATHS[0]).startswith(_LIBRARY_PATHS)
        or apps.get_containing_app_config(name) is not None
    )


def _find_definitions(name: str, value: object) -> list[str | None]:
    modules = [
        module
        for module in list(sys.modules.values())
        if type(module) is ModuleType and vars(module).get(name, ...) is value
    ]
    return [_get_filename(module) for module in modules if type(value) is not ModuleType and _is_project_code(module)]


@cache
def _get_model_methods() -> dict[str, list[object]]:
    methods = defaultdict(list)
    for cls in {cls for model in apps.get_models() for cls in model.__mro__ if _is_project_code(cls)}:
        for name, value in vars(cls).items():
            if _get_function(value):
                methods[name].append(value)
    return methods


@cache
def _get_file_digest(filename: str) -> str:
    return compute_digest("".join(linecache.getlines(filename)))


class CallSyntax(NamedTuple):
    """The arguments of a call, by position or keyword."""

    # Those that contain a call, and so may differ on replay. None if the source does not show the arguments.
    computed: frozenset[int | str] | None = None
    literal: frozenset[int | str] = frozenset()


type CallPosition = tuple[CodeType, int]


def get_call_position() -> CallPosition:
    frame = get_project_frame()
    return frame.f_code, frame.f_lasti


@cache
def get_call_syntax(position: CallPosition, callee_name: str = "", skipped_count: int = 0) -> CallSyntax:
    """Describe the call at ``position`` or, with ``callee_name``, the call of that name in its arguments."""
    code, offset = position
    line, end_line, column, end_column = next(islice(code.co_positions(), offset // 2, None))
    node = _get_calls(code.co_filename).get((end_line, end_column))
    if node is not None and callee_name:
        calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
        node = next((each for each in calls if ast.unparse(each.func).rpartition(".")[2] == callee_name), None)
    if (
        node is None
        or any(isinstance(each, ast.Starred) for each in node.args)
        or any(not each.arg for each in node.keywords)
    ):
        return CallSyntax()
    arguments: dict[int | str, ast.expr] = {
        **dict(enumerate(node.args[skipped_count:])),
        **{str(each.arg): each.value for each in node.keywords},
    }
    computed = [key for key, value in arguments.items() if any(isinstance(each, ast.Call) for each in ast.walk(value))]
    return CallSyntax(
        frozenset(computed), frozenset(key for key, value in arguments.items() if isinstance(value, ast.Constant))
    )


@cache
def _get_calls(filename: str) -> dict[tuple[int | None, int | None], ast.Call]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
    except SyntaxError:
        return {}
    return {(node.end_lineno, node.end_col_offset): node for node in nodes if isinstance(node, ast.Call)}


def count_exception_handlers(frame: FrameType) -> int:
    """Return how many ``try`` and ``with`` blocks enclose the point at which ``frame`` is suspended."""
    return _count_exception_handlers(frame.f_code, frame.f_lasti)


@cache
def _count_exception_handlers(code: CodeType, offset: int) -> int:
    bytecode: Any = dis.Bytecode(code)
    handler_offsets = {each.offset for each in bytecode if each.opname == "PUSH_EXC_INFO"}
    targets: list[int] = []
    # The code of each handler is itself covered by the entry of the next block outwards.
    while (
        entry := next((each for each in bytecode.exception_entries if each.start <= offset < each.end), None)
    ) and entry.target not in targets:
        targets.append(offset := entry.target)
    return len(handler_offsets.intersection(targets))

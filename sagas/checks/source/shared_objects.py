"""Finds changes that a task makes to its caller's data. A replay skips a finished task, so they would be lost."""

import ast
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator

from sagas.checks.source.functions import Instance, ParsedFunction, is_instance
from sagas.checks.source.loader import SourceLoader
from sagas.checks.source.rules import Finding

_LITERALS = (ast.List, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp)
_CONTAINER_TYPES = (list, dict, set, defaultdict, OrderedDict, Counter, deque)
_MUTATING_METHODS = (
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "sort", "reverse"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "difference_update", "intersection_update"),
)


class TaskCheck:
    """Checks one task, which ``caller`` starts, and the helpers that the task calls."""

    def __init__(self, loader: SourceLoader, caller: ParsedFunction, task: ParsedFunction) -> None:
        self._loader, self._caller, self._task = loader, caller, task
        # Each function that runs in the task, with those of its parameters that hold shared containers.
        self._functions: list[tuple[ParsedFunction, set[str]]] = []

    def find_mutations(self, parameters: dict[ast.AST, str]) -> Iterator[tuple[ParsedFunction, Finding]]:
        shared = {name for argument, name in parameters.items() if _is_container_variable(self._caller, argument)}
        self._functions.append((self._task, shared))
        for function, names in self._functions:  # which grows as helpers are found
            for node in function.own_nodes:
                if target := self._find_shared_target(function, names, node):
                    problem = (
                        f"The task {self._task.node.name}() changes `{ast.unparse(target)}`, which it shares with its "
                        "caller. A finished task is not executed again, so a replay would lose the change."
                    )
                    hint = "Return the value from the task, and use the result of awaiting it."
                    yield function, Finding("E514", target, problem, hint)
                elif isinstance(node, ast.Call) and (callee := self._loader.load_callee(function, node)):
                    shared = {
                        name for argument, name in callee[1].items() if self._is_shared(function, names, argument)
                    }
                    if (callee[0], shared) not in self._functions:
                        self._functions.append((callee[0], shared))

    def _find_shared_target(self, function: ParsedFunction, names: set[str], node: ast.AST) -> ast.expr | None:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) if name in function.nonlocals:
                return node if self._find_outer_scope(function, name) else None
            case ast.Attribute(value=target, attr=method) if method in _MUTATING_METHODS:
                # The element of a container may be a row, or any other object with a method of this name.
                is_certain = not isinstance(target, ast.Subscript) or method in ("append", "extend")
                return target if is_certain and self._is_shared(function, names, target) else None
            case ast.Subscript(value=target, ctx=ast.Store() | ast.Del()) | ast.AugAssign(target=target):
                return target if self._is_shared(function, names, target) else None
        return None

    def _is_shared(self, function: ParsedFunction, names: set[str], node: ast.AST) -> bool:
        while isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice):
            node = node.value
        node = function.expand_alias(node) if isinstance(node, ast.Name) else node
        match node:
            case ast.Attribute(value=owner, attr=name) if is_instance(instance := function.resolve(owner), Instance):
                return instance in self._caller.instances.values() and any(
                    isinstance(each, ast.Attribute)
                    and each.attr == name
                    and self._caller.resolve(each.value) == instance
                    and _is_container(self._caller, self._caller.get_assigned_value(each))
                    for each in self._caller.own_nodes
                    if isinstance(getattr(each, "ctx", None), ast.Store)
                )
            case ast.Name(id=name) if name in names:
                return len(_get_assignments(function, name)) == 1
            case ast.Name(id=name) if scope := self._find_outer_scope(function, name):
                return _is_container_variable(scope, node)
        return False

    def _find_outer_scope(self, function: ParsedFunction, name: str) -> ParsedFunction | None:
        """Return the function that defines the variable, if it runs outside the task."""
        scope: ParsedFunction | None = function
        while scope is not None and (name not in scope.bindings or _declares_nonlocal(scope, name)):
            scope = scope.outer
        return None if any(scope is each for each, _ in self._functions) else scope


def _declares_nonlocal(function: ParsedFunction, name: str) -> bool:
    return any(isinstance(node, ast.Nonlocal | ast.Global) and name in node.names for node in function.own_nodes)


def _get_assignments(function: ParsedFunction, name: str) -> list[ast.AST]:
    return [each for each in function.bindings.get(name, ()) if not isinstance(function.parents[each], ast.AugAssign)]


def _is_container_variable(function: ParsedFunction, node: ast.AST) -> bool:
    assignments = _get_assignments(function, node.id) if isinstance(node, ast.Name) else []
    return bool(assignments) and all(_is_container(function, function.get_assigned_value(each)) for each in assignments)


def _is_container(function: ParsedFunction, node: ast.expr | None) -> bool:
    value = function.resolve(node) if node else None
    return isinstance(node, _LITERALS) or (is_instance(value, Instance) and value.cls in _CONTAINER_TYPES)  # type: ignore[union-attr]

"""Finds and parses the source of the project's functions."""

import ast
import contextlib
import functools
import inspect
import linecache
import sysconfig
from collections.abc import Hashable, Iterator
from types import FunctionType
from typing import Any

from django.utils.functional import cached_property

from sagas.checks.source.api_calls import has_starred
from sagas.checks.source.functions import (
    BoundMethod,
    FunctionNode,
    Instance,
    NestedFunction,
    ParsedFunction,
    is_instance,
)

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PROPERTY_TYPES = (property, cached_property, functools.cached_property)

# A function, and the parameter to which each argument of a call is bound.
type Callee = tuple[ParsedFunction, dict[ast.AST, str]]


class SourceLoader:
    """Parses each file once, and each function once for each combination of known arguments."""

    def __init__(self) -> None:
        self._nodes: dict[str, dict[tuple[int, str], FunctionNode]] = {}
        self._functions: dict[Hashable, ParsedFunction] = {}

    def load_method(self, method: object, workflow: type | None) -> ParsedFunction | None:
        """``workflow`` is the class of the first parameter, or ``None`` for a durable function."""
        if not isinstance(method, FunctionType) or (node := self._find_node(method)) is None:
            return None
        known = dict.fromkeys(_get_positional_names(node)[:1], Instance(workflow)) if workflow else {}
        return self._parse_function(node, method, known)

    def load_callee(self, caller: ParsedFunction, call: ast.Call) -> Callee | None:
        """Return the project function that ``call`` calls, and the parameter to which each argument is bound."""
        return self._load_function(caller, caller.resolve(call.func), call.args, call.keywords)

    def load_property(self, caller: ParsedFunction, node: ast.Attribute) -> ParsedFunction | None:
        """Return the getter that reading the attribute calls, if it is a property in the project."""
        descriptor = caller.resolve(node)
        if not is_instance(descriptor, _PROPERTY_TYPES) or is_instance(owner := caller.resolve(node.value), type):
            return None
        getter = next(getattr(descriptor, name) for name in ("fget", "real_func", "func") if hasattr(descriptor, name))
        method = BoundMethod(getter, owner if is_instance(owner, Instance) else Instance(type(owner)))
        callee = self._load_function(caller, method, [], [])
        return callee[0] if callee else None

    def _load_function(
        self, caller: ParsedFunction, callee: Any, args: list[ast.expr], keywords: list[ast.keyword]
    ) -> Callee | None:
        target = callee.function if is_instance(callee, BoundMethod) else callee
        # Decorators such as transaction.atomic call the function directly.
        while is_instance(target, FunctionType) and target.__globals__ is vars(contextlib):
            target = getattr(target, "__wrapped__", None)
        if is_instance(callee, NestedFunction):
            node, outer, target = callee.node, callee.outer, callee.outer.runtime_function
        elif _is_project_function(target, caller.runtime_function) and (found := self._find_node(target)):
            node, outer = found, None
        else:
            return None
        positional = _get_positional_names(node)
        instances = {positional.pop(0): callee.owner} if is_instance(callee, BoundMethod) and positional else {}
        names: dict[ast.AST, str] = {} if has_starred(args) else dict(zip(args, positional, strict=False))
        parameters = [*positional, *(each.arg for each in node.args.kwonlyargs)]
        names |= {each.value: str(each.arg) for each in keywords if each.arg in parameters}
        for argument, name in names.items():
            if is_instance(value := caller.resolve(argument), Instance):
                instances[name] = value
        return self._parse_function(node, target, instances, outer), names

    def _parse_function(
        self, node: FunctionNode, target: FunctionType, known: dict[str, Instance], outer: ParsedFunction | None = None
    ) -> ParsedFunction:
        key = (node, target, frozenset(known.items()), outer)
        if key not in self._functions:
            self._functions[key] = ParsedFunction(node, target, known, outer)
        return self._functions[key]

    def _find_node(self, function: FunctionType) -> FunctionNode | None:
        code = function.__code__
        if code.co_filename not in self._nodes:
            self._nodes[code.co_filename] = {}
            with contextlib.suppress(SyntaxError, ValueError):
                tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
                self._nodes[code.co_filename] = dict(_iter_function_nodes(tree))
        return self._nodes[code.co_filename].get((code.co_firstlineno, code.co_name))


def _iter_function_nodes(node: ast.AST) -> Iterator[tuple[tuple[int, str], FunctionNode]]:
    if isinstance(node, FunctionNode):
        yield (min([node.lineno, *(each.lineno for each in node.decorator_list)]), node.name), node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _iter_function_nodes(child)


def _get_positional_names(node: FunctionNode) -> list[str]:
    return [each.arg for each in (*node.args.posonlyargs, *node.args.args)]


def _is_project_function(target: FunctionType, caller: FunctionType) -> bool:
    """Excludes other packages, and decorated and generator functions, whose code may not run at the call."""
    if not is_instance(target, FunctionType) or hasattr(target, "__wrapped__"):
        return False
    if target.__code__.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return False
    package, filename = str(target.__module__).partition(".")[0], target.__code__.co_filename
    is_library = package == "sagas" or "-packages" in filename or filename.startswith((_STANDARD_LIBRARY, "<"))
    return not is_library or package == str(caller.__module__).partition(".")[0]

"""A function's syntax tree, and the values of its names where they are certain. No project function is called."""

import ast
import builtins
import inspect
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from django.db.models.fields.related_descriptors import ForwardManyToOneDescriptor
from django.db.models.manager import ManagerDescriptor

from sagas.call_sites import shorten_path
from sagas.definition.graph import resolve_global
from sagas.primitives.scopes import Saga, begin_saga

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
UNKNOWN = sentinel("UNKNOWN")


@dataclass(frozen=True)
class Instance:
    """An instance of a known class."""

    cls: type
    is_item: bool = False  # whether it is ``self.item``


@dataclass(frozen=True)
class BoundMethod:
    function: FunctionType
    owner: Instance
    is_class_method: bool = False


@dataclass(frozen=True)
class NestedFunction:
    """A function defined inside the one that is being analyzed."""

    node: FunctionNode
    outer: ParsedFunction


SCOPE = Instance(Saga)


class ParsedFunction:
    def __init__(
        self,
        node: FunctionNode,
        runtime_function: FunctionType,
        instances: dict[str, Instance],
        outer: ParsedFunction | None,
    ) -> None:
        self.node = node
        self.is_async = isinstance(node, ast.AsyncFunctionDef)
        self.runtime_function = runtime_function  # this function or, for a nested one, the enclosing function
        self.instances = instances  # the parameters whose class is known
        self.outer = outer
        self.parents: dict[ast.AST, ast.AST] = {}
        # The nodes that the function itself executes, excluding those of nested functions, lambdas and classes.
        self.own_nodes: dict[ast.AST, None] = {}
        self.reads: dict[str, list[ast.Name]] = defaultdict(list)
        self.bindings: dict[str, list[ast.AST]] = defaultdict(list)
        self.nonlocals: set[str] = set()
        self._resolving: set[str] = set()
        for child in (node.args, *node.body):
            self._index_node(child, node, is_own=True)

    def _index_node(self, node: ast.AST, parent: ast.AST, is_own: bool) -> None:
        self.parents[node] = parent
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            self.reads[node.id].append(node)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            self.nonlocals.update(node.names)
        elif is_own and (name := _get_bound_name(node)):
            self.bindings[name].append(node)
        if is_own:
            self.own_nodes[node] = None
        for child in ast.iter_child_nodes(node):
            self._index_node(child, node, is_own and not isinstance(node, FunctionNode | ast.Lambda | ast.ClassDef))

    def format_location(self, node: ast.expr | ast.stmt) -> str:
        return f"{shorten_path(self.runtime_function.__code__.co_filename)}:{node.lineno}"

    def is_local(self, name: str) -> bool:
        """Whether every use of the variable is in this function."""
        return name in self.bindings and name not in self.nonlocals and not {"locals", "vars", "eval"} & set(self.reads)

    def get_assigned_value(self, binding: ast.AST) -> ast.expr | None:
        """Return the right-hand side, if ``binding`` is the target of a simple assignment."""
        match self.parents[binding]:
            case ast.Assign(targets=[_], value=value) | ast.AnnAssign(value=value):
                return value
        return None

    def expand_alias(self, node: ast.expr) -> ast.expr:
        """Return the value of a variable that is assigned exactly once; otherwise ``node``."""
        if isinstance(node, ast.Name) and self.is_local(node.id) and len(self.bindings[node.id]) == 1:
            return self.get_assigned_value(self.bindings[node.id][0]) or node
        return node

    def resolve(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            return resolve_attribute(self.resolve(node.value), node.attr)
        if isinstance(node, ast.Call) and is_instance(cls := self.resolve(node.func), type):
            return Instance(cls)
        return self._resolve_name(node.id) if isinstance(node, ast.Name) else UNKNOWN

    def _resolve_name(self, name: str) -> Any:
        if name in self.nonlocals or name in self._resolving:
            return UNKNOWN
        if name in self.bindings:
            self._resolving.add(name)  # its value may reference it
            first, *others = [self._get_bound_value(name, binding) for binding in self.bindings[name]]
            self._resolving.remove(name)
            return first if all(_is_same_value(first, other) for other in others) else UNKNOWN
        if self.outer is not None:
            return self.outer._resolve_name(name)
        cells = dict(
            zip(self.runtime_function.__code__.co_freevars, self.runtime_function.__closure__ or (), strict=True)
        )
        if name not in cells:
            return resolve_global(self.runtime_function, name, vars(builtins).get(name, UNKNOWN))
        with suppress(ValueError):  # the cell is empty
            return cells[name].cell_contents
        return UNKNOWN

    def _get_bound_value(self, name: str, binding: ast.AST) -> Any:
        match binding, self.parents[binding]:
            case ast.arg(), _:
                return self.instances.get(name, UNKNOWN)
            case (ast.FunctionDef(decorator_list=[]) | ast.AsyncFunctionDef(decorator_list=[])) as node, _:
                return NestedFunction(node, self)
            case ast.alias(name=module, asname=alias), ast.Import():
                imported = _import_module(module)
                return imported if alias else _import_module(name)
            case ast.alias(name=attribute), ast.ImportFrom(module=module, level=level):
                source = _import_module(
                    "." * level + (module or ""), self.runtime_function.__globals__.get("__package__")
                )
                value = resolve_attribute(source, attribute)
                is_submodule = value is UNKNOWN and isinstance(source, ModuleType)
                return _import_module(f"{vars(source)['__name__']}.{attribute}") if is_submodule else value
            case ast.Name(), ast.withitem(context_expr=ast.Call(func=func)) if self.resolve(func) is begin_saga:
                return SCOPE
        assigned = self.get_assigned_value(binding)
        return UNKNOWN if assigned is None else self.resolve(assigned)


def _is_same_value(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) is Instance and first == second)


def _import_module(name: str, package: str | None = None) -> object:
    with suppress(Exception):  # a failing import is raised when the function executes it
        return import_module(name, package)
    return UNKNOWN


def _get_bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
        case ast.MatchMapping():
            return node.rest
    return None


def is_instance(value: object, kind: Any) -> bool:
    """``isinstance`` that does not evaluate a lazy object."""
    return issubclass(type(value), kind)


def resolve_attribute(owner: Any, name: str) -> Any:
    if is_instance(owner, ModuleType):
        with suppress(Exception):  # getattr executes a lazy import, which may fail
            return getattr(owner, name)
    if is_instance(owner, ModuleType | sentinel | BoundMethod | NestedFunction):
        return UNKNOWN
    is_class = is_instance(owner, type)
    instance = owner if is_instance(owner, Instance) else Instance(owner if is_class else type(owner))
    definition = vars(instance.cls).get("workflow_definition")
    if instance is owner and name == "item" and definition is not None:
        return Instance(definition.model, is_item=True)
    class_value = inspect.getattr_static(instance.cls, name, UNKNOWN)
    # Reading the state of a lazy object or a proxy would evaluate it.
    is_proxy = not is_class and any("__class__" in vars(base) for base in instance.cls.__mro__[:-1])
    value = class_value if instance is owner or is_proxy else inspect.getattr_static(owner, name, UNKNOWN)
    if is_instance(value, staticmethod):
        return value.__func__
    if is_instance(value, classmethod) and is_instance(value.__func__, FunctionType):
        return BoundMethod(value.__func__, instance, is_class_method=True)
    if is_instance(value, ManagerDescriptor):
        return value.manager
    if is_class or value is not class_value:
        return value
    if is_instance(value, ForwardManyToOneDescriptor):
        return Instance(value.field.related_model)
    return BoundMethod(value, instance) if is_instance(value, FunctionType) else value

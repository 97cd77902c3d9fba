"""Traces a value through a function's variables and containers, to find how it is used.

The analysis is flow-insensitive: each use of a variable counts for every value that is assigned to it.
"""

import ast
from enum import Flag, auto

from sagas.checks.source.api_calls import JOINS, get_api_name
from sagas.checks.source.functions import ParsedFunction

_INSERT_METHODS = ("append", "extend", "add", "insert")
_CONTAINERS = (list, tuple, set, dict)
_LITERALS = (ast.List, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp)


class Usage(Flag):
    NONE = 0
    AWAITED = auto()  # directly, by a join, or as a task
    JOINED = auto()  # by a join or start_task(), which makes a coroutine a task
    RETURNED = auto()
    UNKNOWN = auto()  # the value escapes the function


class DataFlow:
    def __init__(self, function: ParsedFunction, node: ast.AST) -> None:
        self._function = function
        # The variables that the value passes through.
        self.variables: list[str] = []
        self.usage = self._trace_node(node)

    def _trace_node(self, node: ast.AST) -> Usage:
        if node not in self._function.own_nodes:
            return Usage.UNKNOWN
        parent = self._function.parents[node]
        match parent:
            case ast.Await():
                return Usage.AWAITED
            case ast.Return():
                return Usage.RETURNED
            case ast.Expr() | ast.If() | ast.While() | ast.Assert() | ast.Compare() | ast.UnaryOp():
                return Usage.NONE
            case ast.Attribute(attr=name):
                return Usage.NONE if name in ("label", "result", *_INSERT_METHODS) else Usage.UNKNOWN
            case ast.Subscript(ctx=ast.Store(), value=container) if container is node:
                return Usage.NONE
            case ast.Starred() | ast.List() | ast.Tuple() | ast.Set() | ast.Dict() | ast.IfExp() | ast.BoolOp():
                return self._trace_element(node, parent)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp() | ast.BinOp():
                return self._trace_node(parent)
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                return self._trace_target(target)
            case ast.For(target=target) | ast.comprehension(target=target):
                return self._trace_target(target)
            case ast.AugAssign(target=target):
                return self._trace_container(target)
            case ast.NamedExpr(target=target):
                return self._trace_target(target) | self._trace_node(parent)
            case ast.Call() if parent.func is not node:
                return self._trace_argument(parent)
        return Usage.UNKNOWN

    def _trace_element(self, node: ast.AST, container: ast.AST) -> Usage:
        match self._function.parents[container]:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if node in values:
                if len(targets) == len(values) and not any(isinstance(each, ast.Starred) for each in targets + values):
                    return self._trace_target(targets[values.index(node)])
        return self._trace_node(container)

    def _trace_argument(self, call: ast.Call) -> Usage:
        if get_api_name(self._function, call) in (*JOINS, "start_task"):
            return Usage.AWAITED | Usage.JOINED
        callee = self._function.resolve(call.func)
        if callee is len:
            return Usage.NONE
        if any(callee is container for container in _CONTAINERS):
            return self._trace_node(call)
        if isinstance(call.func, ast.Attribute) and call.func.attr in _INSERT_METHODS:
            return self._trace_container(call.func.value)
        return Usage.UNKNOWN

    def _trace_target(self, target: ast.expr) -> Usage:
        usage = Usage.NONE
        match target:
            case ast.Subscript(value=container):
                return self._trace_container(container)
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for each in targets:
                    usage |= self._trace_target(each)
            case ast.Name(id=name) if self._function.is_local(name):
                if name not in self.variables:
                    self.variables.append(name)
                    for read in self._function.reads.get(name, ()):
                        usage |= self._trace_node(read)
            case _:
                return Usage.UNKNOWN
        return usage

    def _trace_container(self, container: ast.expr) -> Usage:
        """An element escapes unless the container was created in this function, because it may have aliases."""
        function = self._function
        if not isinstance(container, ast.Name) or not function.is_local(container.id):
            return Usage.UNKNOWN
        for binding in function.bindings[container.id]:
            value = function.get_assigned_value(binding)
            is_new = isinstance(value, _LITERALS) or (
                isinstance(value, ast.Call) and any(function.resolve(value.func) is each for each in _CONTAINERS)
            )
            if not is_new and not isinstance(function.parents[binding], ast.AugAssign):
                return Usage.UNKNOWN
        return self._trace_target(container)

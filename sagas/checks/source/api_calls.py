"""Identifies calls of this package's API."""

import ast

from sagas.checks.source.functions import SCOPE, ParsedFunction, is_instance
from sagas.functions import DurableFunction
from sagas.primitives import groups, join_functions, legs, scopes, steps
from sagas.primitives.activities import Activity

JOINS = ("when_all", "when_any", "when", "first_finished")
LEGS = ("run", "saga.run")
WAITS = (*JOINS, "saga.parallel", "saga.map", "sleep", "wait_for")

_FUNCTIONS = (
    *(join_functions.when_all, join_functions.when_any, join_functions.when, join_functions.first_finished),
    *(legs.run, legs.start_task, legs.sleep, legs.wait_for),
    *(groups.branch, scopes.begin_saga, steps.once, steps.patched),
)
_NAMES = {id(function): function.__name__ for function in _FUNCTIONS}


def get_api_name(function: ParsedFunction, node: ast.AST) -> str:
    """Return a name such as "when_all", "saga.run" or "activity", or an empty string for any other node."""
    if not isinstance(node, ast.Call):
        return ""
    if isinstance(node.func, ast.Attribute) and function.resolve(node.func.value) is SCOPE:
        return f"saga.{node.func.attr}"
    match function.expand_alias(node.func):
        case ast.Call(func=ast.Attribute(value=owner, attr="using")):
            return "activity" if is_instance(function.resolve(owner), Activity) else ""
    callee = function.resolve(node.func)
    if is_instance(callee, DurableFunction):
        return "durable"
    return "activity" if is_instance(callee, Activity) else _NAMES.get(id(callee), "")


def get_argument(call: ast.Call, index: int | None, name: str) -> ast.expr | None:
    if index is not None and index < len(call.args) and not has_starred(call.args[: index + 1]):
        return call.args[index]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def has_starred(nodes: list[ast.expr]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)


def format_label(call: ast.Call) -> str:
    label = get_argument(call, 0, "label")
    if isinstance(label, ast.Constant) and isinstance(label.value, str):
        return f'"{label.value}"'
    return ast.unparse(label or call.func)

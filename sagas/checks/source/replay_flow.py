"""Finds the hazardous calls that a replay would execute again, which are those that a wait can follow.

This is a backward data flow analysis. Each visit takes the hazards that matter after a node, and returns those that
matter before it. A wait makes all of them matter.
"""

import ast
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from django.db import transaction

from sagas.checks.source.api_calls import LEGS, get_api_name, get_argument
from sagas.checks.source.dataflow import DataFlow, Usage
from sagas.checks.source.functions import FunctionNode, Instance, ParsedFunction, is_instance
from sagas.checks.source.hazards import Hazard, get_hazard
from sagas.checks.source.loader import SourceLoader
from sagas.checks.source.rules import Finding

# These call the function that they receive, or register it, each time that the body is executed.
_HIGHER_ORDER_FUNCTIONS = (sorted, min, max, map, filter, transaction.on_commit)


@dataclass(frozen=True)
class Context:
    """The function that is being visited, and the hazards that matter after each kind of jump."""

    function: ParsedFunction
    on_return: Hazard = Hazard.NONE
    on_break: Hazard = Hazard.NONE
    on_continue: Hazard = Hazard.NONE
    # After an exception from any expression, and in addition after a `raise` statement.
    on_error: Hazard = Hazard.NONE
    on_raise: Hazard = Hazard.NONE
    in_loop: bool = False
    # In a helper that does not use this package: the call that entered it, which is the one to make a step.
    entry: tuple[ParsedFunction, ast.expr] | None = None


class ReplayFlow:
    def __init__(self, loader: SourceLoader, add_finding: Callable[[ParsedFunction, Finding], None]) -> None:
        self._loader = loader
        self._add_finding = add_finding
        self._results: dict[Hashable, Hazard] = {}
        self._active: set[ast.AST] = set()

    def check_body(self, body: ParsedFunction) -> None:
        self._visit_function(Context(body))

    def _visit_function(self, context: Context) -> Hazard:
        node = context.function.node
        if node in self._active:  # a recursive coroutine is a loop of waits
            return Hazard.ALL if context.function.is_async else context.on_return
        if context not in self._results:
            self._active.add(node)
            self._results[context] = self._visit_all(node.body, context.on_return, context)
            self._active.remove(node)
        return self._results[context]

    def _visit_all(self, nodes: Iterable[ast.AST | None], after: Hazard, context: Context) -> Hazard:
        for node in reversed([*filter(None, nodes)]):
            after = self._visit_node(node, after, context)
        return after

    def _visit_node(self, node: ast.AST, after: Hazard, context: Context) -> Hazard:
        visit_all = partial(self._visit_all, context=context)
        match node:
            case ast.Return(value=value):
                return visit_all([value], context.on_return)
            case ast.Raise(exc=exception):
                return visit_all([exception], context.on_raise | context.on_error)
            case ast.Break():
                return context.on_break
            case ast.Continue():
                return context.on_continue
            case ast.If():
                return visit_all([node.test], visit_all(node.body, after) | visit_all(node.orelse, after))
            case ast.IfExp():
                return visit_all([node.test], visit_all([node.body], after) | visit_all([node.orelse], after))
            case ast.Match():
                before = after
                for case in node.cases:
                    before |= visit_all([case.guard], visit_all(case.body, after) | before)
                return visit_all([node.subject], before)
            case ast.While():
                loop_context = replace(context, on_break=after)
                return self._visit_loop([node.test], node.body, visit_all(node.orelse, after), loop_context)
            case ast.For() | ast.AsyncFor():
                on_exit = visit_all(node.orelse, after) if isinstance(node, ast.For) else Hazard.ALL
                return visit_all(
                    [node.iter], self._visit_loop([], node.body, on_exit, replace(context, on_break=after))
                )
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                first, *others = node.generators
                elements = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
                return visit_all([first.iter], self._visit_loop([], [*first.ifs, *others, *elements], after, context))
            case ast.Try() | ast.TryStar():
                return self._visit_try(node, after, context)
            case ast.With():
                return visit_all([*node.items, *node.body], after)
            case ast.AsyncWith():
                return self._visit_async_with(node, after, context)
            case ast.Await(value=value):
                is_inline = isinstance(value, ast.Call) and self._loader.load_callee(context.function, value)
                return visit_all([value], after if is_inline else Hazard.ALL)
            case ast.Assign(targets=targets, value=value) if _are_item_fields(context.function, targets):
                return self._visit_recorded([value], after, context)
            case ast.AugAssign() | ast.AnnAssign() if _are_item_fields(context.function, [node.target]):
                return self._visit_recorded([node.value], after, context)
            case ast.AnnAssign():
                return visit_all([node.value], after)
            case ast.NamedExpr() if Hazard.EFFECT in after:  # the value escapes from a recorded expression
                return visit_all([node.value], Hazard.ALL)
            case ast.Call():
                return self._visit_call(node, after, context)
            case ast.Compare():
                self._check_hazard(node, after, context)
            case ast.Attribute(ctx=ast.Load()) if getter := self._loader.load_property(context.function, node):
                self._visit_helper(getter, node, after, context)
        is_deferred = isinstance(node, FunctionNode | ast.Lambda | ast.ClassDef)
        return after if is_deferred else visit_all(ast.iter_child_nodes(node), after)

    def _visit_loop(
        self, test: Sequence[ast.AST], body: Sequence[ast.AST | None], on_exit: Hazard, context: Context
    ) -> Hazard:
        head, previous = on_exit, None
        while head != previous:
            inner = replace(context, on_continue=head, in_loop=True)
            previous, head = head, head | self._visit_all(test, head | self._visit_all(body, head, inner), inner)
        return head

    def _visit_try(self, node: ast.Try | ast.TryStar, after: Hazard, context: Context) -> Hazard:
        after = self._visit_all(node.finalbody, after, context)
        if node.finalbody:  # every jump executes it, and then continues
            jumps = ("on_return", "on_break", "on_continue", "on_error", "on_raise")
            hazards = {jump: self._visit_all(node.finalbody, getattr(context, jump), context) for jump in jumps}
            context = replace(context, **hazards)  # type: ignore[arg-type]
        on_error = context.on_error
        for handler in node.handlers:
            on_error |= self._visit_all(handler.body, after, context)
        after = self._visit_all(node.orelse, after, context)
        return self._visit_all(node.body, after, replace(context, on_error=on_error)) | on_error

    def _visit_async_with(self, node: ast.AsyncWith, after: Hazard, context: Context) -> Hazard:
        if not any(get_api_name(context.function, item.context_expr) == "begin_saga" for item in node.items):
            return self._visit_all([*node.items, *node.body], after, context)
        # A scope that is left without complete() waits for its undos.
        statements = list(node.body)
        while statements and not _is_complete_call(context.function, statements[-1]):
            statements.pop()
        if not statements:  # it completes on some paths only, or in a helper
            return self._visit_all(node.body, after, replace(context, on_raise=Hazard.ALL))
        after = self._visit_all(node.body[len(statements) :], after, context)
        return self._visit_all(statements, after, replace(context, on_raise=Hazard.ALL, on_return=Hazard.ALL))

    def _visit_recorded(self, nodes: Sequence[ast.AST | None], after: Hazard, context: Context) -> Hazard:
        """Visit expressions whose value is recorded, so that only their effects matter."""
        mask = ~Hazard.VALUE
        inner = replace(context, on_error=context.on_error & mask, on_raise=context.on_raise & mask)
        return after | self._visit_all(nodes, after & mask, inner)

    def _visit_call(self, call: ast.Call, after: Hazard, context: Context) -> Hazard:
        function = context.function
        api_name = get_api_name(function, call)
        self._check_hazard(call, after, context)
        if callee := self._loader.load_callee(function, call):
            helper = callee[0]
            if not helper.is_async or isinstance(function.parents.get(call), ast.Await):
                after |= self._visit_helper(helper, call, after, context)
            elif DataFlow(function, call).usage & (Usage.AWAITED | Usage.RETURNED):
                self._visit_function(Context(helper))  # a finished task is never executed again
        elif isinstance(target := function.expand_alias(call.func), ast.Lambda):
            self._visit_callback(target, after, context)
        arguments: list[ast.expr] = [*call.args, *(keyword.value for keyword in call.keywords)]
        if api_name == "saga.map":
            self._visit_callback(get_argument(call, 1, "fn"), after, replace(context, in_loop=True))
        elif any(function.resolve(call.func) is each for each in _HIGHER_ORDER_FUNCTIONS):
            for argument in arguments:
                self._visit_callback(argument, after, context)
        recorded = [] if context.in_loop else _get_recorded_arguments(function, call, api_name, arguments)
        for argument in reversed(arguments):
            after = (self._visit_recorded if argument in recorded else self._visit_all)([argument], after, context)
        return self._visit_node(call.func, after, context)

    def _visit_callback(self, node: ast.expr | None, after: Hazard, context: Context) -> None:
        if node is None or node in self._active:
            return
        self._active.add(node)
        target = context.function.expand_alias(node)
        call = target.body if isinstance(target, ast.Lambda) else ast.copy_location(ast.Call(node, [], []), node)
        self._visit_node(call, after, context)
        self._active.remove(node)

    def _visit_helper(self, helper: ParsedFunction, node: ast.expr, after: Hazard, context: Context) -> Hazard:
        uses_api = helper.is_async or any(get_api_name(helper, each) for each in helper.own_nodes)
        entry = None if uses_api else context.entry or (context.function, node)
        return self._visit_function(replace(context, function=helper, on_return=after, entry=entry))

    def _check_hazard(self, node: ast.expr, after: Hazard, context: Context) -> None:
        if not after | context.on_error:
            return
        hazard = get_hazard(context.function, node) & (after | context.on_error)
        if not hazard:
            return
        caller, entry = context.entry or (context.function, node)
        source, subject = ast.unparse(entry), f"`{_format_expression(node)}`"
        if entry is not node:
            subject += f", called from {caller.format_location(entry)},"
        if hazard is Hazard.VALUE:
            has_no_arguments = isinstance(entry, ast.Call) and not (entry.args or entry.keywords)
            step = source.removesuffix("()") if has_no_arguments else f"lambda: {source}"
            problem = f"{subject} comes before a wait, and each replay would get another value from it."
            finding = Finding(
                "E512", node, problem, f'Record the value: once("{_suggest_label(caller, entry)}", {step}).'
            )
        else:
            problem = f"{subject} comes before a wait, so each replay would repeat its effect."
            hint = f"Move `{_format_expression(entry)}` into a function decorated with @activity, and await that."
            finding = Finding("E513", node, problem, hint)
        self._add_finding(context.function, finding)


def _are_item_fields(function: ParsedFunction, targets: Sequence[ast.expr]) -> bool:
    for target in targets:
        match target:
            case ast.Tuple(elts=elements) if _are_item_fields(function, elements):
                continue
            case ast.Attribute(value=value, attr=name) if is_instance(owner := function.resolve(value), Instance):
                if owner.is_item and any(name in (each.name, each.attname) for each in owner.cls._meta.concrete_fields):
                    continue
        return False
    return True


def _is_complete_call(function: ParsedFunction, statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and get_api_name(function, statement.value) == "saga.complete"


def _get_recorded_arguments(
    function: ParsedFunction, call: ast.Call, api_name: str, arguments: list[ast.expr]
) -> list[ast.expr]:
    if api_name in ("activity", "durable"):
        return arguments
    if api_name == "once":
        return arguments[1:]  # the label identifies the step
    if api_name in (*LEGS, "branch", "saga.add_undo"):  # partial() holds the arguments of a function leg or an undo
        return [each for each in arguments[1:] if isinstance(each, ast.Call) and function.resolve(each.func) is partial]
    return []


def _format_expression(node: ast.expr) -> str:
    if isinstance(node, ast.Call) and (node.args or node.keywords):
        return f"{ast.unparse(node.func)}(…)"
    return ast.unparse(node)


def _suggest_label(function: ParsedFunction, node: ast.expr) -> str:
    """Return the variable that the statement assigns, or else the name of the function or property."""
    statement: ast.AST | None = node
    while statement is not None and not isinstance(statement, ast.stmt):
        statement = function.parents.get(statement)
    match statement, node.func if isinstance(node, ast.Call) else node:
        case (ast.Assign(targets=[ast.Name(id=name)]), _) | (_, ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return "value"

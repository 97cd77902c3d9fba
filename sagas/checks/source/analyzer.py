"""Analyzes each body and the helpers that it calls, and finds legs and waits that are never awaited."""

import ast
import inspect
from dataclasses import dataclass, field

from django.core.checks import CheckMessage

from sagas.checks.messages import build_message
from sagas.checks.source.api_calls import LEGS, WAITS, format_label, get_api_name, get_argument
from sagas.checks.source.dataflow import DataFlow, Usage
from sagas.checks.source.functions import ParsedFunction
from sagas.checks.source.loader import SourceLoader
from sagas.checks.source.replay_flow import ReplayFlow
from sagas.checks.source.rules import Finding, check_node
from sagas.checks.source.shared_objects import TaskCheck
from sagas.definition.workflows import WorkflowDefinition

# A value that must be joined or awaited: the function that created it, and the finding to report if it is not.
type AwaitObligation = tuple[ParsedFunction, Finding]


@dataclass
class Summary:
    function: ParsedFunction
    returned: list[AwaitObligation] = field(default_factory=list)
    # For each call of a helper: its summary, and the parameter to which each argument is bound.
    calls: dict[ast.AST, tuple[Summary, dict[ast.AST, str]]] = field(default_factory=dict)
    is_complete: bool = False


class Analyzer:
    def __init__(self) -> None:
        self.messages: dict[tuple[str, ast.AST], CheckMessage] = {}
        self.patch_names: set[str] = set()
        self._loader = SourceLoader()
        self._summaries: dict[ParsedFunction, Summary] = {}

    def analyze_workflow(self, definition: WorkflowDefinition) -> None:
        self._definition = definition
        timers = [timer.method for each in definition.timers.values() for timer in each.values()]
        for method in (*definition.bodies.values(), *definition.handlers.values(), *timers):
            owner = None if definition.function else definition.workflow
            if function := self._loader.load_method(inspect.unwrap(method), owner):
                summary = self._analyze_function(function)
                # A decorator may await the return value.
                for obligation in summary.returned if function.runtime_function is method else ():
                    self._add_finding(*obligation)
                if method in definition.bodies.values():
                    ReplayFlow(self._loader, self._add_finding).check_body(function)

    def _add_finding(self, function: ParsedFunction, finding: Finding) -> None:
        location = function.format_location(finding.node)
        message = build_message(finding.code, self._definition, f"{location}: {finding.problem}", finding.hint)
        self.messages.setdefault((finding.code, finding.node), message)

    def _analyze_function(self, function: ParsedFunction) -> Summary:
        if function in self._summaries:
            return self._summaries[function]
        summary = self._summaries[function] = Summary(function)
        for node in function.own_nodes:
            for finding in check_node(function, node):
                self._add_finding(function, finding)
            if isinstance(node, ast.Call):
                self._analyze_call(summary, node)
        for node in function.own_nodes:
            if isinstance(node, ast.With | ast.AsyncWith):
                self._check_scopes(summary, node)
        summary.is_complete = True
        return summary

    def _analyze_call(self, summary: Summary, call: ast.Call) -> None:
        function = summary.function
        api_name = get_api_name(function, call)
        if not api_name:
            self._analyze_helper(summary, call)
        elif api_name in LEGS:
            variable = "".join(f", assigned to `{each}`," for each in DataFlow(function, call).variables[-1:])
            problem = f"The leg {format_label(call)}{variable} is never joined, so its result or error would be lost."
            finding = Finding("E501", call, problem, "Await it, or pass it to when_all().")
            self._require_await(summary, call, (function, finding))
        elif api_name in WAITS:
            finding = _build_await_finding(call, api_name)
            match function.parents[call]:
                case ast.Assign(targets=[ast.Tuple()], value=v) | ast.For(iter=v) | ast.Subscript(value=v) if v is call:
                    self._add_finding(function, finding)
                case _:
                    self._require_await(summary, call, (function, finding))
        elif api_name == "patched" and isinstance(name := get_argument(call, 0, "name"), ast.Constant):
            self.patch_names.add(str(name.value))
        elif api_name == "durable":
            self._require_await(summary, call, (function, _build_await_finding(call, ast.unparse(call.func))))
        elif api_name == "activity":
            problem = f"The activity {ast.unparse(call.func)} is called but never started."
            hint = "In a body, add `await`. In a handler or timer, call .enqueue() on it."
            self._require_await(summary, call, (function, Finding("E502", call, problem, hint)))

    def _require_await(self, summary: Summary, value: ast.AST, obligation: AwaitObligation) -> None:
        usage = DataFlow(summary.function, value).usage
        if usage is Usage.NONE:
            self._add_finding(*obligation)
        elif usage is Usage.RETURNED:
            summary.returned.append(obligation)

    def _analyze_helper(self, summary: Summary, call: ast.Call) -> None:
        function = summary.function
        if (callee := self._loader.load_callee(function, call)) is None:
            return
        helper, parameters = callee
        if helper.is_async:
            usage = DataFlow(function, call).usage
            if usage is Usage.NONE:
                self._add_finding(function, _build_await_finding(call, ast.unparse(call.func)))
            if Usage.AWAITED not in usage:  # a coroutine that escapes may run in another event loop
                return
            if Usage.JOINED in usage:
                for owner, finding in TaskCheck(self._loader, function, helper).find_mutations(parameters):
                    self._add_finding(owner, finding)
        helper_summary = self._analyze_function(helper)
        summary.calls[call] = helper_summary, parameters
        result = function.parents[call] if helper.is_async else call
        if not helper.is_async or isinstance(result, ast.Await):
            for obligation in list(helper_summary.returned):
                self._require_await(summary, result, obligation)

    def _check_scopes(self, summary: Summary, block: ast.With | ast.AsyncWith) -> None:
        function = summary.function
        for item in block.items:
            call, name = item.context_expr, item.optional_vars
            if get_api_name(function, call) != "begin_saga":
                continue
            if isinstance(block, ast.With):
                hint = "Use `async with begin_saga() as saga:`, in an async def."
                self._add_finding(function, Finding("E509", call, "begin_saga() requires `async with`.", hint))
            elif name is None or (isinstance(name, ast.Name) and not _can_complete(summary, name.id, block, set())):
                problem = "This saga scope never calls complete(), so its legs are always undone."
                hint = "Call saga.complete() inside the `async with` block, once its work has succeeded."
                self._add_finding(function, Finding("E509", call, problem, hint))


def _can_complete(summary: Summary, name: str, block: ast.AST, visited: set[tuple[ParsedFunction, str]]) -> bool:
    function = summary.function
    if not function.is_local(name):
        return True
    block_nodes = set(ast.walk(block))
    for read in function.reads.get(name, ()):
        parent = function.parents[read]
        if read in function.own_nodes and read not in block_nodes:
            continue
        if isinstance(parent, ast.Attribute) and parent.attr in ("run", "parallel", "map", "add_undo"):
            continue
        call = function.parents[parent] if isinstance(parent, ast.keyword) else parent
        helper, parameters = summary.calls.get(call, (None, {}))
        if helper is None or not helper.is_complete or read not in parameters:
            return True
        if (helper.function, parameters[read]) not in visited:
            visited.add((helper.function, parameters[read]))
            if _can_complete(helper, parameters[read], helper.function.node, visited):
                return True
    return False


def _build_await_finding(call: ast.Call, name: str) -> Finding:
    return Finding("E502", call, f"{name}() is never awaited.", "Add `await`.")

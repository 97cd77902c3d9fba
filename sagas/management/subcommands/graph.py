from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from sagas.definition import registry
from sagas.definition.graph import Edge, EdgeKind, get_edges
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import RunStatus
from sagas.management.cli import find_workflow

HELP = "Print a workflow as a Mermaid or Graphviz diagram."

_FILL_COLORS = frozendict({RunStatus.SUCCEEDED: "#d4edda", RunStatus.FAILED: "#f8d7da", RunStatus.CANCELLED: "#e2e3e5"})
_DOT_STYLES = frozendict({EdgeKind.EVENT: "", EdgeKind.BODY: ", style=bold", EdgeKind.TIMER: ", style=dashed"})


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("workflow", nargs="?", help="The name or class name of a workflow. Default: every workflow.")
    parser.add_argument("--format", default="mermaid", help="mermaid (the default) or dot.")


def run_subcommand(command: BaseCommand, **options: Any) -> None:
    render = {"mermaid": _render_mermaid, "dot": _render_dot}.get(options["format"].strip().casefold())
    if render is None:
        raise CommandError(f"--format must be mermaid or dot; got {options['format']!r}.")
    name = options["workflow"]
    definitions = [find_workflow(name)] if name else [each for _, each in sorted(registry.definitions.items())]
    if not definitions:
        raise CommandError("No workflow is defined. Declare one in an installed app's workflows.py.")
    command.stdout.write("\n".join(render(definitions)))


def _get_node_ids(index: int, definition: WorkflowDefinition) -> dict[str, str]:
    """A state's name could be a keyword of the diagram's language."""
    return {name: f"w{index}s{state_index}" for state_index, name in enumerate(definition.states)}


def _get_edge_label(definition: WorkflowDefinition, edge: Edge) -> str:
    if edge.kind is EdgeKind.EVENT:
        return str(definition.events[edge.name].label)
    return f"{edge.name}()" if edge.kind is EdgeKind.BODY else f"{edge.name} (timer)"


def _render_mermaid(definitions: list[WorkflowDefinition]) -> Iterator[str]:
    def escape_text(label: object) -> str:
        return "".join(each if each.isalnum() or each in " _.,()" else f"#{ord(each)};" for each in str(label))

    yield "stateDiagram-v2"
    class_lines = []
    is_nested = len(definitions) > 1
    indent = " " * (8 if is_nested else 4)
    for index, definition in enumerate(definitions):
        ids = _get_node_ids(index, definition)
        if is_nested:
            yield f'    state "{escape_text(definition.name)}" as w{index} {{'
        for name, state in definition.states.items():
            yield f'{indent}state "{escape_text(state.label)}" as {ids[name]}'
        yield from (f"{indent}[*] --> {ids[name]}" for name, state in definition.states.items() if state.initial)
        for edge in get_edges(definition):
            yield f"{indent}{ids[edge.source]} --> {ids[edge.target]}: {escape_text(_get_edge_label(definition, edge))}"
        for name, state in definition.states.items():
            if state.outcome:
                yield f"{indent}{ids[name]} --> [*]"
                class_lines.append(f"    class {ids[name]} {state.outcome}")
        if is_nested:
            yield "    }"
    yield from (f"    classDef {outcome} fill:{fill},color:#000" for outcome, fill in _FILL_COLORS.items())
    yield from class_lines


def _render_dot(definitions: list[WorkflowDefinition]) -> Iterator[str]:
    def escape_text(label: object) -> str:
        escapes = {"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"}
        return '"' + "".join(escapes.get(each, each if each.isprintable() else " ") for each in str(label)) + '"'

    yield "digraph sagas {"
    yield '    node [shape=box, style="rounded,filled", fillcolor=white]'
    for index, definition in enumerate(definitions):
        ids = _get_node_ids(index, definition)
        yield f"    subgraph cluster_{index} {{"
        yield f"        label={escape_text(definition.name)}"
        yield f"        w{index}start [shape=point, fillcolor=black]"
        for name, state in definition.states.items():
            style = f', peripheries=2, fillcolor="{_FILL_COLORS[state.outcome]}"' if state.outcome else ""
            yield f"        {ids[name]} [label={escape_text(state.label)}{style}]"
            if state.initial:
                yield f"        w{index}start -> {ids[name]}"
        for edge in get_edges(definition):
            label = escape_text(_get_edge_label(definition, edge))
            yield f"        {ids[edge.source]} -> {ids[edge.target]} [label={label}{_DOT_STYLES[edge.kind]}]"
        yield "    }"
    yield "}"

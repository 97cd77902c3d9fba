"""The states and transitions of a workflow, optionally with the path that a run took. The browser lays them out."""

import json
from collections import defaultdict
from collections.abc import Container, Mapping

from django.utils.translation import gettext as _

from sagas.definition.graph import get_edges
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import HistoryKind, RunStatus
from sagas.formatting import get_badge_class, get_display_status, humanize_name
from sagas.models import HistoryEntry, Run
from sagas.queries.undos import get_undo


def build_diagram(run: Run, definition: WorkflowDefinition) -> str:
    def get_current_name(name: str) -> str:
        state = definition.get_state(name)
        return state.name if state else ""

    history = HistoryEntry.objects.filter(run=run).exclude(target="").order_by()
    transitions = history.values_list("source", "target", "kind").distinct()
    taken = {(get_current_name(source), get_current_name(target)): kind for source, target, kind in transitions}
    current = get_current_name(run.state)
    attributes: dict[str, dict[str, object]] = {
        name: {"visited": any(name in endpoints for endpoints in taken), "current": name == current}
        for name in definition.states
    }
    if current and (run.status == RunStatus.STUCK or get_undo(run)):
        attributes[current]["cssClass"] = get_badge_class(get_display_status(run).status)
    return _serialize_graph(definition, attributes, taken)


def build_workflow_diagram(definition: WorkflowDefinition, captions: Mapping[str, str], live: Container[str]) -> str:
    """Show a caption in each state, and highlight the states in ``live``."""
    attributes = {name: {"caption": captions[name], "visited": name in live} for name in definition.states}
    return _serialize_graph(definition, attributes, {})


def _serialize_graph(
    definition: WorkflowDefinition, attributes: Mapping[str, Mapping[str, object]], taken: Mapping[tuple[str, str], str]
) -> str:
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    kinds: dict[tuple[str, str], set[str]] = defaultdict(set)
    for edge in get_edges(definition):
        label = str(definition.events[edge.name].label) if edge.kind == "event" else humanize_name(edge.name)
        labels[edge.source, edge.target].append(label)
        kinds[edge.source, edge.target].add(edge.kind)
    for endpoints, kind in taken.items():
        # Transitions that the code does not declare: a cancellation, a restart or an uncaught failure.
        if all(endpoints) and endpoints not in labels:
            labels[endpoints].append(_("Ended") if kind == HistoryKind.BODY else str(HistoryKind(kind).label))
    states = [
        {
            "name": name,
            "label": str(state.label),
            "cssClass": get_badge_class(state.outcome or ""),
            "terminal": bool(state.outcome),
            **attributes[name],
        }
        for name, state in definition.states.items()
    ]
    edges = [
        {
            "source": source,
            "target": target,
            # A state has one body, so its name would be the same on each of its edges.
            "label": "" if kinds[source, target] == {"body"} else " / ".join(dict.fromkeys(names)),
            "timer": kinds[source, target] == {"timer"},
            "taken": (source, target) in taken,
        }
        for (source, target), names in labels.items()
    ]
    return json.dumps({"states": states, "transitions": edges})

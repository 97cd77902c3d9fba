"""Detects a replay of unchanged code that passes a recorded call different arguments."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.db.models import Model

from sagas.errors import CodeMismatch
from sagas.models import VisitRecord
from sagas.replay.identity import compute_digest, describe_value
from sagas.replay.source import CallSyntax
from sagas.serialization import codec

# For each argument, by position or keyword: a digest, and a short description.
type ArgumentPreviews = dict[str, tuple[str, str]]

_MAX_PREVIEW_LENGTH = 80


class CallArguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    syntax: CallSyntax

    def get_previews(self) -> ArgumentPreviews:
        """Rows are part of the call's identity, and neither a literal nor a function can be compared."""
        return {
            str(key): _build_preview(describe_value(value))
            for key, value in (*enumerate(self.args), *self.kwargs.items())
            if key not in self.syntax.literal and not isinstance(value, Model) and not callable(value)
        }

    def encode_previews(self) -> str:
        return codec.dump_json(previews) if (previews := self.get_previews()) else ""


class Drift(NamedTuple):
    record: VisitRecord
    argument: str
    recorded_value: str
    replayed_value: str
    is_computed: bool

    def build_error(self, call_site: str) -> CodeMismatch:
        label, name = (
            self.record.label,
            f"number {int(self.argument) + 1}" if self.argument.isdigit() else self.argument,
        )
        error = CodeMismatch(
            f'The replay passed "{label}" at {call_site} another value for the argument {name} than '
            "the recorded call, although the code has not changed. The value's source is not recorded.",
            'Compute it in a step, as in once("label", function), and retry. The recorded call is not repeated.',
            code="argument_drift",
            subject=f"{label} {name}",
        )
        error.location, error.values = call_site, {"recorded": self.recorded_value, "replayed": self.replayed_value}
        return error


def find_drifts(
    record: VisitRecord, recorded: ArgumentPreviews, replayed: ArgumentPreviews, syntax: CallSyntax
) -> list[Drift]:
    computed = None if syntax.computed is None else {str(key) for key in syntax.computed}
    return [
        Drift(record, key, recorded[key][1], preview, computed is None or key in computed)
        for key, (digest, preview) in replayed.items()
        if key in recorded and recorded[key][0] != digest
    ]


def get_stored_previews(arguments: str) -> ArgumentPreviews:
    """Return the previews of an activity's recorded arguments."""
    _, (_, *args), (_, *pairs) = json.loads(arguments)
    nodes = [*enumerate(args), *zip(pairs[::2], pairs[1::2], strict=True)]
    return {
        str(key): (compute_digest(_normalize(node)), _build_preview(codec.format_value(codec.dump_json(node)))[1])
        for key, node in nodes
    }


def _normalize(node: Any) -> str:
    """A set's order varies by process, and a row's model may have been renamed."""
    if type(node) is not list:
        return repr(node)
    parts = [_normalize(each) for each in node[1 + (node[0] == "row") :]]
    return f"{node[0]}({','.join(sorted(parts) if node[0] in ('set', 'frozenset') else parts)})"


def _build_preview(description: str) -> tuple[str, str]:
    suffix = "…" * (len(description) > _MAX_PREVIEW_LENGTH)
    return compute_digest(description)[:12], description[:_MAX_PREVIEW_LENGTH] + suffix

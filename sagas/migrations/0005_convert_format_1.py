"""Converts the values that format 1 encoded in strings. Each table is updated in SQL, or read a page at a time."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db import migrations
from django.db.models import F, TextField, Value
from django.db.models.functions import Concat, Replace, StrIndex, Substr

from sagas.serialization.failures import FailureInfo

PAGE_SIZE = 500
RENAMED_VALUES = {
    ("Run", "body_status"): {"due": "not_started", "woken": "runnable"},
    ("Job", "kind"): {
        "ended": "child_finished",
        "retime": "reschedule_timers",
        "reundo": "undo_retry",
        "timeout": "join_timeout",
    },
    ("Step", "kind"): {"copy": "snapshot", "mark": "marker"},
    ("Leg", "disposition"): {
        "lost": "cancelled",
        "stopped": "sibling_failed",
        "outlived": "scope_completed",
        "unwound": "scope_unwound",
        "released": "committed",
    },
    ("Compensation", "status"): {"held": "registered", "kept": "retained", "owed": "pending"},
}
# Format 1 stored any datetime, including those that PostgreSQL's driver cannot read back.
MIN_DATETIME, MAX_DATETIME = datetime(1000, 1, 3, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
UNBOUNDED_FIELDS = {"Job": ("due_at", "ready_at"), "Leg": ("due_at", "settled_at"), "Join": ("deadline", "decided_at")}
EXCEPTION_PATTERN = re.compile(r"(?:^|\. )(\w+) at (\S+\.py:\d+): ")


def convert_format_1(apps: Any, schema_editor: Any) -> None:
    def get_rows(model_name: str) -> Any:
        return apps.get_model("sagas", model_name).objects.using(schema_editor.connection.alias)

    for model_name, field_names in UNBOUNDED_FIELDS.items():
        for field_name in field_names:
            for lookup, limit in (("lt", MIN_DATETIME), ("gt", MAX_DATETIME)):
                value = limit_timestamp(limit.timestamp())
                get_rows(model_name).filter(**{f"{field_name}__{lookup}": value}).update(**{field_name: value})
    for (model_name, field_name), values in RENAMED_VALUES.items():
        for old_value, new_value in values.items():
            get_rows(model_name).filter(**{field_name: old_value}).update(**{field_name: new_value})
    convert_lists(get_rows("Run"), "visited_states", '"')
    convert_lists(get_rows("Join"), "winner_positions", "")
    convert_legs(get_rows("Leg"))
    split_calls(get_rows("Compensation"), "function", "arguments")
    convert_jobs(get_rows("Job"))
    convert_held_events(get_rows("Run"), get_rows("Message"))
    # Format 1 kept reasons and errors when it erased values, so `prune --erase-values` must visit those trees again.
    get_rows("Run").filter(values_erased=True).update(values_erased=False)
    convert_errors(get_rows("Run").filter(status="stuck"), "exception")
    convert_errors(get_rows("Leg").filter(status__in=("running", "stuck")), "activity_in_doubt")
    convert_errors(get_rows("Compensation"), "undo_failed")
    store_fingerprints(get_rows("Leg"))
    store_fingerprints(get_rows("Compensation"))
    fill_history_fields(get_rows("Run"), get_rows("HistoryEntry"))
    # Whether an existing body is parked in a try block is not known, so each is replayed when its visit ends.
    get_rows("Run").filter(body_status__in=("parked", "runnable")).update(needs_cleanup=True)


def limit_timestamp(timestamp: float) -> datetime:
    timestamp = min(max(timestamp, MIN_DATETIME.timestamp()), MAX_DATETIME.timestamp())
    return datetime.fromtimestamp(timestamp, UTC if settings.USE_TZ else None)


def iter_rows(rows: Any) -> Iterator[Any]:
    page = list(rows.order_by("pk")[:PAGE_SIZE])
    while page:
        yield from page
        page = list(rows.filter(pk__gt=page[-1].pk).order_by("pk")[:PAGE_SIZE])


def convert_lists(rows: Any, field_name: str, quote: str) -> None:
    """Rewrite space-separated items as JSON text. The next migration changes the column's type."""
    items = Replace(field_name, Value(" "), Value(f"{quote},{quote}"), output_field=TextField())
    as_json = Concat(Value(f"[{quote}"), items, Value(f"{quote}]"), output_field=TextField())
    rows.exclude(**{field_name: ""}).update(**{field_name: as_json})
    rows.filter(**{field_name: ""}).update(**{field_name: "[]"})


def split_calls(rows: Any, function_field: str, arguments_field: str) -> None:
    """A call was the function's path, a space and the arguments. Pruning left only the path."""
    calls = rows.exclude(**{arguments_field: ""})
    has_space = {f"{arguments_field}__contains": " "}
    # MariaDB assigns from left to right, so the arguments come last.
    calls.exclude(**has_space).update(**{function_field: F(arguments_field), arguments_field: ""})
    space_index = StrIndex(arguments_field, Value(" "))
    calls.update(
        **{
            function_field: Substr(arguments_field, 1, space_index - 1, output_field=TextField()),
            arguments_field: Substr(arguments_field, space_index + 1, output_field=TextField()),
        }
    )


def convert_legs(legs: Any) -> None:
    legs.filter(kind="child").update(child_workflow=F("arguments"), arguments="")
    for leg in iter_rows(legs.filter(kind="event").exclude(arguments="").only("arguments")):
        legs.filter(pk=leg.pk).update(event_id=leg.arguments, arguments="")
    split_calls(legs, "function", "arguments")
    split_calls(legs, "undo_function", "undo_arguments")


def convert_jobs(jobs: Any) -> None:
    jobs.filter(kind="child_finished").update(message=F("arguments"), arguments="")
    for job in iter_rows(jobs.filter(kind="timer").exclude(arguments="")):
        timestamp = json.loads(job.arguments)
        start_at = None if timestamp is None else limit_timestamp(timestamp)
        jobs.filter(pk=job.pk).update(timer_start_at=start_at, arguments="")
    split_calls(jobs, "function", "arguments")
    for job in iter_rows(jobs.filter(kind="undo")):
        # The second line was the leg's result, which is the last positional argument.
        arguments, _, leg_result = job.arguments.partition("\n")
        if leg_result:
            tag, args, kwargs = json.loads(arguments)
            arguments = json.dumps([tag, [*args, json.loads(leg_result)], kwargs], separators=(",", ":"))
        jobs.filter(pk=job.pk).update(arguments=arguments)


def convert_held_events(runs: Any, held_events: Any) -> None:
    for run in iter_rows(runs.exclude(held="").only("held", "entered_at")):
        events = json.loads(run.held)
        for name, (data, actor_key) in events.items():
            held_events.create(run_id=run.pk, name=name, data=data, actor_key=actor_key, created_at=run.entered_at)
        runs.filter(pk=run.pk).update(held_event_count=len(events))


def convert_errors(rows: Any, code: str) -> None:
    for row in iter_rows(rows.exclude(error="").only("error")):
        error, separator, traceback = row.error.partition("\n\nTraceback")
        details = {"code": code, "message": error}
        if match := EXCEPTION_PATTERN.search(error):
            summary, message = error[: match.start(1)].strip(), error[match.end() :]
            details |= {"summary": summary, "exception_type": match[1], "location": match[2], "message": message}
        rows.filter(pk=row.pk).update(error=error, error_details=details, traceback=(separator + traceback).lstrip())


def store_fingerprints(records: Any) -> None:
    stuck = records.filter(run__status="stuck", status="stuck", error_details__isnull=False)
    for record_id, details in stuck.values_list("id", "error_details"):
        records.filter(id=record_id).update(error_fingerprint=FailureInfo(**details).fingerprint)


def fill_history_fields(runs: Any, history: Any) -> None:
    for run_id in runs.filter(status__in=("stuck", "unwinding"), outcome="cancelled").values_list("pk", flat=True):
        if entry := history.filter(run=run_id, kind="cancelled").order_by("pk").last():
            runs.filter(pk=run_id).update(outcome_reason=entry.reason)
    # Only the text of an existing entry tells an undo from its activity. A retry follows the entry that it repairs.
    repairs = history.filter(kind__in=("stuck", "retried", "undo_skipped")).exclude(name="").order_by("pk")
    is_undo: dict[object, bool] = {}
    for pk, run_id, kind, name, reason in repairs.values_list("pk", "run", "kind", "name", "reason"):
        if kind == "stuck":
            is_undo[run_id, name] = reason.startswith('The undo of "')
        if is_undo.get((run_id, name)):
            history.filter(pk=pk).update(is_undo=True)


class Migration(migrations.Migration):
    dependencies = [("sagas", "0004_add_models")]

    operations = [migrations.RunPython(convert_format_1)]

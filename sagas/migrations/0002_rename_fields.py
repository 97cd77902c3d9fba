from django.db import migrations

RENAMED_FIELDS = {
    "run": {
        "body": "body_status",
        "faulted": "is_body_stuck",
        "cause": "error_fingerprint",
        "position": "last_position",
        "visit_floor": "visit_start_position",
        "code_stamp": "code_version",
        "visited": "visited_states",
        "activities": "activity_count",
        "calling_off": "cancelling_count",
        "undos_owed": "pending_undo_count",
        "stuck_work": "stuck_count",
        "state_changes": "transition_count",
    },
    "job": {
        "deaths": "crash_count",
        "forgiven": "attempt_offset",
        "attempts": "attempt_count",
        "deferrals": "deferral_count",
        "token": "lease_token",
        "target": "record_id",
        "data": "arguments",
        "abort": "cancel_requested",
        "lane": "scheduling_class",
    },
    "step": {"line": "call_site", "taken": "is_consumed", "assigned": "assignments", "rank": "sequence_number"},
    "leg": {
        "line": "call_site",
        "fate": "disposition",
        "wakes": "is_awaited",
        "seen": "snapshot_number",
        "rank": "sequence_number",
        "work": "arguments",
        "undo": "undo_arguments",
    },
    "join": {
        "line": "call_site",
        "total": "total_count",
        "needed": "required_count",
        "succeeded": "succeeded_count",
        "failed": "failed_count",
        "started": "started_count",
        "winners": "winner_positions",
        "seen": "snapshot_number",
    },
    "compensation": {"undo": "arguments", "argument": "leg_result", "rank": "sequence_number"},
}


class Migration(migrations.Migration):
    dependencies = [("sagas", "0001_initial")]

    operations = [
        # RenameField does not update an index's field names. The next migration adds this index again.
        migrations.RemoveIndex("job", "sagas_job_due"),
        migrations.RenameModel("Receipt", "IdempotencyKey"),
        *[
            migrations.RenameField(model_name, old_name, new_name)
            for model_name, names in RENAMED_FIELDS.items()
            for old_name, new_name in names.items()
        ],
    ]

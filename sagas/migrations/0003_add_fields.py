import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sagas", "0002_rename_fields"),
    ]

    operations = [
        migrations.RenameIndex(
            model_name="idempotencykey",
            new_name="sagas_idempotencykey_run",
            old_name="sagas_receipt_run",
        ),
        migrations.AddField(
            model_name="compensation",
            name="error_details",
            field=models.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="compensation",
            name="error_fingerprint",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
        migrations.AddField(
            model_name="compensation",
            name="function",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="compensation",
            name="options",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="compensation",
            name="traceback",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="heartbeat",
            name="is_stopped",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="historyentry",
            name="is_undo",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="historyentry",
            name="on_behalf_of_key",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
        migrations.AddField(
            model_name="historyentry",
            name="on_behalf_of_name",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
        migrations.AddField(
            model_name="idempotencykey",
            name="payload_digest",
            field=models.CharField(blank=True, default="", max_length=64),
        ),
        migrations.AddField(
            model_name="idempotencykey",
            name="status_code",
            field=models.IntegerField(default=200),
        ),
        migrations.AddField(
            model_name="job",
            name="budget_key",
            field=models.CharField(blank=True, default="", max_length=32),
        ),
        migrations.AddField(
            model_name="job",
            name="fired_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="function",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="job",
            name="is_throttled",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="leased_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="message",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="job",
            name="options",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="job",
            name="priority",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="timer_start_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="trace_context",
            field=models.CharField(blank=True, default="", max_length=55),
        ),
        migrations.AddField(
            model_name="join",
            name="source_digest",
            field=models.CharField(blank=True, default="", max_length=16),
        ),
        migrations.AddField(
            model_name="leg",
            name="child_workflow",
            field=models.CharField(blank=True, default="", max_length=200),
        ),
        migrations.AddField(
            model_name="leg",
            name="error_details",
            field=models.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="leg",
            name="error_fingerprint",
            field=models.CharField(blank=True, default="", max_length=255),
        ),
        migrations.AddField(
            model_name="leg",
            name="event_id",
            field=models.UUIDField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="leg",
            name="function",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="leg",
            name="options",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="leg",
            name="source_digest",
            field=models.CharField(blank=True, default="", max_length=16),
        ),
        migrations.AddField(
            model_name="leg",
            name="traceback",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="leg",
            name="undo_function",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="leg",
            name="undo_options",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="run",
            name="changed_positions",
            field=models.JSONField(blank=True, default=list),
        ),
        migrations.AddField(
            model_name="run",
            name="cleanup_status",
            field=models.CharField(
                blank=True,
                choices=[("not_started", "Not Started"), ("parked", "Parked"), ("runnable", "Runnable")],
                default="",
                max_length=11,
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="error_details",
            field=models.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="has_work_item",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="held_event_count",
            field=models.IntegerField(default=0),
        ),
        migrations.AddField(
            model_name="run",
            name="needs_cleanup",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="outcome_reason",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="run",
            name="priority",
            field=models.IntegerField(default=0, verbose_name="priority"),
        ),
        migrations.AddField(
            model_name="run",
            name="traceback",
            field=models.TextField(blank=True, default=""),
        ),
        migrations.AddField(
            model_name="step",
            name="source_digest",
            field=models.CharField(blank=True, default="", max_length=16),
        ),
        migrations.AlterField(
            model_name="compensation",
            name="status",
            field=models.CharField(
                choices=[
                    ("registered", "On the stack"),
                    ("retained", "Kept until the run ends"),
                    ("pending", "Pending"),
                    ("running", "Running"),
                    ("stuck", "Stuck"),
                    ("done", "Done"),
                    ("skipped", "Skipped"),
                ],
                max_length=10,
                verbose_name="status",
            ),
        ),
        migrations.AlterField(
            model_name="heartbeat",
            name="kind",
            field=models.CharField(choices=[("worker", "Worker"), ("sweep", "Sweep")], max_length=10),
        ),
        migrations.AlterField(
            model_name="historyentry",
            name="kind",
            field=models.CharField(
                choices=[
                    ("started", "Started"),
                    ("event", "Event"),
                    ("held", "Event held"),
                    ("dropped", "Event never applied"),
                    ("body", "Body ended"),
                    ("timer", "Timer"),
                    ("cancelled", "Cancelled"),
                    ("stuck", "Stuck"),
                    ("retried", "Retried"),
                    ("restarted", "Restarted"),
                    ("undo_skipped", "Undo skipped"),
                    ("activity_failed", "Activity failed"),
                    ("cleanup_skipped", "Cleanup skipped"),
                    ("late_result", "Late result"),
                    ("acknowledged", "Late result acknowledged"),
                    ("abandoned", "Attempt abandoned"),
                    ("claimed", "Claimed"),
                    ("released", "Released"),
                    ("assigned", "Assigned"),
                    ("mail_failed", "Mail not sent"),
                ],
                max_length=15,
                verbose_name="what",
            ),
        ),
        migrations.AlterField(
            model_name="idempotencykey",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="idempotency_keys",
                to="sagas.run",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="kind",
            field=models.CharField(
                choices=[
                    ("advance", "Advance"),
                    ("child_finished", "Child Finished"),
                    ("cancel", "Cancel"),
                    ("reschedule_timers", "Reschedule Timers"),
                    ("collect_messages", "Collect Messages"),
                    ("timer", "Timer"),
                    ("sleep", "Sleep"),
                    ("join_timeout", "Join Timeout"),
                    ("undo_retry", "Undo Retry"),
                    ("activity", "Activity"),
                    ("undo", "Undo"),
                    ("work_item_due", "Work Item Due"),
                    ("notification", "Notification"),
                ],
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="join",
            name="decision",
            field=models.CharField(
                blank=True,
                choices=[("met", "Met"), ("failed", "Failed"), ("timed_out", "Timed out"), ("abandoned", "Abandoned")],
                default="",
                max_length=9,
                verbose_name="decision",
            ),
        ),
        migrations.AlterField(
            model_name="join",
            name="kind",
            field=models.CharField(
                choices=[("all", "All legs"), ("quorum", "Quorum"), ("first", "First to finish"), ("group", "Group")],
                max_length=6,
                verbose_name="kind",
            ),
        ),
        migrations.AlterField(
            model_name="leg",
            name="disposition",
            field=models.CharField(
                blank=True,
                choices=[
                    ("cancelled", "Cancelled because it was no longer needed"),
                    ("sibling_failed", "Cancelled because another branch failed"),
                    ("scope_completed", "Cancelled because its scope completed first"),
                    ("scope_unwound", "Unwound with its scope"),
                    ("visit_ended", "Cancelled because the run left the state"),
                    ("committed", "Completed with its scope"),
                    ("detached", "Continues independently"),
                ],
                default="",
                max_length=15,
            ),
        ),
        migrations.AlterField(
            model_name="leg",
            name="kind",
            field=models.CharField(
                choices=[
                    ("child", "Child run"),
                    ("activity", "Activity"),
                    ("function", "Function"),
                    ("task", "Task"),
                    ("sleep", "Sleep"),
                    ("event", "Wait for an event"),
                    ("undo", "Undo"),
                ],
                max_length=8,
                verbose_name="kind",
            ),
        ),
        migrations.AlterField(
            model_name="leg",
            name="status",
            field=models.CharField(
                choices=[
                    ("queued", "Queued"),
                    ("running", "Running"),
                    ("stuck", "Stuck"),
                    ("succeeded", "Succeeded"),
                    ("failed", "Failed"),
                    ("cancelled", "Cancelled"),
                ],
                max_length=9,
                verbose_name="status",
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="body_status",
            field=models.CharField(
                blank=True,
                choices=[("not_started", "Not Started"), ("parked", "Parked"), ("runnable", "Runnable")],
                default="",
                max_length=11,
            ),
        ),
        migrations.AlterField(
            model_name="step",
            name="kind",
            field=models.CharField(
                choices=[
                    ("once", "Step"),
                    ("items", "Items of a map"),
                    ("event", "Event kept for wait_for"),
                    ("reads", "Recorded reads"),
                    ("snapshot", "Snapshot of the row"),
                    ("marker", "Replay marker"),
                ],
                max_length=10,
                verbose_name="kind",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["scheduling_class", "due_at"], name="sagas_job_due"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["priority", "scheduling_class", "due_at"], name="sagas_job_priority"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["budget_key", "is_throttled", "-priority", "id"], name="sagas_job_budget"),
        ),
    ]

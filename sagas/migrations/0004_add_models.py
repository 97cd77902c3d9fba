import uuid

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("auth", "0012_alter_user_first_name_max_length"),
        ("sagas", "0003_add_fields"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Budget",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=200)),
                ("rate", models.IntegerField(blank=True, null=True)),
                ("concurrency", models.IntegerField(blank=True, null=True)),
                ("due_at", models.DateTimeField(blank=True, null=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["due_at"], name="sagas_budget_due")],
            },
        ),
        migrations.CreateModel(
            name="BulkOperation",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                ("id", models.UUIDField(default=uuid.uuid7, editable=False, primary_key=True, serialize=False)),
                ("model_label", models.CharField(max_length=255)),
                ("action", models.TextField()),
                ("is_truncated", models.BooleanField(default=False)),
                ("background_run", models.UUIDField(blank=True, null=True)),
                ("created_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="CodeVersion",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("first_seen_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Delegation",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "user",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "delegate",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                ("starts_at", models.DateTimeField(verbose_name="starts")),
                ("ends_at", models.DateTimeField(verbose_name="ends")),
            ],
            options={
                "verbose_name": "delegation",
                "verbose_name_plural": "delegations",
                "indexes": [
                    models.Index(fields=["delegate", "ends_at"], name="sagas_delegation_delegate"),
                    models.Index(fields=["user", "ends_at"], name="sagas_delegation_user"),
                ],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("ends_at__gt", models.F("starts_at"))),
                        name="sagas_delegation_period",
                        violation_error_message="The end must be later than the start.",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="FunctionCall",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid7, editable=False, primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sagas.run",
                    ),
                ),
                ("workflow", models.CharField(max_length=200)),
                ("status", models.CharField(max_length=10)),
                ("key", models.TextField(blank=True, default="")),
                ("key_digest", models.CharField(blank=True, max_length=64, null=True, unique=True)),
                ("run_after", models.DateTimeField(blank=True, null=True)),
                ("arguments", models.TextField(blank=True, default="")),
                ("result", models.TextField(blank=True, default="")),
            ],
            options={
                "verbose_name": "function call",
                "verbose_name_plural": "function calls",
                "permissions": (("view_function_runs", "Can see the runs and schedules of durable functions"),),
                "default_permissions": (),
                "indexes": [models.Index(fields=["run"], name="sagas_functioncall_run")],
            },
        ),
        migrations.CreateModel(
            name="LateResult",
            fields=[
                ("id", models.UUIDField(editable=False, primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="late_results",
                        to="sagas.run",
                    ),
                ),
                ("label", models.CharField(blank=True, default="", max_length=200)),
                ("finished_at", models.DateTimeField(verbose_name="finished")),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["run"], name="sagas_lateresult_run")],
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                ("id", models.UUIDField(default=uuid.uuid7, editable=False, primary_key=True, serialize=False)),
                ("workflow", models.CharField(blank=True, default="", max_length=200, verbose_name="workflow")),
                ("name", models.CharField(max_length=200, verbose_name="event")),
                ("value", models.TextField(blank=True, default="", verbose_name="value")),
                ("value_digest", models.CharField(blank=True, default="", max_length=64)),
                ("key_digest", models.CharField(blank=True, max_length=64, null=True, unique=True)),
                ("data", models.TextField(blank=True, default="")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("delivered", "Delivered"),
                            ("rejected", "Rejected"),
                            ("expired", "Expired"),
                        ],
                        default="pending",
                        max_length=10,
                        verbose_name="status",
                    ),
                ),
                ("reason", models.TextField(blank=True, default="", verbose_name="reason")),
                (
                    "run",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="messages",
                        to="sagas.run",
                    ),
                ),
                ("created_at", models.DateTimeField(verbose_name="published")),
                ("expires_at", models.DateTimeField(blank=True, null=True, verbose_name="expires")),
                ("sweep_at", models.DateTimeField(blank=True, null=True)),
                ("finished_at", models.DateTimeField(blank=True, null=True)),
                ("is_republished", models.BooleanField(default=False, verbose_name="published again")),
            ],
            options={
                "verbose_name": "message",
                "verbose_name_plural": "messages",
                "default_permissions": ("view", "change"),
                "indexes": [
                    models.Index(fields=["run", "status"], name="sagas_message_run"),
                    models.Index(fields=["value_digest", "status"], name="sagas_message_value"),
                    models.Index(fields=["sweep_at"], name="sagas_message_sweep"),
                    models.Index(fields=["status", "finished_at"], name="sagas_message_status"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Occurrence",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                ("id", models.UUIDField(editable=False, primary_key=True, serialize=False)),
                ("workflow", models.CharField(max_length=200)),
                ("scheduled_at", models.DateTimeField()),
                (
                    "trigger",
                    models.CharField(
                        choices=[("schedule", "Schedule"), ("manual", "Run now"), ("backfill", "Backfill")],
                        max_length=10,
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[("queued", "Queued"), ("started", "Started"), ("skipped", "Skipped")], max_length=10
                    ),
                ),
                (
                    "skip_reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("overlap", "An earlier run had not finished"),
                            ("missed", "No worker ran within the catch-up period"),
                            ("paused", "The schedule was paused"),
                            ("operator", "It was removed from the queue"),
                        ],
                        default="",
                        max_length=10,
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sagas.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["workflow", "scheduled_at"], name="sagas_occurrence_time"),
                    models.Index(fields=["workflow", "status", "scheduled_at"], name="sagas_occurrence_status"),
                    models.Index(fields=["run"], name="sagas_occurrence_run"),
                ],
            },
        ),
        migrations.CreateModel(
            name="RateToken",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid7, editable=False, primary_key=True, serialize=False)),
                ("budget_key", models.CharField(max_length=32)),
                ("expires_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["budget_key", "expires_at"], name="sagas_ratetoken_expiry")],
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                ("workflow", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("expression", models.CharField(max_length=255)),
                ("time_zone", models.CharField(max_length=100)),
                ("recorded_until", models.DateTimeField()),
                ("paused_at", models.DateTimeField(blank=True, null=True)),
                ("has_queued_occurrences", models.BooleanField(default=False)),
            ],
            options={
                "verbose_name": "schedule",
                "verbose_name_plural": "schedules",
                "permissions": (("manage_schedules", "Can pause, resume, run and backfill schedules"),),
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="TaskAttempt",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid7, editable=False, primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sagas.run",
                    ),
                ),
                ("worker_id", models.CharField(max_length=255)),
                ("started_at", models.DateTimeField()),
                ("finished_at", models.DateTimeField(blank=True, null=True)),
                ("return_value", models.TextField(blank=True, default="")),
                ("exception_class_path", models.CharField(blank=True, default="", max_length=255)),
                ("traceback", models.TextField(blank=True, default="")),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["run"], name="sagas_taskattempt_run")],
            },
        ),
        migrations.CreateModel(
            name="WorkItem",
            fields=[
                ("id", models.UUIDField(editable=False, primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="work_items",
                        to="sagas.run",
                    ),
                ),
                ("workflow", models.CharField(max_length=200, verbose_name="workflow")),
                ("state", models.CharField(max_length=100, verbose_name="state")),
                ("visit", models.IntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[("open", "Open"), ("completed", "Completed"), ("cancelled", "Cancelled")],
                        max_length=10,
                        verbose_name="status",
                    ),
                ),
                ("title", models.TextField(blank=True, default="")),
                (
                    "assignee",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                ("is_claimed", models.BooleanField(default=False)),
                ("priority", models.IntegerField(default=0, verbose_name="priority")),
                ("due_at", models.DateTimeField(blank=True, null=True, verbose_name="due")),
                ("sort_at", models.DateTimeField()),
                ("opened_at", models.DateTimeField(verbose_name="opened")),
                ("closed_at", models.DateTimeField(blank=True, null=True, verbose_name="closed")),
            ],
            options={
                "verbose_name": "work item",
                "verbose_name_plural": "work items",
                "permissions": (("assign_workitem", "Can assign work items"),),
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["run", "visit"], name="sagas_workitem_run"),
                    models.Index(fields=["assignee", "status"], name="sagas_workitem_assignee"),
                    models.Index(
                        fields=["status", "-priority", "sort_at", "opened_at"], name="sagas_workitem_priority"
                    ),
                    models.Index(fields=["status", "sort_at", "-priority", "opened_at"], name="sagas_workitem_due"),
                ],
            },
        ),
        migrations.CreateModel(
            name="BulkItem",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "operation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="items",
                        to="sagas.bulkoperation",
                    ),
                ),
                ("object_id", models.TextField()),
                ("name", models.TextField(blank=True, default="")),
                ("url", models.TextField(blank=True, default="")),
                ("selected_run_id", models.UUIDField(blank=True, null=True)),
                ("visit", models.IntegerField(default=0)),
                ("is_processed", models.BooleanField(default=False)),
                ("rejection", models.TextField(blank=True, default="")),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["operation", "is_processed", "id"], name="sagas_bulkitem_progress")],
            },
        ),
        migrations.CreateModel(
            name="Participant",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "item",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="participants",
                        to="sagas.workitem",
                    ),
                ),
                (
                    "role",
                    models.CharField(
                        choices=[("assignee", "Assignee"), ("candidate", "Candidate"), ("excluded", "Excluded")],
                        max_length=10,
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "group",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="auth.group",
                    ),
                ),
                ("group_name", models.CharField(blank=True, max_length=150, null=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["item", "role"], name="sagas_participant_item"),
                    models.Index(fields=["user", "role"], name="sagas_participant_user"),
                    models.Index(fields=["group"], name="sagas_participant_group"),
                    models.Index(fields=["group_name"], name="sagas_participant_name"),
                ],
            },
        ),
    ]

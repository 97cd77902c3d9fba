import django.db.models.deletion
from django.db import migrations, models

import sagas.models.base


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Heartbeat",
            fields=[
                ("name", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("kind", models.CharField(max_length=10)),
                ("seen_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Join",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=sagas.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("visit", models.IntegerField()),
                ("position", models.IntegerField()),
                ("label", models.CharField(blank=True, default="", max_length=200)),
                ("rows_digest", models.CharField(blank=True, default="", max_length=24)),
                ("arguments_digest", models.CharField(blank=True, default="", max_length=24)),
                ("line", models.CharField(blank=True, default="", max_length=255)),
                ("created_at", models.DateTimeField(verbose_name="started")),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("all", "All"),
                            ("quorum", "Quorum"),
                            ("first", "First to finish"),
                            ("group", "Group"),
                        ],
                        max_length=6,
                        verbose_name="kind",
                    ),
                ),
                ("total", models.IntegerField(default=0)),
                ("needed", models.IntegerField(default=0)),
                ("succeeded", models.IntegerField(default=0)),
                ("failed", models.IntegerField(default=0)),
                ("started", models.IntegerField(default=0)),
                ("concurrency", models.IntegerField(blank=True, null=True)),
                ("fail_fast", models.BooleanField(default=False)),
                ("deadline", models.DateTimeField(blank=True, null=True)),
                ("expired", models.BooleanField(default=False)),
                (
                    "decision",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("met", "Met"),
                            ("failed", "Failed"),
                            ("timed_out", "Timed out"),
                            ("abandoned", "Abandoned"),
                        ],
                        default="",
                        max_length=9,
                    ),
                ),
                ("decided_at", models.DateTimeField(blank=True, null=True, verbose_name="decided")),
                ("winners", models.TextField(blank=True, default="")),
                ("seen", models.IntegerField(default=0)),
            ],
            options={
                "verbose_name": "join",
                "verbose_name_plural": "joins",
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Leg",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                (
                    "id",
                    models.UUIDField(
                        default=sagas.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("visit", models.IntegerField()),
                ("position", models.IntegerField()),
                ("label", models.CharField(blank=True, default="", max_length=200)),
                ("rows_digest", models.CharField(blank=True, default="", max_length=24)),
                ("arguments_digest", models.CharField(blank=True, default="", max_length=24)),
                ("line", models.CharField(blank=True, default="", max_length=255)),
                ("created_at", models.DateTimeField(verbose_name="started")),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("child", "Child run"),
                            ("activity", "Activity"),
                            ("function", "Function"),
                            ("task", "Task"),
                            ("sleep", "Sleep"),
                            ("event", "Wait for an event"),
                        ],
                        max_length=8,
                        verbose_name="kind",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("stuck", "Outcome unknown"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=9,
                        verbose_name="status",
                    ),
                ),
                (
                    "fate",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("lost", "Called off"),
                            ("stopped", "Stopped by a failed sibling"),
                            ("outlived", "Still running when its scope completed"),
                            ("unwound", "Unwound with its scope"),
                            ("released", "Completed with its scope"),
                            ("detached", "Left to go on"),
                        ],
                        default="",
                        max_length=8,
                    ),
                ),
                ("work", models.TextField(blank=True, default="")),
                ("undo", models.TextField(blank=True, default="")),
                ("value", models.TextField(blank=True, default="")),
                ("error", models.TextField(blank=True, default="")),
                ("attempts", models.IntegerField(default=0, verbose_name="attempts")),
                ("due_at", models.DateTimeField(blank=True, null=True)),
                ("settled_at", models.DateTimeField(blank=True, null=True, verbose_name="settled")),
                ("rank", models.IntegerField(default=0)),
                ("scope_depth", models.IntegerField(default=0)),
                ("wakes", models.BooleanField(default=False)),
                ("seen", models.IntegerField(default=0)),
                (
                    "group",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="sagas.join",
                    ),
                ),
                (
                    "join",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="legs",
                        to="sagas.join",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="sagas.leg",
                    ),
                ),
            ],
            options={
                "verbose_name": "leg",
                "verbose_name_plural": "legs",
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="join",
            name="task",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="sagas.leg",
            ),
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                (
                    "id",
                    models.UUIDField(
                        default=sagas.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("workflow", models.CharField(max_length=200, verbose_name="workflow")),
                ("subject", models.CharField(max_length=200)),
                ("object_id", models.CharField(max_length=255, verbose_name="object id")),
                ("generation", models.IntegerField(default=1)),
                ("state", models.CharField(max_length=100, verbose_name="state")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "Running"),
                            ("waiting", "Waiting"),
                            ("unwinding", "Unwinding"),
                            ("stuck", "Stuck"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=10,
                        verbose_name="status",
                    ),
                ),
                ("error", models.TextField(blank=True, default="")),
                ("cause", models.CharField(blank=True, default="", max_length=255)),
                ("started_at", models.DateTimeField(verbose_name="started")),
                ("entered_at", models.DateTimeField(verbose_name="in this state since")),
                ("finished_at", models.DateTimeField(blank=True, null=True, verbose_name="finished")),
                ("visit", models.IntegerField(default=1)),
                ("parent_workflow", models.CharField(blank=True, default="", max_length=200)),
                ("parent_leg", models.UUIDField(blank=True, null=True)),
                ("depth", models.IntegerField(default=0)),
                ("version", models.IntegerField(default=0)),
                ("code_stamp", models.BigIntegerField(default=0)),
                ("body", models.CharField(blank=True, default="", max_length=6)),
                ("outcome", models.CharField(blank=True, default="", max_length=10)),
                ("message", models.TextField(blank=True, default="")),
                ("faulted", models.BooleanField(default=False)),
                ("position", models.IntegerField(default=0)),
                ("visit_floor", models.IntegerField(default=0)),
                ("activities", models.IntegerField(default=0)),
                ("calling_off", models.IntegerField(default=0)),
                ("undos_owed", models.IntegerField(default=0)),
                ("stuck_work", models.IntegerField(default=0)),
                ("state_changes", models.IntegerField(default=0)),
                ("visited", models.TextField(blank=True, default="")),
                ("held", models.TextField(blank=True, default="")),
                ("values_erased", models.BooleanField(default=False)),
                (
                    "parent",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="children",
                        to="sagas.run",
                    ),
                ),
            ],
            options={
                "verbose_name": "run",
                "verbose_name_plural": "runs",
                "permissions": (
                    ("view_values", "Can see recorded values and event data"),
                    ("view_traceback", "Can see tracebacks"),
                    ("cancel_run", "Can cancel runs"),
                    ("retry_run", "Can retry stuck runs, activities and undos"),
                    ("restart_run", "Can restart runs"),
                    ("skip_undo", "Can skip a stuck undo"),
                    ("fail_activity", "Can declare a stuck activity failed"),
                ),
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="receipts",
                        to="sagas.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="leg",
            name="child",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="sagas.run",
            ),
        ),
        migrations.AddField(
            model_name="leg",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="%(class)ss",
                to="sagas.run",
            ),
        ),
        migrations.AddField(
            model_name="join",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="%(class)ss",
                to="sagas.run",
            ),
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                (
                    "id",
                    models.UUIDField(
                        default=sagas.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("workflow", models.CharField(max_length=200)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("advance", "Advance"),
                            ("ended", "Child Ended"),
                            ("cancel", "Cancel"),
                            ("retime", "Retime"),
                            ("timer", "Timer"),
                            ("sleep", "Sleep"),
                            ("timeout", "Join Timeout"),
                            ("reundo", "Undo Retry"),
                            ("activity", "Activity"),
                            ("undo", "Undo"),
                        ],
                        max_length=8,
                    ),
                ),
                (
                    "lane",
                    models.SmallIntegerField(
                        choices=[(0, "Pass"), (1, "Bulk Pass"), (2, "Activity"), (3, "Bulk Activity")], default=0
                    ),
                ),
                ("queue", models.CharField(blank=True, default="", max_length=200)),
                ("due_at", models.DateTimeField(blank=True, null=True)),
                ("ready_at", models.DateTimeField(blank=True, null=True)),
                ("visit", models.IntegerField(default=0)),
                ("target", models.UUIDField(blank=True, null=True)),
                ("name", models.CharField(blank=True, default="", max_length=200)),
                ("data", models.TextField(blank=True, default="")),
                ("token", models.CharField(blank=True, default="", max_length=32)),
                ("attempts", models.IntegerField(default=0)),
                ("deaths", models.IntegerField(default=0)),
                ("forgiven", models.IntegerField(default=0)),
                ("deferrals", models.IntegerField(default=0)),
                ("in_doubt", models.BooleanField(default=False)),
                ("abort", models.BooleanField(default=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="jobs",
                        to="sagas.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="HistoryEntry",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("at", models.DateTimeField(verbose_name="when")),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("started", "Started"),
                            ("event", "Event"),
                            ("held", "Event held"),
                            ("dropped", "Held event never applied"),
                            ("body", "Body ended"),
                            ("timer", "Timer"),
                            ("cancelled", "Cancelled"),
                            ("stuck", "Stuck"),
                            ("retried", "Retried"),
                            ("restarted", "Restarted"),
                            ("undo_skipped", "Undo skipped"),
                            ("activity_failed", "Activity failed"),
                        ],
                        max_length=15,
                        verbose_name="what",
                    ),
                ),
                ("name", models.CharField(blank=True, default="", max_length=200)),
                ("source", models.CharField(blank=True, default="", max_length=100)),
                ("target", models.CharField(blank=True, default="", max_length=100)),
                ("actor_name", models.CharField(blank=True, default="", max_length=255)),
                ("reason", models.TextField(blank=True, default="")),
                ("data", models.TextField(blank=True, default="")),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="history",
                        to="sagas.run",
                    ),
                ),
            ],
            options={
                "verbose_name": "history entry",
                "verbose_name_plural": "history",
                "ordering": ("id",),
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Compensation",
            fields=[
                ("id", models.UUIDField(editable=False, primary_key=True, serialize=False)),
                ("position", models.IntegerField()),
                ("label", models.CharField(blank=True, default="", max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("held", "On the stack"),
                            ("kept", "Kept until the run ends"),
                            ("owed", "Owed"),
                            ("running", "Running"),
                            ("stuck", "Stuck"),
                            ("done", "Done"),
                            ("skipped", "Skipped"),
                        ],
                        max_length=7,
                        verbose_name="status",
                    ),
                ),
                ("undo", models.TextField(blank=True, default="")),
                ("argument", models.TextField(blank=True, default="")),
                ("concurrency", models.IntegerField(blank=True, null=True)),
                ("attempts", models.IntegerField(default=0, verbose_name="attempts")),
                ("error", models.TextField(blank=True, default="")),
                ("finished_at", models.DateTimeField(blank=True, null=True, verbose_name="finished")),
                ("rank", models.IntegerField(default=0)),
                (
                    "group",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="sagas.join",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="compensations",
                        to="sagas.run",
                    ),
                ),
            ],
            options={
                "verbose_name": "compensation",
                "verbose_name_plural": "compensations",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                ("actor_key", models.CharField(blank=True, default="", max_length=255)),
                (
                    "id",
                    models.UUIDField(
                        default=sagas.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("visit", models.IntegerField()),
                ("position", models.IntegerField()),
                ("label", models.CharField(blank=True, default="", max_length=200)),
                ("rows_digest", models.CharField(blank=True, default="", max_length=24)),
                ("arguments_digest", models.CharField(blank=True, default="", max_length=24)),
                ("line", models.CharField(blank=True, default="", max_length=255)),
                ("created_at", models.DateTimeField(verbose_name="started")),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("once", "Step"),
                            ("items", "Items of a map"),
                            ("event", "Event kept for wait_for"),
                            ("copy", "Copy of the row"),
                            ("mark", "Replay mark"),
                        ],
                        max_length=5,
                        verbose_name="kind",
                    ),
                ),
                ("value", models.TextField(blank=True, default="")),
                ("failed", models.BooleanField(default=False)),
                ("assigned", models.TextField(blank=True, default="")),
                ("taken", models.BooleanField(default=False)),
                ("rank", models.IntegerField(default=0)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="%(class)ss",
                        to="sagas.run",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="sagas.leg",
                    ),
                ),
            ],
            options={
                "verbose_name": "step",
                "verbose_name_plural": "steps",
                "abstract": False,
                "default_permissions": (),
            },
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["status", "workflow", "state", "entered_at"], name="sagas_run_status"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["workflow", "id"], name="sagas_run_workflow"),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=models.UniqueConstraint(fields=("object_id", "subject", "generation"), name="sagas_run_row"),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(fields=["run"], name="sagas_receipt_run"),
        ),
        migrations.AddIndex(
            model_name="leg",
            index=models.Index(fields=["run", "position"], name="sagas_leg_order"),
        ),
        migrations.AddIndex(
            model_name="join",
            index=models.Index(fields=["run", "position"], name="sagas_join_order"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["lane", "due_at"], name="sagas_job_due"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["run", "ready_at"], name="sagas_job_inbox"),
        ),
        migrations.AddIndex(
            model_name="historyentry",
            index=models.Index(fields=["run", "id"], name="sagas_history_order"),
        ),
        migrations.AddIndex(
            model_name="compensation",
            index=models.Index(fields=["run", "status", "position"], name="sagas_compensation_order"),
        ),
        migrations.AddIndex(
            model_name="step",
            index=models.Index(fields=["run", "position"], name="sagas_step_order"),
        ),
    ]

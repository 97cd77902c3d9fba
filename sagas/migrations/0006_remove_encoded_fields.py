from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("sagas", "0005_convert_format_1")]

    operations = [
        migrations.RemoveField(
            model_name="run",
            name="held",
        ),
        migrations.AlterField(
            model_name="join",
            name="winner_positions",
            field=models.JSONField(blank=True, default=list),
        ),
        migrations.AlterField(
            model_name="run",
            name="visited_states",
            field=models.JSONField(blank=True, default=list),
        ),
        # The previous migration is irreversible. This operation has no reverse_code either, so that a rollback is
        # refused before it reverts the columns above and leaves a schema that no version can use.
        migrations.RunPython(migrations.RunPython.noop),
    ]

from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def set_binary_collation(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """The default collations of MariaDB and MySQL ignore case, accents or trailing spaces, which a key may not."""
    connection = schema_editor.connection
    if connection.vendor == "mysql":
        collation = "utf8mb4_nopad_bin" if getattr(connection, "mysql_is_mariadb", False) else "utf8mb4_0900_bin"
        schema_editor.execute(f"ALTER TABLE sagas_run MODIFY object_id varchar(255) COLLATE {collation} NOT NULL")


def tune_autovacuum(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """By default a million timers would let 200,000 deleted jobs accumulate in front of the due ones."""
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute(
            "ALTER TABLE sagas_job SET (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0)"
        )


class Migration(migrations.Migration):
    dependencies = (("sagas", "0006_remove_encoded_fields"),)

    operations = (
        migrations.RunPython(set_binary_collation, migrations.RunPython.noop, atomic=False),
        migrations.RunPython(tune_autovacuum, migrations.RunPython.noop),
    )

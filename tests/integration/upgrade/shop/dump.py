"""The dump's tables: for each model label, a list of column names followed by one list of values for each row."""

import json
from pathlib import Path

from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader

DUMP_PATH = Path(__file__).parent.parent / "dump.json"
RELEASED_MIGRATION = ("sagas", "0001_initial")


def read_dump():
    return json.loads(DUMP_PATH.read_text())


def get_rows(tables, label):
    columns, *rows = tables[label]
    return [dict(zip(columns, row, strict=True)) for row in rows]


def create_released_schema():
    call_command("migrate", "auth", verbosity=0)
    call_command("migrate", *RELEASED_MIGRATION, verbosity=0)
    with connection.schema_editor() as editor:
        for model in apps.get_app_config("shop").get_models():
            editor.create_model(model)


def get_released_models(labels):
    """Return the models by label. Those of sagas are the historical models of RELEASED_MIGRATION."""
    historical_apps = MigrationLoader(connection).project_state(RELEASED_MIGRATION).apps
    return {label: (historical_apps if label.startswith("sagas.") else apps).get_model(label) for label in labels}


def read_table(model):
    columns = [field.attname for field in model._meta.concrete_fields]
    rows = list(model._base_manager.order_by("pk").values_list(*columns))
    return json.loads(json.dumps([columns, *rows], default=str))


@transaction.atomic
def load_tables(tables):
    models = get_released_models(tables)
    for label, model in models.items():
        model._base_manager.bulk_create(
            model(**{column: model._meta.get_field(column).to_python(value) for column, value in row.items()})
            for row in get_rows(tables, label)
        )
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), models.values()):
            cursor.execute(statement)

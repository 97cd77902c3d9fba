"""Keeps ``Run.subject`` current when a migration renames a tracked model or field."""

from collections.abc import Iterable
from functools import partial

from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations import Migration, RunPython

from sagas.models import Run, get_database_alias
from sagas.serialization.renames import Rename, apply_renames, iter_renames


def inject_subject_updates(using: str, plan: Iterable[tuple[Migration, bool]] | None = None, **kwargs: object) -> None:
    """A ``pre_migrate`` receiver. The update is an operation of the migration, so the two commit together."""
    for migration, _ in plan or ():
        renames = list(iter_renames(migration.app_label, migration.operations))
        if renames and migration.app_label != "sagas" and using == get_database_alias():
            reverts = [Rename(new_name, old_name) for old_name, new_name in reversed(renames)]
            update = RunPython(partial(_update_subjects, renames), partial(_update_subjects, reverts))
            migration.operations = [*migration.operations, update]


def _update_subjects(renames: list[Rename], apps: object, schema_editor: BaseDatabaseSchemaEditor) -> None:
    # The migration's state may lack Run. The queries use only columns that every version of the table has.
    if Run._meta.db_table not in schema_editor.connection.introspection.table_names():
        return
    subjects = set(Run.objects.values_list("subject", flat=True).distinct())
    # One rename at a time, because a model or field may take the former name of another.
    for rename in renames:
        new_subjects = {subject: apply_renames([rename], subject) for subject in subjects}
        for old_subject, new_subject in new_subjects.items():
            if new_subject != old_subject:
                Run.objects.filter(subject=old_subject).update(subject=new_subject)
        subjects = set(new_subjects.values())

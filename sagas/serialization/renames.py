"""The models and fields that migrations have renamed, so that the names which a run has stored still match."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from django.apps import apps
from django.db.migrations import RenameField, RenameModel, SeparateDatabaseAndState
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation
from django.db.models import Model
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from sagas.errors import CodeMismatch

# Maps a current name, "app.model" or "app.model.field", to the name that it had at some earlier time.
type Naming = Callable[[str], str]


class Rename(NamedTuple):
    old_name: str
    new_name: str


def get_current_name(name: str) -> str:
    return apply_renames(_get_renames(), name)


def get_all_names(name: str) -> list[str]:
    """Return ``name``, and then its former names."""
    return list(dict.fromkeys([name, *(naming(name) for naming in get_former_namings())]))


def get_all_table_names(table: str) -> list[str]:
    """Return ``table``, and the default table names that its model had before it was renamed."""
    labels = [model._meta.label_lower for model in apps.get_models() if model._meta.db_table == table]
    return [table, *(name.replace(".", "_") for label in labels for name in get_all_names(label)[1:])]


def apply_renames(renames: Iterable[Rename], name: str) -> str:
    for old_name, new_name in renames:
        name = _replace_prefix(name, old_name, new_name)
    return name


@cache
def get_former_namings() -> list[Naming]:
    """Return the namings that were in use before each rename, the most recent first."""
    renames = _get_renames()
    # Apps may have been migrated in another order than that of the plan, so each is also reverted by itself.
    app_labels = {rename.new_name.partition(".")[0] for rename in renames}
    sequences = [
        renames,
        *([each for each in renames if each.new_name.startswith(f"{label}.")] for label in app_labels),
    ]
    suffixes = [tuple(sequence[index:]) for sequence in sequences for index in reversed(range(len(sequence)))]
    # A proxy can stand in for the former name of a model whose rename is not in a migration.
    proxies = [model._meta for model in apps.get_models() if model._meta.proxy and model._meta.concrete_model]
    suffixes += [
        (Rename(each.label_lower, each.concrete_model._meta.label_lower),) for each in proxies if each.concrete_model
    ]
    return [partial(_revert_renames, suffix) for suffix in dict.fromkeys(suffixes)]


def _revert_renames(renames: tuple[Rename, ...], name: str) -> str:
    for old_name, new_name in reversed(renames):
        name = _replace_prefix(name, new_name, old_name)
    return name


def _replace_prefix(name: str, old: str, new: str) -> str:
    return new + name[len(old) :] if name == old or name.startswith(f"{old}.") else name


@cache
def _get_renames() -> list[Rename]:
    graph = MigrationLoader(None, ignore_no_migrations=True).graph
    plan = dict.fromkeys(key for leaf in graph.leaf_nodes() for key in graph.forwards_plan(leaf))
    return [
        rename
        for key in plan
        if key[0] != "sagas" and (migration := graph.nodes[key])
        for rename in iter_renames(key[0], migration.operations)
    ]


def iter_renames(app_label: str, operations: Iterable[Operation]) -> Iterator[Rename]:
    for operation in operations:
        if isinstance(operation, RenameModel):
            yield Rename(f"{app_label}.{operation.old_name.lower()}", f"{app_label}.{operation.new_name.lower()}")
        elif isinstance(operation, RenameField):
            model = f"{app_label}.{operation.model_name.lower()}"
            yield Rename(f"{model}.{operation.old_name}", f"{model}.{operation.new_name}")
        elif isinstance(operation, SeparateDatabaseAndState):
            yield from iter_renames(app_label, operation.state_operations)


@receiver(post_migrate)
def _clear_caches(**kwargs: object) -> None:
    _get_renames.cache_clear()
    get_former_namings.cache_clear()


def get_model(label: str) -> type[Model]:
    with suppress(LookupError):
        return apps.get_model(label)
    with suppress(LookupError):
        return apps.get_model(get_current_name(label))
    problem = f"The run has recorded a row of {label}, which no longer exists."
    hint = "If it was renamed without a RenameModel migration, keep a proxy model of that name."
    raise CodeMismatch(problem, hint, code="model_missing", subject=label)

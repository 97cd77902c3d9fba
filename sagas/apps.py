from contextlib import suppress
from importlib.util import find_spec

from django.apps import AppConfig, apps
from django.conf import settings
from django.core.signals import setting_changed
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string
from django.utils.translation import gettext_lazy as _

from sagas.conf import get_config


class SagasConfig(AppConfig):
    name = "sagas"
    verbose_name = _("Sagas")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from sagas import checks, compat  # noqa: F401
        from sagas.definition import registry
        from sagas.models import get_database_alias
        from sagas.services import participants
        from sagas.services.subjects import inject_subject_updates
        from sagas.store.backends import set_default_options
        from sagas.tracking import saves

        for definition in registry.definitions.values():  # declared while the models were still loading
            saves.install_tracking(definition)
        participants.connect_receivers()
        set_default_options(get_database_alias())
        if apps.is_installed("cacheops"):  # it invalidates on save signals, which the engine's tables do not send
            compat.exclude_from_cacheops(self.get_models())
        autodiscover_modules("workflows")
        _import_task_backends()
        if apps.is_installed("django.contrib.admin"):  # a worker needs the durable function that this defines
            from sagas import bulk_operations  # noqa: F401
        for definition in list(registry.definitions.values()):
            saves.install_tracking(definition, is_module_loaded=True)
        pre_migrate.connect(inject_subject_updates, sender=self)
        _install_runner()
        setting_changed.connect(_install_runner)


def _import_task_backends() -> None:
    """Django imports a backend on first use, but a worker needs the durable function that ours defines."""
    for options in settings.TASKS.values():
        with suppress(ImportError):  # Django's system checks report it
            import_string(options.get("BACKEND", ""))


def _install_runner(setting: str = "SAGAS", **kwargs: object) -> None:
    # A malformed setting and a missing Celery are reported by the system checks.
    with suppress(TypeError):
        if setting == "SAGAS" and get_config().RUNNER == "celery" and find_spec("celery") is not None:
            from sagas.runners import celery

            celery.install_runner()

"""The fields, manager and mixins that the tables share."""

from typing import Any, ClassVar, Self

from django.apps import apps
from django.conf import settings
from django.db import models, router

from sagas.actors import Actor, find_user
from sagas.compat import LazyStateMixin
from sagas.models.natural_keys import ReferenceCharField, ReferenceTextField
from sagas.serialization.failures import FailureInfo


def get_database_alias() -> str:
    """Return the alias that holds these tables. The engine never reads from a replica."""
    return router.db_for_write(apps.get_model("sagas", "Run"))


class PrimaryManager[M: models.Model](models.Manager[M]):
    """Reads from the write alias, unless the caller chooses another."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or get_database_alias())


def build_foreign_key(to: str, related_name: str = "+", *, null: bool = False, cascade: bool = False) -> Any:
    """Return a foreign key with no constraint, because checking one would lock the parent run from its child."""
    on_delete = models.CASCADE if cascade else models.DO_NOTHING
    return models.ForeignKey(
        to, on_delete, related_name=related_name, null=null, blank=null, db_constraint=False, db_index=False
    )


def build_text_field(max_length: int | None = None, **options: Any) -> Any:
    if max_length is None:
        return models.TextField(blank=True, default="", **options)
    return models.CharField(max_length=max_length, blank=True, default="", **options)


def build_value_field() -> Any:
    """Return a field for a recorded value, which may reference rows."""
    return ReferenceTextField(blank=True, default="")


class BaseModel(LazyStateMixin, models.Model):
    objects: ClassVar[PrimaryManager[Self]] = PrimaryManager()

    class Meta:
        abstract = True


class ActorMixin(BaseModel):
    """The actor's key is stored as text, so that the record outlives the user."""

    actor_key = ReferenceCharField(
        max_length=255, blank=True, default="", get_label=lambda record: settings.AUTH_USER_MODEL.lower()
    )

    class Meta:
        abstract = True

    @property
    def actor(self) -> Actor | None:
        return find_user(self.actor_key)


class FailureMixin(BaseModel):
    # The rendered failure, or the message of a business failure or a cancellation.
    error: str = build_text_field()
    # FailureInfo.to_json(), while the record is stuck or is being retried.
    error_details = models.JSONField(null=True, blank=True)
    error_fingerprint: str = build_text_field(255)
    traceback: str = build_text_field()

    class Meta:
        abstract = True

    @property
    def failure(self) -> FailureInfo | None:
        return FailureInfo(**self.error_details, traceback=self.traceback) if self.error_details else None

    @property
    def translated_error(self) -> str:
        return failure.translated_text if (failure := self.failure) and failure.label else self.error

    @property
    def error_with_traceback(self) -> str:
        return f"{self.error}\n\n{self.traceback}" if self.traceback else self.error

    def set_failure(self, failure: FailureInfo) -> None:
        self.error, self.error_details, self.traceback = failure.text, failure.to_json(), failure.traceback
        self.error_fingerprint = failure.fingerprint

    def clear_failure(self, message: str = "") -> None:
        self.error, self.error_details, self.error_fingerprint, self.traceback = message, None, "", ""

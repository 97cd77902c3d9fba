"""The REST API: ``include("sagas.api.urls")``, and a mixin for the project's viewsets."""

from sagas.api.viewsets import WorkflowViewSetMixin

__all__ = ["WorkflowViewSetMixin"]

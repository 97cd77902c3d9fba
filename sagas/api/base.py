"""The rules of every endpoint. They override the project's ``REST_FRAMEWORK`` setting."""

from typing import Any
from uuid import UUID

from django.db.models import Model, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext, gettext_lazy
from rest_framework.exceptions import NotFound, PermissionDenied
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.views import APIView

from sagas import access
from sagas.api.errors import build_error_response
from sagas.api.parsers import PARSERS, JSONRenderer
from sagas.compat import get_http_request
from sagas.models import Run


class IsActiveStaff(BasePermission):
    message = gettext_lazy("These endpoints require an active staff user.")

    def has_permission(self, request: Request, view: APIView) -> bool:
        return is_active_user(request) and bool(getattr(request.user, "is_staff", False))


class StaffView(APIView):
    permission_classes = (IsActiveStaff,)
    parser_classes = PARSERS
    renderer_classes = (JSONRenderer,)
    versioning_class = None

    @property
    def http_request(self) -> HttpRequest:
        return get_http_request(self.request)

    def get_exception_handler(self) -> Any:
        return build_error_response

    def get_run(self) -> Run:
        """Return the run that the path identifies. A hidden run gets the same response as a missing one."""
        run = find_by_id(Run.objects.all(), self.kwargs["id"])
        if run is None or not access.can_view_run(self.http_request, run):
            raise NotFound(gettext("There is no run with this id among those that you may see."))
        return run


def is_active_user(request: Request) -> bool:
    return bool(request.user and request.user.is_authenticated and request.user.is_active)


def find_by_id[M: Model](records: QuerySet[M], raw_id: str) -> M | None:
    try:
        return records.filter(pk=UUID(raw_id.strip())).first()
    except ValueError:
        raise NotFound(gettext("The id %r is not a UUID.") % raw_id[:50]) from None


def require_action_permission(request: Request, action: str) -> None:
    if not access.has_action_permission(request.user, action):
        raise PermissionDenied(gettext("This action requires the permission %s.") % access.ACTION_PERMISSIONS[action])

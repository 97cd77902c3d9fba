"""The repair endpoints. Each requires its own permission and records a reason."""

from collections.abc import Callable
from typing import Any

from django.http import HttpResponseBase
from django.utils.translation import gettext as _
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from sagas.api import serializers
from sagas.api.base import StaffView, find_by_id, require_action_permission
from sagas.api.idempotency import execute_request
from sagas.api.inputs import get_visit, validate_input, validate_query
from sagas.api.parsers import get_body
from sagas.api.responses import build_run_response
from sagas.api.schema import describe_operation
from sagas.enums import RepairAction
from sagas.models import Run
from sagas.services.idempotency import RequestResult
from sagas.services.repairs import REPAIRS

_OPERATIONS = {
    RepairAction.CANCEL: ("Cancel a run.", serializers.RunRepairSerializer),
    RepairAction.RETRY: ("Retry a stuck run.", serializers.RetrySerializer),
    RepairAction.RESTART: ("Unwind the current visit and enter its state again.", serializers.RestartSerializer),
    RepairAction.RETRY_ACTIVITY: ("Retry a stuck activity.", serializers.RepairSerializer),
    RepairAction.FAIL_ACTIVITY: ("Declare that a stuck activity failed.", serializers.OverrideSerializer),
    RepairAction.RETRY_UNDO: ("Retry a stuck undo.", serializers.RepairSerializer),
    RepairAction.SKIP_UNDO: ("Skip a stuck undo.", serializers.OverrideSerializer),
    RepairAction.ABANDON_ACTIVITY: ("Abandon the running attempt of an activity.", serializers.RepairSerializer),
    RepairAction.ABANDON_UNDO: ("Abandon the running attempt of an undo.", serializers.RepairSerializer),
    RepairAction.ACKNOWLEDGE_RESULT: ("Acknowledge an activity's late result.", serializers.RepairSerializer),
}


def build_repair_view(action: RepairAction) -> Callable[..., HttpResponseBase]:
    repair, (summary, body_serializer) = REPAIRS[action], _OPERATIONS[action]

    class RepairView(StaffView):
        __doc__ = summary

        @describe_operation(
            {200: serializers.RunSerializer},
            name=action.value,
            query=[serializers.VisitSerializer],
            body=body_serializer,
        )
        def post(self, request: Request, part_id: str = "", **path: str) -> Response:
            run = self.get_run()
            require_action_permission(request, action)
            query, body = validate_query(request, serializers.VisitSerializer), get_body(request)
            options = validate_input(body_serializer, body)
            options["visit"] = get_visit(query, body)

            def apply() -> RequestResult:
                model: Any = repair.model
                record = run if model is Run else find_by_id(model.objects.filter(run_id=run.id), part_id)
                if record is None:
                    raise NotFound(_("The run has no leg or compensation with this id."))
                if rejection := repair.get_rejection(record):
                    raise rejection
                return RequestResult(repair.apply(record, request.user, **options))

            targets = [[action.value, str(run.id), part_id]]
            result = execute_request(
                request, apply, definition=run.definition, object_id=run.object_id, targets=targets, payload=options
            )
            return build_run_response(request, result)

    return RepairView.as_view()

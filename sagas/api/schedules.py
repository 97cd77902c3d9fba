"""The endpoints of durable functions' schedules."""

from uuid import uuid4

from django.utils.translation import gettext as _
from rest_framework import serializers as fields
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from sagas import access
from sagas.api import serializers as s
from sagas.api.base import StaffView, require_action_permission
from sagas.api.errors import RequestRejected
from sagas.api.idempotency import REPLAY_HEADER, get_key_header
from sagas.api.inputs import validate_input, validate_query
from sagas.api.parsers import get_body
from sagas.api.responses import build_page_response
from sagas.api.schema import describe_list, describe_operation
from sagas.api.views import filter_by_status
from sagas.definition.schedules import Overlap
from sagas.enums import OccurrenceStatus, OccurrenceTrigger, SkipReason
from sagas.errors import InvalidBackfill
from sagas.queries.schedules import (
    LATEST_OCCURRENCE_FIRST,
    ScheduleSummary,
    find_schedule_summary,
    get_schedule_summaries,
)
from sagas.services import schedules


class OccurrenceSerializer(s.BaseSerializer):
    scheduled_at = fields.DateTimeField()
    trigger = fields.CharField(help_text=", ".join(OccurrenceTrigger.values))
    status = fields.CharField(help_text=", ".join(OccurrenceStatus.values))
    skip_reason = fields.CharField(help_text=f"Empty, or one of {', '.join(SkipReason.values)}.")
    run = fields.UUIDField(source="run_id", allow_null=True)
    run_status = fields.CharField(source="run.status", allow_null=True)


class ScheduleSerializer(s.BaseSerializer):
    name = fields.CharField()
    expression = fields.CharField(source="cron.expression")
    time_zone = fields.CharField(source="cron.zone_name")
    overlap = fields.CharField(source="cron.overlap", help_text=", ".join(Overlap))
    catch_up_seconds = fields.SerializerMethodField()
    paused_at = fields.DateTimeField(allow_null=True)
    next_times = fields.ListField(child=fields.DateTimeField(), help_text="Empty while the schedule is paused.")
    last_started = OccurrenceSerializer(allow_null=True)
    queued_count = fields.IntegerField()
    skipped_count = fields.IntegerField()

    def get_catch_up_seconds(self, summary: ScheduleSummary) -> float:
        return summary.cron.catch_up.total_seconds()


class BackfillSerializer(s.BaseSerializer):
    start = fields.DateTimeField()
    end = fields.DateTimeField()


class BackfillResultSerializer(s.BaseSerializer):
    queued_count = fields.IntegerField()
    existing_count = fields.IntegerField(help_text="The occurrences that had already been queued or started.")


class ScheduleView(StaffView):
    def get_summary(self) -> ScheduleSummary:
        can_view = access.has_action_permission(self.request.user, "view_function_runs")
        if not can_view or (summary := find_schedule_summary(self.kwargs["name"])) is None:
            raise NotFound(_("There is no schedule with this name among those that you may see."))
        return summary

    def authorize_action(self) -> ScheduleSummary:
        summary = self.get_summary()
        require_action_permission(self.request, "manage_schedules")
        validate_query(self.request)
        return summary

    def authorize_action_without_body(self) -> ScheduleSummary:
        summary = self.authorize_action()
        validate_input(s.BaseSerializer, get_body(self.request))
        return summary

    def build_response(self) -> Response:
        return Response(ScheduleSerializer(self.get_summary()).data)


class ScheduleList(StaffView):
    @describe_list("schedules", ScheduleSerializer)
    def get(self, request: Request, **path: str) -> Response:
        """The schedules of durable functions. The list is empty without sagas.view_function_runs."""
        validate_query(request)
        summaries = get_schedule_summaries() if access.has_action_permission(request.user, "view_function_runs") else []
        return build_page_response(request, ScheduleSerializer(summaries, many=True).data)


class ScheduleDetail(ScheduleView):
    @describe_operation({200: ScheduleSerializer}, name="get_schedule")
    def get(self, request: Request, **path: str) -> Response:
        """A schedule, with its next and last occurrences."""
        validate_query(request)
        return self.build_response()


class OccurrenceList(ScheduleView):
    @describe_list("occurrences", OccurrenceSerializer, s.StatusFilterSerializer)
    def get(self, request: Request, **path: str) -> Response:
        """A schedule's occurrences, latest first."""
        summary, query = self.get_summary(), validate_query(request, s.StatusFilterSerializer)
        occurrences = filter_by_status(summary.occurrences, query, OccurrenceStatus)
        page, cursor = LATEST_OCCURRENCE_FIRST.fetch_page(occurrences, query["limit"], query.get("cursor"))
        return build_page_response(request, OccurrenceSerializer(page, many=True).data, cursor)


EMPTY_BODY = {"application/json": {"type": "object", "additionalProperties": False}}


class Pause(ScheduleView):
    @describe_operation({200: ScheduleSerializer}, name="pause_schedule", body=EMPTY_BODY)
    def post(self, request: Request, **path: str) -> Response:
        """Skip occurrences until the schedule is resumed."""
        schedules.pause_schedule(self.authorize_action_without_body().definition, request.user)
        return self.build_response()


class Resume(ScheduleView):
    @describe_operation({200: ScheduleSerializer}, name="resume_schedule", body=EMPTY_BODY)
    def post(self, request: Request, **path: str) -> Response:
        """Resume a paused schedule."""
        schedules.resume_schedule(self.authorize_action_without_body().definition)
        return self.build_response()


class SkipQueued(ScheduleView):
    @describe_operation({200: ScheduleSerializer}, name="skip_queued_occurrences", body=EMPTY_BODY)
    def post(self, request: Request, **path: str) -> Response:
        """Mark the queued occurrences as skipped."""
        schedules.skip_queued_occurrences(self.authorize_action_without_body().definition, request.user)
        return self.build_response()


class RunNow(ScheduleView):
    @describe_operation({201: OccurrenceSerializer}, name="run_schedule", body=EMPTY_BODY)
    def post(self, request: Request, **path: str) -> Response:
        """Add an occurrence for the current time."""
        summary, key = self.authorize_action_without_body(), get_key_header(request) or uuid4().hex
        occurrence, is_created = schedules.run_schedule_now(summary.definition, key, request.user)
        headers = None if is_created else {REPLAY_HEADER: "true"}
        return Response(OccurrenceSerializer(occurrence).data, 201, headers=headers)


class Backfill(ScheduleView):
    @describe_operation({200: BackfillResultSerializer}, name="backfill_schedule", body=BackfillSerializer)
    def post(self, request: Request, **path: str) -> Response:
        """Queue the occurrences from start to end, inclusive, that have no run."""
        summary, period = self.authorize_action(), validate_input(BackfillSerializer, get_body(request))
        try:
            result = schedules.backfill_schedule(summary.definition, period["start"], period["end"], request.user)
        except InvalidBackfill as error:
            raise RequestRejected(400, error.code, str(error)) from None
        return Response(BackfillResultSerializer(result).data)

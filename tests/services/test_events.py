"""Sending events: permissions, conditions, data validation, handlers and idempotency keys."""

import math
from decimal import Decimal
from pathlib import PurePosixPath

import pytest
from django import forms
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.db.models.query_utils import DeferredAttribute

from sagas import (
    Event,
    EventForbidden,
    EventInvalid,
    EventNotAllowed,
    State,
    StatusIsTracked,
    Success,
    UsageError,
    Workflow,
    WorkflowError,
    once,
    retry,
    run,
    sleep,
    wait_for,
)
from sagas.conf import get_config
from sagas.models import Job
from sagas.services.events import send_event
from sagas.testing import RunStuck, replace_activity, settle
from tests.apps.services_app.models import Paper, Part, Sheet
from tests.apps.services_app.workflows import PaperFlow, ReasonForm, Review, call_provider, increment_count
from tests.support.run_utils import get_history, reload_row, start_row

pytestmark = pytest.mark.django_db


def start_with_event(handler=None, body=None, has_target=True, **options):
    class Flow(Workflow[Sheet]):
        draft = State(initial=True)
        other = State()
        done = Success()
        go = Event(source=draft, target=done if has_target else None, **options)
        if handler:
            handle = go.handler(handler)
        if body:
            work = draft.enter(body)

    return Flow, start_row(Flow)


def get_names(events):
    return [event.name for event in events]


def test_event_updates_database_and_instance_immediately():
    paper = start_row(PaperFlow)

    PaperFlow.submit.send(paper)

    assert paper.status == reload_row(paper).status == PaperFlow.run_for(paper).state == "review"
    assert reload_row(paper).count == 0


def test_event_uses_stored_status_and_does_not_save_instance_changes():
    stale = start_row(PaperFlow)
    PaperFlow.submit.send(reload_row(stale))
    stale.title = "mine"

    PaperFlow.approve.send(stale)

    assert (stale.status, stale.title, reload_row(stale).title) == ("approved", "mine", "")


def test_rejected_event_raises_specific_error_and_is_not_stored():
    paper = Paper.objects.create()
    with pytest.raises(EventNotAllowed, match="has no run"):
        PaperFlow.submit.send(paper)
    run = PaperFlow.start(paper)
    with pytest.raises(EventNotAllowed, match="its state is draft, and the event's source is review"):
        PaperFlow.approve.send(paper)
    with pytest.raises(EventInvalid) as invalid:
        PaperFlow.reject.send(paper, data={"reason": " "})
    with pytest.raises(EventInvalid, match="must be a mapping"):
        PaperFlow.reject.send(paper, data=["reason"])

    PaperFlow.submit.send(paper)
    settle(paper)

    assert invalid.value.errors == {"reason": ["This field is required."]}
    assert (paper.status, get_history(run)) == ("review", [("started", ""), ("event", "submit")])
    PaperFlow.approve.send(paper)
    with pytest.raises(EventNotAllowed, match="has ended"):
        PaperFlow.approve.send(paper)


def test_actor_requires_change_permission_by_default(create_user):
    paper, inactive_user = start_row(PaperFlow), create_user("change_paper")
    inactive_user.is_active = False

    for actor in (create_user("view_paper"), inactive_user, AnonymousUser()):
        with pytest.raises(PermissionDenied) as exc_info:
            PaperFlow.submit.send(paper, actor=actor)
        assert isinstance(exc_info.value, EventForbidden)
    PaperFlow.submit.send(paper, actor=create_user("change_paper"))

    assert paper.status == "review"


def test_named_permission_replaces_default(create_user):
    flow, sheet = start_with_event(permission="services_app.delete_sheet")

    assert flow.available_events(sheet, create_user("change_sheet")) == []
    assert flow.go.send(sheet, actor=create_user("delete_sheet")).status == "succeeded"


def test_permission_function_receives_stored_row(create_user):
    owner, other_user = create_user(), create_user("change_sheet")
    flow, sheet = start_with_event(permission=lambda row, actor: row.title == actor.username)
    Sheet.objects.update(title=owner.username)
    sheet.title = other_user.username

    with pytest.raises(EventForbidden):
        flow.go.send(sheet, actor=other_user)
    assert flow.go.send(sheet, actor=owner).status == "succeeded"


def test_conditions_are_evaluated_on_stored_row_and_named_in_error():
    def has_title(row):
        return row.title

    flow, sheet = start_with_event(conditions=[has_title])
    sheet.title = "unsaved"

    assert flow.available_events(sheet) == []
    with pytest.raises(EventNotAllowed, match="has_title"):
        flow.go.send(sheet)
    sheet.save()
    assert get_names(flow.available_events(sheet)) == ["go"]
    assert flow.go.send(sheet).status == "succeeded"


def test_non_manual_event_can_be_sent_only_from_code(admin_user):
    flow, sheet = start_with_event(manual=False)

    assert (get_names(flow.available_events(sheet)), flow.available_events(sheet, admin_user)) == (["go"], [])
    with pytest.raises(EventForbidden, match="manual=False"):
        send_event(flow.workflow_definition, "go", sheet, admin_user, manual=True)
    assert flow.go.send(sheet, actor=admin_user).status == "succeeded"


def test_available_events_depend_on_state():
    paper = start_row(PaperFlow)
    assert get_names(PaperFlow.available_events(paper)) == ["submit", "reject"]
    PaperFlow.submit.send(reload_row(paper))
    assert get_names(PaperFlow.available_events(paper)) == ["rework", "approve", "reject"]
    PaperFlow.approve.send(paper)
    assert PaperFlow.available_events(paper) == []


def test_handler_receives_cleaned_data_actor_and_run(admin_user):
    class AmountForm(forms.Form):
        amount = forms.DecimalField()

    received = []
    flow, sheet = start_with_event(
        lambda self, data: received.append((data, self.actor, self.run, self.item)), form=AmountForm
    )

    run = flow.go.send(sheet, actor=admin_user, data={"amount": " 1.50 ", "extra": 1})

    assert received == [({"amount": Decimal("1.50")}, admin_user, run, sheet)]


def test_handler_receives_empty_data_and_no_actor_by_default(admin_user):
    received = []
    flow, _ = start_with_event(lambda self, data: received.append((data, self.actor)))
    sheet = Sheet.objects.create()
    flow.start(sheet, actor=admin_user)

    flow.go.send(sheet, data={"unchecked": 1})

    assert received == [({}, None)]


def test_handler_assignments_are_saved_and_copied_to_instance():
    paper = start_row(PaperFlow)

    PaperFlow.reject.send(paper, data={"reason": "incomplete"})

    assert paper.title == reload_row(paper).title == "incomplete"


@pytest.mark.parametrize("has_target", [True, False])
def test_handler_can_return_target_state(has_target):
    flow, sheet = start_with_event(lambda self, data: self.other, has_target=has_target)

    assert flow.go.send(sheet).state == sheet.status == "other"


def test_event_without_target_keeps_visit():
    flow, sheet = start_with_event(lambda self, data: increment_count(self.item), has_target=False)

    flow.go.send(sheet)
    run = flow.go.send(sheet)

    assert (run.state, run.visit, reload_row(sheet).count) == ("draft", 1, 2)


@pytest.mark.parametrize(
    ("raised", "expected_error"),
    [(WorkflowError("no"), WorkflowError), (KeyError("x"), KeyError), (ValidationError({"a": "b"}), EventInvalid)],
)
def test_handler_exception_rolls_back_changes_and_idempotency_key(raised, expected_error):
    errors = [raised]

    def handler(self, data):
        increment_count(self.item)
        if errors:
            call_provider(self.item).enqueue()
            raise errors.pop()

    flow, sheet = start_with_event(handler)
    with pytest.raises(expected_error):
        flow.go.send(sheet, key="k")

    assert (sheet.status, reload_row(sheet).count, Job.objects.count()) == ("draft", 0, 0)
    assert flow.go.send(sheet, key="k").status == "succeeded"


def test_handler_cannot_return_string_or_assign_status():
    flow, sheet = start_with_event(lambda self, data: "done")
    with pytest.raises(UsageError, match="Return a state"):
        flow.go.send(sheet)

    flow, sheet = start_with_event(lambda self, data: setattr(self.item, "status", "other"))
    with pytest.raises(StatusIsTracked):
        flow.go.send(sheet)
    assert reload_row(sheet).status == "draft"


def test_activity_enqueued_by_handler_executes_after_run_finishes():
    flow, sheet = start_with_event(lambda self, data: call_provider(self.item).enqueue())
    calls = []

    with replace_activity(call_provider, lambda row: calls.append(row.status)):
        flow.go.send(sheet)
        assert calls == []
        settle()

    assert (calls, flow.run_for(sheet).status) == (["done"], "succeeded")


def test_repeated_idempotency_key_has_no_effect_in_any_later_state():
    paper = start_row(PaperFlow)
    PaperFlow.submit.send(paper, key="hook-1")
    PaperFlow.submit.send(paper, key="hook-1")
    PaperFlow.rework.send(paper)
    PaperFlow.submit.send(paper, key="hook-1")
    assert paper.status == "draft"
    stale = reload_row(paper)

    PaperFlow.reject.send(paper, data={"reason": "first"}, key=2)
    run = PaperFlow.reject.send(stale, data={"reason": "second"}, key="2")

    assert (stale.status, reload_row(paper).title) == ("rejected", "first")
    assert [name for _, name in get_history(run)] == ["", "submit", "rework", "reject"]


def test_idempotency_key_is_scoped_to_row_and_requires_permission(create_user):
    first, second = start_row(PaperFlow), start_row(PaperFlow)

    PaperFlow.submit.send(first, key="k")
    PaperFlow.submit.send(second, key="k")

    assert second.status == "review"
    with pytest.raises(EventForbidden):
        PaperFlow.submit.send(first, actor=create_user(), key="k")


def test_event_with_stale_visit_is_rejected():
    paper = start_row(PaperFlow)
    stale_visit = PaperFlow.submit.send(paper).visit
    PaperFlow.rework.send(paper)
    current_visit = PaperFlow.submit.send(paper).visit

    with pytest.raises(EventNotAllowed, match="expected (visit|the run)"):
        send_event(PaperFlow.workflow_definition, "approve", paper, visit=stale_visit)
    assert send_event(PaperFlow.workflow_definition, "approve", paper, visit=current_visit).run.status == "succeeded"


def test_nul_surrogate_and_nan_in_event_data_are_preserved_or_rejected():
    class JsonForm(ReasonForm):
        extra = forms.JSONField(required=False)

    received = []

    async def body(self):
        received.append(await wait_for(self.go))

    flow, sheet = start_with_event(body=body, has_target=False, form=JsonForm)
    with pytest.raises(EventInvalid, match="Null characters"):
        flow.go.send(sheet, data={"reason": "a\0b"})
    flow.go.send(sheet, data={"reason": "a\ud800", "extra": '["\\u0000", NaN]'}, key="\0\ud800")
    settle()

    assert (received[0]["reason"], received[0]["extra"][0], math.isnan(received[0]["extra"][1])) == (
        "a\ud800",
        "\0",
        True,
    )


class UnserializableForm(forms.Form):
    path = forms.TypedChoiceField(choices=[("/a", "a")], coerce=PurePosixPath)
    upload = forms.FileField(required=False)


def test_handler_receives_unserializable_values_that_history_stores_as_strings():
    received = []
    flow, sheet = start_with_event(
        lambda self, data: received.extend([data["path"], data["upload"].read()]), form=UnserializableForm
    )

    run = flow.go.send(sheet, data={"path": "/a", "upload": SimpleUploadedFile("scan.txt", b"text")})

    assert received == [PurePosixPath("/a"), b"text"]
    assert "scan.txt" in run.history.last().data


def test_unserializable_data_for_wait_for_is_rejected():
    async def body(self):
        await wait_for(self.go)

    flow, sheet = start_with_event(body=body, has_target=False, form=UnserializableForm)

    with pytest.raises(EventInvalid, match="PurePosixPath"):
        flow.go.send(sheet, data={"path": "/a"})


def test_event_executes_pending_body_before_leaving_state():
    paper = start_row(PaperFlow)
    for event in (PaperFlow.submit, PaperFlow.rework, PaperFlow.submit, PaperFlow.approve):
        event.send(paper)
    assert paper.count == 2

    settle(paper)

    assert (paper.status, paper.count) == ("approved", 2)


def test_event_cancels_pending_body_after_it_parks(advance_clock):
    async def body(self):
        once("increment", increment_count, self.item)
        await sleep(self.run.started_at.replace(year=2100))

    flow, sheet = start_with_event(lambda self, data: setattr(self.item, "title", str(self.item.count)), body)

    flow.go.send(sheet)
    settle(sheet)

    assert (sheet.title, flow.run_for(sheet).status, Job.objects.count()) == ("1", "succeeded", 0)


def test_event_is_rejected_if_pending_body_changes_state():
    flow, sheet = start_with_event(body=lambda self: self.other)

    with pytest.raises(EventNotAllowed, match="its state is other"):
        flow.go.send(sheet)
    settle(sheet)

    assert sheet.status == "other"


def test_event_is_rejected_until_stuck_body_is_retried():
    flow, sheet = start_with_event(body=lambda self: 1 / self.item.count and None)

    with pytest.raises(EventNotAllowed, match="ZeroDivisionError"):
        flow.go.send(sheet)
    with pytest.raises(RunStuck):
        settle()
    assert flow.available_events(sheet) == []
    with pytest.raises(EventNotAllowed, match="Retry the run"):
        flow.go.send(sheet)
    increment_count(sheet)
    retry(flow.run_for(sheet))

    assert flow.go.send(sheet).status == "succeeded"


def test_event_is_rejected_while_previous_state_unwinds():
    class Flow(Review[Sheet]):
        @Review.draft.enter
        async def fit(self):
            await run("part", once("make", Part.objects.create))

    sheet = start_row(Flow)
    settle()
    Flow.submit.send(sheet)

    assert Flow.available_events(sheet) == []
    with pytest.raises(EventNotAllowed, match="Try again shortly"):
        Flow.approve.send(sheet)
    settle()
    assert (Flow.approve.send(sheet).status, reload_row(sheet).count) == ("succeeded", 1)


def test_model_form_validates_against_row_without_saving():
    received = []
    flow, sheet = start_with_event(
        lambda self, data: received.append(data), form=forms.modelform_factory(Sheet, fields=["count"])
    )

    flow.go.send(sheet, data={"count": "7"})

    assert (received, reload_row(sheet).count, Sheet.objects.count()) == ([{"count": 7}], 0, 1)


def test_start_and_event_query_counts(django_assert_num_queries, monkeypatch):
    # Other tests leave this field tracked, and a row with two tracked fields is written by save().
    monkeypatch.setattr(Sheet, "payment", DeferredAttribute(Sheet._meta.get_field("payment")))
    flow, _ = start_with_event()
    sheet = Sheet.objects.create()
    # Each count includes a savepoint and its release, unless they share another statement's query.
    start_query_count, event_query_count = {
        "sqlite": (7, 8),
        "postgresql": (1, 2) if get_config().POSTGRES_FAST_PATH else (5, 6),
        "mysql": (6, 7),
    }[connection.vendor]

    with django_assert_num_queries(start_query_count):
        flow.start(sheet)
    with django_assert_num_queries(event_query_count):
        flow.go.send(sheet)

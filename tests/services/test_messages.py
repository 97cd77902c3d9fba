"""Events that are published for a value of a correlation field."""

from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from types import new_class

import pytest
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command
from django.db import transaction
from django.urls import reverse

from sagas import (
    Cancelled,
    CannotRepair,
    Event,
    EventInvalid,
    State,
    Success,
    UsageError,
    Workflow,
    WorkflowError,
    cancel,
    wait_for,
)
from sagas.definition import registry
from sagas.models import Message
from sagas.runners.worker import Worker
from sagas.services import messages, pruning
from sagas.store.clock import get_now
from sagas.testing import replace_activity, settle
from tests.apps.services_app.models import Sheet
from tests.apps.services_app.workflows import ReasonForm, call_provider
from tests.apps.tenants.helpers import API_URL, create_client
from tests.services.test_races import run_concurrently
from tests.support.run_utils import get_history, start_row

pytestmark = pytest.mark.django_db

OK = {"reason": "ok"}


@pytest.fixture
def flow():
    class Payout(Workflow[Sheet]):
        draft = State(initial=True)
        paying = State()
        paid = Success()
        dropped = Cancelled()

        submit = Event(source=draft, target=paying)
        settled = Event(source=paying, target=paid, form=ReasonForm, correlation_field="title")
        noted = Event(source=paying, form=ReasonForm, correlation_field="title")

        @paying.enter
        async def collect_notes(self):
            while True:
                self.item.payment += (await wait_for(self.noted))["reason"]

        @paying.after(timedelta(days=1))
        def expire(self):
            return self.dropped

        @settled.handler
        def reject_wrong_amount(self, data):
            if data["reason"] == "wrong":
                raise WorkflowError("wrong amount")

    return Payout


def start_paying(flow, title="po_1"):
    sheet = start_row(flow, title=title, payment="")
    flow.submit.send(sheet)
    settle()
    return sheet


def get_statuses():
    return list(Message.objects.order_by("id").values_list("status", flat=True))


def run_worker(*rows):
    """Executes no sweep, so that only the hooks can match a message."""
    Message.objects.update(sweep_at=None)
    Worker().run(until_idle=True)
    for row in rows:
        row.refresh_from_db()


@pytest.mark.parametrize(
    ("renamed", "is_compatible"), [({}, False), ({"settled": "cleared"}, True), ({"settled": None}, True)]
)
def test_check_reports_pending_message_of_missing_event(flow, renamed, is_compatible):
    flow.settled.publish("po_1", OK)
    del registry.definitions[flow.name]
    attributes = {"name": flow.name, "renamed": renamed, "draft": (draft := State(initial=True)), "paid": Success()}
    attributes |= {"cleared": Event(source=draft, correlation_field="title"), "__module__": __name__}
    new_class("Payout", (Workflow[Sheet],), exec_body=lambda body: body.update(attributes))

    with nullcontext() if is_compatible else pytest.raises(CommandError, match="incompatible with 1 message"):
        call_command("sagas", "check", skip_checks=True)


def test_message_is_delivered_to_row_with_exactly_that_value(flow, drain):
    sheet, other = start_paying(flow), start_paying(flow, "PO_1")
    message = flow.settled.publish(" po_1 ", OK)
    drain(sheet, other, message)

    assert (sheet.status, other.status, message.status) == ("paid", "paying", "delivered")
    assert message.run == flow.run_for(sheet)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("last_action", ["save", "start", "submit"])
def test_early_message_is_delivered_without_sweep(flow, last_action):
    flow.settled.publish("po_1", OK)
    sheet = Sheet.objects.create(title="" if last_action == "save" else "po_1", status="paying")
    if last_action == "submit":
        Sheet.objects.update(status="draft")
    if last_action != "start":
        flow.start(sheet)
    run_worker(sheet)
    assert get_statuses() == ["pending"]
    sheet.title = "po_1"
    {"save": Sheet.save, "start": flow.start, "submit": flow.submit.send}[last_action](sheet)
    run_worker(sheet)

    assert (sheet.status, get_statuses()) == ("paid", ["delivered"])


def test_sweep_finds_value_written_by_update(flow, advance_clock):
    sheet = start_paying(flow, "")
    flow.settled.publish("po_1", OK)
    Sheet.objects.update(title="po_1")
    advance_clock(seconds=10)
    Worker().run(until_idle=True)
    sheet.refresh_from_db()

    assert sheet.status == "paid"


def test_webhook_that_precedes_activity_result_applies_before_next_activity():
    calls = []

    class Payout(Workflow[Sheet]):
        draft = State(initial=True)
        paid = Success()
        dropped = Cancelled()
        settled = Event(source=draft, target=paid, correlation_field="title")

        @draft.enter
        async def pay(self):
            self.item.title = await call_provider(self.item)
            await call_provider(self.item)
            return self.dropped

    def send_webhook(sheet):
        calls.append(Payout.settled.publish("po_1").status)
        return "po_1"

    sheet = start_row(Payout)
    with replace_activity(call_provider, send_webhook):
        settle(sheet)

    assert (sheet.status, calls, get_statuses()) == ("paid", ["pending"], ["delivered"])


@pytest.mark.parametrize("is_early", [False, True])
def test_messages_are_delivered_in_order_and_once_per_key(flow, drain, is_early):
    sheet = None if is_early else start_paying(flow)
    published = [flow.noted.publish("po_1", {"reason": key}, key=key) for key in "abacb"]
    sheet = sheet or start_paying(flow)
    drain(sheet)

    assert (sheet.payment, get_statuses()) == ("abc", ["delivered"] * 3)
    assert flow.noted.publish("po_1", OK, key=" a ") == published[0] == published[2]


@pytest.mark.parametrize(("hours", "expected"), [(23, ("paid", "delivered")), (25, ("dropped", "pending"))])
def test_message_counts_from_its_publication(flow, drain, advance_clock, hours, expected):
    sheet = start_paying(flow)
    advance_clock(hours=hours)
    message = flow.settled.publish("po_1", OK)
    advance_clock(hours=5)
    drain(sheet, message)

    assert (sheet.status, message.status) == expected


def test_message_of_cancelled_run_goes_to_next_run(flow):
    sheet = start_row(flow, title="po_1")
    flow.settled.publish("po_1", OK)
    settle()
    cancel(flow.run_for(sheet))
    settle()
    other = start_paying(flow)
    settle(other)

    assert (other.status, get_statuses()) == ("paid", ["delivered"])


def test_held_message_is_not_delivered_after_value_has_changed(flow):
    sheet = start_row(flow, title="po_1")
    flow.settled.publish("po_1", OK)
    settle()
    Sheet.objects.update(title="po_2")
    flow.submit.send(sheet)
    settle(sheet)

    assert (sheet.status, get_statuses()) == ("paying", ["pending"])


@pytest.mark.parametrize("is_second_row_late", [False, True])
def test_message_for_several_live_rows_is_rejected(flow, is_second_row_late):
    sheet = start_row(flow, title="po_1")
    if not is_second_row_late:
        start_row(flow, title="po_1")
    message = flow.settled.publish("po_1", OK)
    settle()
    start_row(flow, title="po_1")
    flow.submit.send(sheet)
    settle(sheet, message)

    assert (sheet.status, message.status) == ("paying", "rejected")
    assert "Several rows" in message.reason


def test_rejected_message_keeps_reason_and_does_not_block_next(flow, drain):
    sheet = start_paying(flow)
    message = flow.settled.publish("po_1", {"reason": "wrong"})
    flow.settled.publish("po_1", OK)
    drain(sheet, message)

    assert (sheet.status, message.reason, get_statuses()) == ("paid", "wrong amount", ["rejected", "delivered"])
    assert "dropped" in str(get_history(flow.run_for(sheet)))


@pytest.mark.parametrize("is_held", [False, True])
def test_expired_message_can_be_published_again_once(flow, drain, advance_clock, is_held):
    sheet = start_row(flow, title="po_1" if is_held else "")
    message = flow.settled.publish("po_1", OK, ttl=timedelta(hours=1))
    drain()
    advance_clock(hours=1)
    drain(message)
    assert (message.status, flow.run_for(sheet).held_event_count) == ("expired", 0)
    Sheet.objects.update(title="po_1")
    flow.submit.send(sheet)
    messages.republish_message(message)
    with pytest.raises(CannotRepair, match="only once"):
        messages.republish_message(message)
    drain(sheet)

    assert (sheet.status, get_statuses()) == ("paid", ["expired", "delivered"])


@pytest.mark.parametrize(
    ("arguments", "error_type", "text"),
    [
        ({"value": " "}, EventInvalid, "must be a title"),
        ({"value": None}, EventInvalid, "got None"),
        ({"value": "a\0"}, EventInvalid, "valid characters"),
        ({"value": "a" * 1001}, EventInvalid, "1,000"),
        ({"data": {}}, EventInvalid, "reason: This field is required"),
        ({"data": "text"}, EventInvalid, "must be a mapping"),
        ({"ttl": timedelta(days=-1)}, UsageError, "ttl must be a positive timedelta"),
    ],
)
def test_invalid_input_stores_nothing(flow, arguments, error_type, text):
    with pytest.raises(error_type, match=text):
        flow.settled.publish(**{"value": "po_1", "data": OK, **arguments})

    assert not Message.objects.exists()


def test_event_without_correlation_field_cannot_be_published(flow):
    with pytest.raises(UsageError, match="correlation_field is None"):
        flow.submit.publish("po_1")


def test_message_is_rolled_back_with_caller(flow):
    sheet = start_paying(flow)
    with transaction.atomic():
        flow.settled.publish("po_1", OK)
        transaction.set_rollback(True)
    settle(sheet)

    assert (sheet.status, get_statuses()) == ("paying", [])


def test_sweep_reads_only_due_messages_and_delays_old_ones(flow, advance_clock, django_assert_num_queries):
    for number in range(3):
        flow.settled.publish(f"po_{number}", OK)
    advance_clock(days=1)
    messages.sweep_messages()
    advance_clock(minutes=59)

    with django_assert_num_queries(1):
        messages.sweep_messages()


def test_prune_deletes_old_finished_messages_but_not_pending_ones(flow, advance_clock):
    start_paying(flow)
    flow.settled.publish("po_1", OK)
    flow.settled.publish("po_2", OK, ttl=timedelta(hours=1))
    flow.settled.publish("po_3", OK)
    settle()
    advance_clock(days=1)
    settle()
    assert get_statuses() == ["delivered", "expired", "pending"]
    advance_clock(days=1)

    list(pruning.prune_runs(get_now()))

    assert get_statuses() == ["pending"]


@pytest.mark.django_db(transaction=True)
def test_duplicates_that_race_the_save_are_delivered_once_without_sweep(flow):
    def save_title(sheet, title):
        sheet.title = title
        sheet.save(update_fields=["title"])

    for number in range(10):
        sheet, title = start_paying(flow, ""), f"po_{number}"
        publish = partial(flow.noted.publish, title, OK, key="1")
        first, second, _ = run_concurrently(publish, publish, partial(save_title, sheet, title))
        run_worker(sheet)

        assert (first, sheet.payment) == (second, "ok")


@pytest.fixture
def expired_message(flow, advance_clock):
    message = flow.settled.publish("<po_1>", {"reason": "secret"})
    advance_clock(days=7)
    settle()
    return message


def test_admin_lists_messages_and_publishes_them_again_with_permission(expired_message, client, create_user):
    user, url = create_user("view_sheet"), reverse("admin:sagas_message_changelist")
    user.is_staff = True
    user.save()
    client.force_login(user)
    action = {"action": "republish_messages", "_selected_action": expired_message.pk}
    assert client.get(url).status_code == 403
    user.user_permissions.add(Permission.objects.get(content_type__app_label="sagas", codename="view_message"))
    for page_url in (f"{url}?status__exact=expired&q=<po_1>", f"{url}{expired_message.pk}/change/"):
        page = client.get(page_url).text
        assert ("&lt;po_1&gt;" in page, "secret" in page) == (True, False)
    client.post(url, action)
    assert get_statuses() == ["expired"]
    user.user_permissions.add(Permission.objects.get(content_type__app_label="sagas", codename="change_message"))

    assert "1 message was published again" in client.post(url, action, follow=True).text
    assert "only once" in client.post(url, action, follow=True).text
    assert get_statuses() == ["expired", "pending"]


def test_rest_lists_messages_and_publishes_them_again_with_permission(expired_message, settings):
    settings.ROOT_URLCONF = "tests.apps.tenants.urls"
    clients = [
        create_client(*codenames, username=f"user{len(codenames)}")
        for codenames in ([], ["view_message"], ["view_message", "change_message"])
    ]
    pages = [client.get(f"{API_URL}messages/?status=expired").json()["results"] for client in clients[:2]]
    url = f"{API_URL}messages/{expired_message.pk}/publish/"

    assert [[message["value"] for message in page] for page in pages] == [[], ["<po_1>"]]
    assert [client.post(url).status_code for client in (*clients, clients[2])] == [404, 403, 201, 409]

from datetime import timedelta

import pytest
from django.core.mail.backends.locmem import EmailBackend
from django.utils import timezone

from sagas import assign, claim
from sagas.models import Job
from sagas.testing import settle
from tests.apps.approvals.flows import ClaimFlow

pytestmark = pytest.mark.urls("tests.apps.approvals.urls")


def pop_mail(outbox):
    messages = sorted((*message.to, message.subject) for message in outbox)
    outbox.clear()
    return messages


def test_mail_is_sent_when_an_item_opens_is_assigned_and_is_overdue(
    users, start_claim, mailoutbox, advance_clock, transaction_mode
):
    row, run = start_claim(due_at=timezone.now() + timedelta(days=1))
    assert (mailoutbox, run.status) == ([], "waiting")
    settle()
    assert "http" not in mailoutbox[0].body
    assert pop_mail(mailoutbox) == [("manager@example.com", "Taxi (Review)")]
    assign(run, users.director)
    settle()
    assert pop_mail(mailoutbox) == [("director@example.com", "Assigned to you: Taxi (Review)")]
    for _ in range(2):
        advance_clock(days=2)
        row.save()
        settle()
    assert pop_mail(mailoutbox) == [("director@example.com", "Overdue: Taxi (Review)")]
    ClaimFlow.approve.send(row, actor=users.director)
    settle()
    claim(run, users.fay)
    settle()
    assert pop_mail(mailoutbox) == [(f"{name}@example.com", "Taxi (Finance)") for name in ("fay", "fred")]
    assert (run.legs.count(), Job.objects.count()) == (0, 0)


def test_moved_due_date_moves_the_overdue_mail(start_claim, mailoutbox, advance_clock):
    row, _ = start_claim(due_at=timezone.now() + timedelta(days=1))
    row.due_at += timedelta(days=2)
    row.save()
    for expected_count in (1, 2):
        advance_clock(days=2)
        settle()
        assert len(mailoutbox) == expected_count


def test_title_stays_text_and_the_link_uses_site_url(start_claim, mailoutbox, settings):
    settings.SAGAS = {**settings.SAGAS, "SITE_URL": "https://example.com/"}
    _, run = start_claim(title="<b>A & B</b>\r\nBcc: other@example.com")
    settle()
    (message,) = mailoutbox
    assert message.subject == "<b>A & B</b> Bcc: other@example.com (Review)"
    assert (message.recipients(), message.message().get_content_type()) == (["manager@example.com"], "text/plain")
    assert f"https://example.com/inbox/{run.work_item.id}/" in message.body


@pytest.mark.parametrize(("failure_count", "expected_recipients"), [(3, ["fay", "fred"]), (1000, ["fred"])])
def test_mail_failure_is_retried_and_never_sticks_the_run(
    start_claim, mailoutbox, monkeypatch, transaction_mode, failure_count, expected_recipients
):
    failures, send_messages = list(range(failure_count)), EmailBackend.send_messages

    def fail_for_fay(backend, messages):
        if messages[0].to == ["fay@example.com"] and failures:
            raise ConnectionRefusedError(failures.pop())
        return send_messages(backend, messages)

    monkeypatch.setattr(EmailBackend, "send_messages", fail_for_fay)
    _, run = start_claim(status="finance")
    settle()
    run.refresh_from_db()
    assert [address for address, _ in pop_mail(mailoutbox)] == [f"{name}@example.com" for name in expected_recipients]
    assert (run.status, Job.objects.count()) == ("waiting", 0)
    assert run.history.filter(kind="mail_failed", name="fay").exists() == ("fay" not in expected_recipients)


def test_pending_mail_does_not_delay_the_run_and_is_dropped(users, start_claim, mailoutbox):
    row, _ = start_claim()
    assert ClaimFlow.reject.send(row, actor=users.manager).status == "failed"
    settle()
    assert (mailoutbox, Job.objects.count()) == ([], 0)

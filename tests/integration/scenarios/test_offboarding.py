from datetime import timedelta

import pytest
from django.db.models import ProtectedError

from sagas import EventForbidden, EventInvalid, EventNotAllowed, cancel, retry
from sagas.models import Run
from sagas.testing import RunStuck, settle
from tests.apps.offboarding import fake_services
from tests.apps.offboarding.models import Resource, Subscriber
from tests.apps.offboarding.workflows import OffboardingFlow

pytestmark = pytest.mark.django_db

NAMES = [f"disk-{number:04}" for number in range(2000)]


@pytest.fixture(autouse=True)
def external_state(monkeypatch):
    monkeypatch.setattr(fake_services, "external_state", fake_services.ExternalState())
    return fake_services.external_state


def start_offboarding(names=NAMES):
    subscriber = Subscriber.objects.create(name="leaver")
    Resource.objects.bulk_create(Resource(subscriber=subscriber, name=name) for name in names)
    OffboardingFlow.start(subscriber)
    settle(subscriber)
    return subscriber


def test_resources_are_archived_and_row_is_deleted_after_extended_grace_period(external_state, clock, admin_user):
    subscriber = start_offboarding()
    run = OffboardingFlow.run_for(subscriber)
    clock.shift(timedelta(days=29))
    OffboardingFlow.extend.send(subscriber, actor=admin_user, data={"days": 14})
    clock.shift(timedelta(days=14))
    settle(subscriber)
    assert (subscriber.status, external_state.archived) == ("in_grace", [])

    clock.shift(timedelta(days=1))
    settle(subscriber)

    assert (external_state.archived, external_state.restored, external_state.closed) == (NAMES, [], ["leaver"])
    assert (Subscriber.objects.count(), Resource.objects.count()) == (0, 0)
    run = Run.objects.get(pk=run.pk)
    assert (run.status, run.state, run.item) == ("succeeded", "gone", None)


def test_only_failed_undo_of_2000_is_retried(external_state, clock):
    subscriber = start_offboarding()
    external_state.in_debt.add("leaver")
    external_state.unreachable.add(NAMES[1234])
    clock.shift(timedelta(days=30))

    with pytest.raises(RunStuck, match="disk-1234 is unreachable"):
        settle(subscriber)
    assert sorted(external_state.restored) == NAMES[:1234] + NAMES[1235:]

    external_state.unreachable.clear()
    retry(OffboardingFlow.run_for(subscriber))
    settle(subscriber)

    assert (subscriber.status, subscriber.resources.count()) == ("kept", 2000)
    assert (sorted(external_state.restored), external_state.closed) == (NAMES, [])


def test_grace_period_validates_extensions_and_allows_cancellation(external_state, clock, django_user_model):
    subscriber = start_offboarding(NAMES[:3])
    with pytest.raises(EventForbidden):
        OffboardingFlow.extend.send(subscriber, actor=django_user_model.objects.create_user("guest"), data={"days": 5})
    with pytest.raises(EventInvalid):
        OffboardingFlow.extend.send(subscriber, data={"days": 365})
    with pytest.raises(ProtectedError):
        subscriber.delete()

    cancel(OffboardingFlow.run_for(subscriber))
    clock.shift(timedelta(days=31))
    settle(subscriber)

    assert (subscriber.status, subscriber.resources.count(), external_state.archived) == ("stayed", 3, [])
    with pytest.raises(EventNotAllowed):
        OffboardingFlow.extend.send(subscriber, data={"days": 5})

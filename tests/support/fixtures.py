"""Fixtures for the tests of the engine. ``tests/conftest.py`` registers this module as a plugin."""

from datetime import timedelta
from functools import partial

import pytest
from django.contrib.auth.models import Permission, User
from django.utils import timezone

from sagas.definition import registry
from sagas.runners.worker import Worker
from sagas.services import pass_transactions, passes
from sagas.testing import settle
from sagas.tracking import saves
from tests.apps.replay_app import effects, workflows
from tests.apps.services_app.workflows import PartFlow
from tests.support.batching import create_batching_context


@pytest.fixture(autouse=True)
def reset_state():
    """Clears the registered bodies, external calls and injected errors of ``replay_app`` after each test."""
    yield
    for collection in (workflows.registered_bodies, effects.external_calls, effects.injected_errors):
        collection.clear()


@pytest.fixture(autouse=True)
def restore_registry():
    """Unregisters the workflows that a test defines."""
    definitions, duplicates = dict(registry.definitions), list(registry.duplicates)
    yield
    if (registry.definitions, registry.duplicates) != (definitions, duplicates):
        registry.definitions.clear()
        registry.definitions.update(definitions)
        registry.duplicates[:] = duplicates
        # Any call of install_tracking() invalidates the hooks' cache of the registry.
        saves.install_tracking(PartFlow.workflow_definition)


@pytest.fixture(params=["single_run", "batched"])
def transaction_mode(request, db, monkeypatch):
    """Runs ``settle()`` in its default mode, and in a worker's mode: no savepoints, and cached coroutines."""
    worker_context = create_batching_context()
    if request.param == "batched":
        monkeypatch.setattr(passes, "advance_runs", partial(passes.advance_runs, worker=worker_context))
    yield request.param
    worker_context.evict_runs(list(worker_context.replay_cache))


@pytest.fixture(params=["settle", "worker"])
def drain(request):
    """A function that executes all due jobs, with ``settle()`` or a ``Worker``, and then refreshes ``rows``."""

    def run_worker(*rows):
        Worker().run(until_idle=True)
        for row in rows:
            row.refresh_from_db()

    return settle if request.param == "settle" else run_worker


@pytest.fixture
def clock(time_machine):
    time_machine.move_to(timezone.now())
    return time_machine


@pytest.fixture
def advance_clock(clock):
    """A function that advances the clock by ``timedelta(**duration)``."""
    return lambda **duration: clock.shift(timedelta(**duration))


@pytest.fixture
def create_user():
    """A function that creates a user who has the ``services_app`` permissions in ``codenames``."""

    def create_with_permissions(*codenames):
        user = User.objects.create(username=f"user{User.objects.count()}")
        permissions = Permission.objects.filter(codename__in=codenames, content_type__app_label="services_app")
        user.user_permissions.set(permissions)
        return user

    return create_with_permissions


@pytest.fixture
def connect_receiver():
    """A function that connects a signal receiver until the test ends."""
    connections = []

    def connect_to_signal(signal, receiver, sender=None):
        signal.connect(receiver, sender)
        connections.append((signal, receiver, sender))

    yield connect_to_signal
    for signal, receiver, sender in connections:
        signal.disconnect(receiver, sender)


@pytest.fixture
def disable_batch_timeout(monkeypatch):
    """Otherwise a busy machine postpones some runs of a batch."""
    monkeypatch.setattr(pass_transactions, "_MAX_BATCH_SECONDS", float("inf"))

"""Executes a body on the real engine, under the actions that the reference chose."""

from contextlib import contextmanager
from random import Random
from unittest.mock import patch
from uuid import uuid4

from django.utils import timezone

import sagas
from sagas.context import AbortSignal
from sagas.engine import replay_cache
from sagas.engine.attempts import execute_attempt
from sagas.enums import ACTIVITY_CLASSES
from sagas.models import Compensation, Job, Leg, Run
from sagas.replay import journal
from sagas.services import passes
from sagas.store import leases
from sagas.store.backends import get_connection
from tests.apps.differential_app.models import Approval
from tests.apps.differential_app.workflows import ApprovalFlow, OrderFlow, current_body
from tests.integration.differential import actions
from tests.integration.differential.programs import PRIMITIVE_NAMES, load_body
from tests.support.batching import create_batching_context
from tests.support.queries import read_all

# "replay" has no worker context, like settle(). "cached" has one. "restarted" has two, and replaces them at random.
MODES = ("replay", "cached", "restarted")
MAX_PASS_COUNT = 100
JOB_FILTER = leases.JobFilter([OrderFlow.workflow_definition.name, ApprovalFlow.workflow_definition.name])


class ActionImpossible(Exception):
    """The engine's state has diverged so that it cannot repeat an action."""


@contextmanager
def cache_every_coroutine(is_enabled):
    """By default a worker keeps a short body only while it waits for an activity, and generated bodies are short."""
    size = 0 if is_enabled else journal.SMALL_JOURNAL_SIZE
    with patch.object(journal, "SMALL_JOURNAL_SIZE", size), patch.object(replay_cache, "SMALL_JOURNAL_SIZE", size):
        yield


def execute_on_engine(code, seed, reference_actions, mode):
    """Returns the trace, and the error of the run if it is stuck."""
    body = load_body(code, {name: getattr(sagas, name) for name in PRIMITIVE_NAMES})
    with actions.prepare_execution() as clock, current_body.set(body), cache_every_coroutine(seed % 4 != 0):
        execution = EngineExecution(seed, mode)
        try:
            execution.run_until_idle()
            for action in reference_actions:
                actions.begin_action(action, clock)
                execution.apply_action(action)
                execution.run_until_idle()
        except (ActionImpossible, sagas.EventRefused, sagas.CannotCancel, sagas.CannotRestart) as error:
            actions.log_effect(f"{type(error).__name__}: {error}")
        finally:
            for context in execution.contexts:
                context.evict_runs(list(context.replay_cache))
        run = Run.objects.get(pk=execution.run.pk)
        leftover_jobs = [] if run.status == "stuck" else [f"job {job.kind}" for job in read_all(Job)]
        return actions.read_trace(run.status) + leftover_jobs, run.error if run.status == "stuck" else ""


class EngineExecution:
    def __init__(self, seed, mode):
        self.mode, self.random = mode, Random(f"restarts {seed}")
        self.contexts = [create_batching_context() for _ in range(MODES.index(mode))]
        self.order = actions.create_order(seed)
        self.run = OrderFlow.start(self.order)
        self.jobs = []

    def choose_context(self):
        if not self.contexts:
            return None
        index = self.random.randrange(len(self.contexts))
        if self.mode == "restarted" and self.random.random() < 0.25:
            self.contexts[index].evict_runs(list(self.contexts[index].replay_cache))
            self.contexts[index] = create_batching_context()
        return self.contexts[index]

    def run_until_idle(self):
        for _ in range(MAX_PASS_COUNT):
            self.jobs, now = read_all(Job), timezone.now()
            due_jobs = [job for job in self.jobs if not job.is_activity and job.due_at and job.due_at <= now]
            if not due_jobs:
                return
            passes.advance_runs({job.run_id: [] for job in due_jobs}, self.choose_context())
        raise ActionImpossible(f"jobs are still due after {MAX_PASS_COUNT} passes")

    def apply_action(self, action):
        match action.kind:
            case "execute_activity":
                self.execute_activity(*action.argument)
            case "approve" | "reject":
                getattr(ApprovalFlow, action.kind).send(Approval(pk=action.argument))
            case "notify":
                OrderFlow.notify.send(self.order, data={"amount": action.argument})
            case "cancel":
                sagas.cancel(self.run)
            case "restart":
                sagas.restart(self.run, force=True)
            case "close" | "close_after_activities" | "repeat":
                getattr(OrderFlow, action.kind).send(self.order)

    def execute_activity(self, name, index):
        """Executes the pending call number ``index`` among those whose first argument is ``name``."""
        connection, now = get_connection("default"), timezone.now()
        limits = [leases.ClaimLimit(ACTIVITY_CLASSES, len(self.jobs) + 1)]
        jobs = leases.claim_jobs(connection, JOB_FILTER, limits, uuid4().hex, now, passes.get_lease_end(now))
        matching_jobs = [job for job in jobs if f'"{name}"' in job.arguments]
        if len(matching_jobs) > 1:
            positions = {record.id: record.position for model in (Leg, Compensation) for record in read_all(model)}
            matching_jobs.sort(key=lambda job: (positions.get(job.record_id, 0), job.id))
        if index >= len(matching_jobs):
            raise ActionImpossible(f"{name} is not pending")
        job = matching_jobs[index]
        if other_jobs := [each for each in jobs if each is not job]:
            leases.release_leases(connection, other_jobs, now)
        passes.advance_runs({job.run_id: [execute_attempt(job, AbortSignal())]}, self.choose_context())

"""Simulates the workers, the users and the clock around the real engine, one action at a time."""

import sqlite3
from collections import Counter
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from random import Random
from uuid import uuid4

from django.db import OperationalError, connection, transaction
from django.utils import timezone

from sagas import CannotCancel, EventNotAllowed, cancel, retry
from sagas.context import AbortSignal
from sagas.engine import attempts
from sagas.enums import ACTIVITY_CLASSES, UNFINISHED_RUN_STATUSES
from sagas.models import Compensation, Job, Leg, Run
from sagas.services import passes
from sagas.services.repairs import REPAIRS
from sagas.services.worker_context import WorkerContext
from sagas.store import leases
from sagas.store.backends import get_connection
from tests.apps.simulation_app.models import Node, Request
from tests.apps.simulation_app.plans import ManualChild
from tests.apps.simulation_app.workflows import ListenerFlow, NodeFlow, RequestFlow
from tests.support.batching import create_batching_context
from tests.support.queries import read_all

MAX_STEPS = 1500
# Five worker crashes mark a run as stuck, which the model does not cover.
MAX_CRASH_COUNT = 4
TERMINALS = ("done", "failed", "cancelled")
JOB_FILTER = leases.JobFilter([flow.workflow_definition.name for flow in (NodeFlow, RequestFlow, ListenerFlow)])


@dataclass
class Worker:
    context: WorkerContext = field(default_factory=create_batching_context)
    claimed: list = field(default_factory=list)
    outcomes: list = field(default_factory=list)

    def crash(self):
        self.context.evict_runs(list(self.context.replay_cache))
        self.context, self.claimed, self.outcomes = create_batching_context(), [], []


class TransientErrorInjector:
    """Raises "database is locked" from one statement."""

    supports_batching = True

    def __init__(self, remaining_count):
        self.remaining_count = remaining_count

    def __call__(self, execute, sql, params, many, context):
        if "SAVEPOINT" not in sql:
            self.remaining_count -= 1
            if self.remaining_count == 0:
                raise OperationalError("database is locked") from sqlite3.OperationalError()
        return execute(sql, params, many, context)


class Driver:
    def __init__(self, external_state, schedule, clock):
        self.external_state, self.schedule, self.clock = external_state, schedule, clock
        self.random = Random(schedule.seed)
        self.started_at = timezone.now()
        self.workers = [Worker(), Worker()]
        self.delivered = []
        self.crash_count = 0
        self.action_count = 0
        self.runs, self.jobs = {}, []
        self.logged = set()
        self.fault_counts = Counter()

    def run_plan(self, root):
        try:
            self.execute_action(partial(self.start_run, root))
            for steps, fault in self.schedule.faults:
                for _ in range(steps):
                    if not self.is_finished():
                        self.execute_next_action()
                if not self.is_finished():
                    self.fault_counts[fault] += 1
                    self.inject_fault(fault)
            while not self.is_finished():
                self.execute_next_action()
        finally:
            for worker in self.workers:
                worker.crash()

    def start_run(self, root):
        NodeFlow.start(Node.objects.create(name=root.name))

    def get_event_targets(self):
        return [name for name in self.get_open_names() if isinstance(self.external_state.parts[name], ManualChild)]

    def choose_event(self, name):
        return self.random.choice(["approve"] * 4 + ["reject"])

    def is_finished(self):
        return (
            not self.jobs and not self.get_unfinished_names() and not any(w.claimed or w.outcomes for w in self.workers)
        )

    def get_unfinished_names(self):
        return [name for name, run in self.runs.items() if run.status in UNFINISHED_RUN_STATUSES]

    def execute_action(self, action):
        """Executes ``action``, reloads the runs and jobs, and logs the changes of the runs."""
        self.action_count += 1
        assert self.action_count < MAX_STEPS, f"These runs do not terminate: {self.get_unfinished_names()}"
        self.clock.shift(timedelta(milliseconds=1))
        self.external_state.log_fact("clock", detail=str((timezone.now() - self.started_at).total_seconds()))
        since = self.external_state.next_tick()
        action()
        self.runs = {run.object_id: run for run in read_all(Run)}
        self.jobs = read_all(Job)
        for name, run in self.runs.items():
            assert not run.is_body_stuck, f"{name} is stuck: {run.error}"
            stages = {"run": True, "terminal": run.state in TERMINALS, "finished": not run.is_live}
            for kind, is_reached in stages.items():
                if is_reached and (kind, name) not in self.logged:
                    self.logged.add((kind, name))
                    self.external_state.log_fact(kind, name, run.state, since)

    # Normal operation

    def execute_next_action(self):
        actions = self.get_ready_actions()
        if not actions:
            self.external_state.log_fact("idle")
        pending = self.get_event_targets()
        due_times = [
            job.due_at for job in self.jobs if job.due_at and not job.lease_token and job.due_at > timezone.now()
        ]
        if pending and self.random.random() < (0.15 if actions else 0.75 if due_times else 1):
            name = self.random.choice(pending)
            self.execute_action(partial(self.send_event, name, self.choose_event(name)))
        elif actions:
            self.execute_action(self.random.choice(actions))
        elif due_times:
            self.execute_action(partial(self.clock.move_to, min(due_times)))
        else:
            assert self.is_finished(), (
                f"Nothing is due, and these runs never end: {self.get_unfinished_names()}, jobs: {self.jobs}"
            )

    def get_ready_actions(self):
        """The actions that require no manual event and no timer."""
        now = timezone.now()
        claimable = [job for job in self.jobs if job.due_at and (job.due_at <= now or not job.lease_token)]
        actions = []
        for worker in self.workers:
            if worker.outcomes or self.get_due_run_ids():
                actions.append(partial(self.execute_pass, worker))
            if any(job.is_activity and job.due_at <= now for job in claimable):
                actions.append(partial(self.claim_jobs, worker))
            actions += [partial(self.execute_attempt, worker)] * len(worker.claimed)
        retries = [
            job.due_at for job in claimable if job.due_at > now and (job.is_activity or job.kind == "undo_retry")
        ]
        if retries:
            actions.append(partial(self.clock.move_to, min(retries)))
        return actions + [partial(self.repair_run, run) for run in self.runs.values() if run.status == "stuck"]

    def get_due_run_ids(self):
        now = timezone.now()
        return [job.run_id for job in self.jobs if not job.is_activity and job.due_at and job.due_at <= now]

    def get_open_names(self):
        return [name for name, run in self.runs.items() if run.state not in TERMINALS]

    def claim_jobs(self, worker):
        now, limits = timezone.now(), [leases.ClaimLimit(ACTIVITY_CLASSES, self.random.choice((1, 2, 8)))]
        worker.claimed += leases.claim_jobs(
            get_connection("default"), JOB_FILTER, limits, uuid4().hex, now, passes.get_lease_end(now)
        )

    def execute_attempt(self, worker):
        job, signal = worker.claimed.pop(self.random.randrange(len(worker.claimed))), AbortSignal()
        stored = self.get_leased_job(job)
        should_abort = stored is None or attempts.should_abort(stored)
        abort_timing = self.random.choice(("before", "during", "never")) if should_abort else "never"
        if abort_timing == "before":
            signal.set()
        self.external_state.aborts_attempt = abort_timing == "during"
        worker.outcomes.append(attempts.execute_attempt(job, signal))

    def get_leased_job(self, claim):
        return next((job for job in self.jobs if (job.id, job.lease_token) == (claim.id, claim.lease_token)), None)

    def execute_pass(self, worker, fault="", extra=None):
        """Advances a random subset of the due runs and finished attempts, or the redundant work in ``extra``."""
        since, mode = self.external_state.next_tick(), self.schedule.mode
        is_batched = mode == "batched" or (mode == "mixed" and self.random.random() < 0.6)
        work = extra or self.choose_work(worker, is_batched)
        context = worker.context if is_batched else None
        free_slots = self.random.choice((0, 1, 8, 8))
        facts, result = len(self.external_state.facts), passes.PassResult(set(work))
        if fault == "crash at commit":
            with transaction.atomic():
                result.eager_jobs = passes.advance_runs(work, context, free_slots).eager_jobs
                transaction.set_rollback(True)
        elif fault == "transient error":
            with (
                suppress(OperationalError),
                connection.execute_wrapper(TransientErrorInjector(self.random.randint(1, 16))),
            ):
                result = passes.advance_runs(work, context, free_slots)
        else:
            result = passes.advance_runs(work, context, free_slots)
        if (busy := result.busy_run_ids) == set(work):
            del self.external_state.facts[facts:]
        # A pass that leaves a result for after a deadline still records the earlier ones.
        leases_after = {(job.id, job.lease_token) for job in read_all(Job)}
        for outcome in [outcome for outcomes in work.values() for outcome in outcomes]:
            if outcome.job.run_id in busy and (outcome.job.id, outcome.job.lease_token) in leases_after:
                continue
            worker.outcomes = [each for each in worker.outcomes if each is not outcome]
            self.delivered.append(outcome)
            if self.get_leased_job(outcome.job):
                self.external_state.log_fact("received", str(outcome.job.id), type(outcome).__name__, since)
        worker.claimed += result.eager_jobs
        if fault.startswith("crash"):
            self.expire_leases(worker)
            worker.crash()

    def choose_work(self, worker, is_batched):
        items = [(run_id, []) for run_id in self.get_due_run_ids()] + [
            (each.job.run_id, [each]) for each in worker.outcomes
        ]
        self.random.shuffle(items)
        work = {}
        for run_id, outcomes in items:
            if not work or ((is_batched or run_id in work) and self.random.random() < 0.7):
                work.setdefault(run_id, []).extend(outcomes)
        return work

    def repair_run(self, run):
        """Resolves one stuck activity or undo of ``run``, as an operator would."""
        stuck = [*Leg.objects.filter(run=run, status="stuck"), *Compensation.objects.filter(run=run, status="stuck")]
        assert stuck, f"{run} is stuck with nothing to repair: {run.error}"
        work, since = self.random.choice(sorted(stuck, key=lambda each: each.position)), self.external_state.next_tick()
        name = self.get_name(work)
        if isinstance(work, Leg) and self.external_state.parts[name].behavior == "fails":
            REPAIRS["fail_activity"].apply(work, reason="the service has no record of it")
            self.external_state.log_fact("declared failed", name, since=since)
        elif isinstance(work, Compensation) and self.random.random() < 0.3 and not self.has_undone(name):
            REPAIRS["skip_undo"].apply(work, reason="undone manually")
            self.external_state.log_fact("undo skipped", name, since=since)
        else:
            self.external_state.repaired.add(name if isinstance(work, Leg) else f"undo {name}")
            if self.random.random() < 0.3:
                retry(run)
            else:
                (REPAIRS["retry_activity"].apply if isinstance(work, Leg) else REPAIRS["retry_undo"].apply)(work)

    def get_name(self, work):
        """A map's branches share its label, and take the positions after its own."""
        if work.label in self.external_state.parts and not getattr(
            self.external_state.parts[work.label], "is_map", False
        ):
            return work.label
        return self.external_state.parts[work.group.label].works[work.position - work.group.position - 1].name

    def has_undone(self, name):
        return any(fact.kind == "undo" and fact.name == name for fact in self.external_state.facts)

    def send_event(self, name, event):
        run, since = self.runs[name], self.external_state.next_tick()
        flow, model = (
            (RequestFlow, Request) if isinstance(self.external_state.parts[name], ManualChild) else (NodeFlow, Node)
        )
        facts = len(self.external_state.facts)
        try:
            if event == "cancel":
                cancel(copy(run))
            else:
                getattr(flow, event).send(model.objects.get(name=name))
        except EventNotAllowed, CannotCancel:
            # An event first executes the run's ready jobs, which may end the run.
            has_ready_job = run.jobs.filter(ready_at__lte=timezone.now()).exists()
            is_unwinding = run.body_status == "not_started" and (run.cancelling_count or run.cleanup_status)
            is_expected = run.state in TERMINALS or (event != "cancel" and (has_ready_job or is_unwinding))
            assert is_expected, f"{name} rejected {event}"
            del self.external_state.facts[facts:]
        else:
            assert run.state not in TERMINALS or (event, run.state) == ("cancel", "cancelled"), (
                f"{name} accepted {event}"
            )
            if run.state not in TERMINALS:
                self.external_state.log_fact("sent", name, event, since)

    # Fault injection

    def inject_fault(self, fault):
        worker, name = (
            self.random.choice(self.workers),
            self.random.choice(self.get_unfinished_names() or list(self.runs)),
        )
        match fault:
            case "settle":
                while actions := self.get_ready_actions():
                    self.execute_action(self.random.choice(actions))
            case "clock":
                self.execute_action(partial(self.clock.shift, timedelta(minutes=self.random.choice((4, 11, 31)))))
            case "cancel":
                self.execute_action(partial(self.send_event, name, "cancel"))
            case "event":
                self.execute_action(partial(self.send_event, name, self.random.choice(("approve", "reject"))))
            case "duplicate pass":
                self.execute_action(partial(self.execute_pass, worker, extra={self.runs[name].id: []}))
            case "duplicate outcome" if self.delivered:
                outcome = self.random.choice(self.delivered[-3:])
                self.execute_action(partial(self.execute_pass, worker, extra={outcome.job.run_id: [outcome]}))
            case "suspend" if self.crash_count < MAX_CRASH_COUNT:
                self.execute_action(
                    partial(self.expire_leases, max(self.workers, key=lambda w: len(w.claimed + w.outcomes)))
                )
            case "transient error" | "crash at commit" | "crash after commit" if self.crash_count < MAX_CRASH_COUNT:
                while not (ready := [each for each in self.workers if each.outcomes or self.get_due_run_ids()]):
                    if self.is_finished():
                        return
                    self.execute_next_action()
                self.execute_action(partial(self.execute_pass, self.random.choice(ready), fault))

    def expire_leases(self, worker):
        """Makes the jobs of ``worker`` claimable. A worker that was only suspended still executes them too."""
        self.crash_count += 1
        for job in [*worker.claimed, *(outcome.job for outcome in worker.outcomes)]:
            Job.objects.filter(id=job.id, lease_token=job.lease_token).update(due_at=timezone.now())

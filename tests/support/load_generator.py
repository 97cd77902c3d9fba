"""Places orders, and sends their events concurrently to provoke futures."""

import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

from django.db import Error, connections, transaction
from django.utils import timezone

from sagas import abandon_attempt, cancel, retry
from sagas.enums import UNFINISHED_RUN_STATUSES
from sagas.errors import OperationRejected
from sagas.models import Job, Leg, Run, get_database_alias
from sagas.queries.health import select_long_attempts
from tests.apps.worker_app.models import Case, Order, Part
from tests.apps.worker_app.workflows import BASKETS, PARTS, CaseFlow, OrderFlow, PartFlow

KINDS = [*PARTS, *BASKETS]
_MAX_LIVE_ORDERS = 60
# The final status of each scenario that could disturb other runs. The generator cancels the buggy ones.
DISRUPTIVE_SCENARIOS = {
    "buggy_body": "cancelled",
    "slow_body": "succeeded",
    "hung_activity": "succeeded",
    "hung_async_activity": "succeeded",
    "hung_without_timeout": "succeeded",
}


def get_queryset(model):
    return model.objects.using(get_database_alias())


def is_outage(error):
    state = getattr(error.__cause__, "sqlstate", None)
    return state is None or state.startswith(("08", "57P"))


class LoadGenerator:
    def __init__(self, order_count, seed=0, concurrency=3, expects_outages=False, disruptive_count=0):
        self.order_count = order_count
        self.placed_count = 0
        self.disruptive_count = min(disruptive_count, order_count)  # distributed evenly over the orders
        self.accepted = {}  # (order or part, event name) -> whether it was accepted
        self.errors = []  # database errors that reached a request, except outages
        self.retried = []  # the error fingerprint of each stuck run that was retried
        self._random = random.Random(seed)
        self._concurrency = concurrency
        self._expects_outages = expects_outages
        self._handled_order_ids = set()
        self._is_stopped = False

    def run_load(self, timeout, get_order_limit=lambda: float("inf")):
        """Place at most ``get_order_limit()`` orders so far. Return when all runs have finished, or at ``timeout``."""
        deadline, futures = time.monotonic() + timeout, []
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                while time.monotonic() < deadline:
                    if self._retry_after_outage(partial(self._poll_orders, pool, futures, get_order_limit)):
                        break
                    time.sleep(0.02)
                else:
                    self._is_stopped = True
            except BaseException:
                self._is_stopped = True
                raise
        for future in futures:
            future.result()
        return self

    def _poll_orders(self, pool, futures, get_order_limit):
        live = get_queryset(Run).filter(status__in=UNFINISHED_RUN_STATUSES)
        capacity = _MAX_LIVE_ORDERS - live.filter(workflow=OrderFlow.name).count()
        for _ in range(
            int(min(capacity, 20, self.order_count - self.placed_count, get_order_limit() - self.placed_count))
        ):
            self._execute_request(partial(self._place_order, self.placed_count + 1))
            self.placed_count += 1
        waiting = defaultdict(list)
        keys = live.filter(workflow=PartFlow.name).values_list("object_id", flat=True)
        for part in (
            get_queryset(Part).filter(pk__in=list(keys)).exclude(order=None).select_related("order").order_by("pk")
        ):
            waiting[part.order].append(part)
        for order, parts in waiting.items():
            if order.pk not in self._handled_order_ids:
                self._handled_order_ids.add(order.pk)
                futures.append(pool.submit(self._send_events, order, parts))
        if self._expects_outages:
            # Random kills can interrupt one job five times, which correctly marks its run stuck.
            for run in live.filter(status="stuck", error__contains="5 times"):
                self.retried.append(run.error_fingerprint)
                self._execute_request(partial(retry, run))
        if self.disruptive_count:
            self._repair_disruptive_runs(live)
        return self.placed_count == self.order_count and not live.exists() and not get_queryset(Job).exists()

    def _repair_disruptive_runs(self, live):
        for run in live.filter(status="stuck", error__contains="KeyError", workflow=CaseFlow.name):
            self._execute_request(partial(cancel, run))
        hung = select_long_attempts(timedelta(seconds=1)).filter(name="hang_in_first_attempt", attempt_count=0)
        for leg in get_queryset(Leg).filter(pk__in=list(hung.values_list("pk", flat=True))):
            self._execute_request(partial(abandon_attempt, leg))

    def _place_order(self, number):
        # Write first, to take SQLite's write lock. The insert is idempotent, so it can be retried.
        order = Order(pk=number, kind=KINDS[number % len(KINDS)])
        get_queryset(Order).bulk_create([order], ignore_conflicts=True)
        order = get_queryset(Order).get(pk=number)
        if OrderFlow.run_for(order) is None:
            OrderFlow.start(order)
            case_count = number * self.disruptive_count // self.order_count
            if case_count > (number - 1) * self.disruptive_count // self.order_count:
                scenario = list(DISRUPTIVE_SCENARIOS)[case_count % len(DISRUPTIVE_SCENARIOS)]
                CaseFlow.start(Case.objects.create(scenario=scenario))

    def _send_events(self, order, parts):
        jitter, first = self._random.uniform, parts[0]
        events = [(part, "approve", 0) for part in parts]
        if order.kind == "refused":
            events[0] = (first, "reject", 0)
        elif order.kind == "verdict":
            events.append((first, "reject", 0))
        elif order.kind == "parking":
            events = [(order, "proceed", 0), (first, "approve", jitter(0, 0.02))]
        elif order.kind == "cancel":
            events.append((order, "cancel", jitter(0, 0.3) * jitter(0, 1)))
        elif order.kind == "deadline":
            first.deadline = timezone.now() + timedelta(seconds=0.3)
            self._execute_request(partial(first.save, update_fields=["deadline"]))
            remaining = (first.deadline - timezone.now()).total_seconds()
            events = [(first, "approve", max(remaining + jitter(-0.2, 0.05), 0))]
        connections.close_all()
        barrier = threading.Barrier(len(events))
        with ThreadPoolExecutor(len(events)) as executor:
            list(executor.map(lambda event: self._send_event(barrier, *event), events))

    def _send_event(self, barrier, row, name, delay):
        def send_event():
            if name == "cancel":
                cancel(run)
            else:
                getattr(OrderFlow if name == "proceed" else PartFlow, name).send(row, key=name)

        try:
            row = self._retry_after_outage(lambda: get_queryset(type(row)).get(pk=row.pk))
            run = self._retry_after_outage(lambda: OrderFlow.run_for(row)) if name == "cancel" else None
            barrier.wait()
            time.sleep(delay)
            self.accepted[row, name] = self._execute_request(send_event)
        except BaseException:
            barrier.abort()
            raise
        finally:
            connections.close_all()

    def _execute_request(self, view):
        """Call ``view`` as ATOMIC_REQUESTS does. Return whether its operation was accepted."""
        try:
            self._retry_after_outage(transaction.atomic(get_database_alias())(view))
        except OperationRejected:
            return False
        return True

    def _retry_after_outage(self, action):
        while True:
            try:
                return action()
            except Error as error:
                if self._is_stopped or len(self.errors) > 100:
                    raise
                if not (self._expects_outages and is_outage(error)):
                    self.errors.append(repr(error))
                connections.close_all()
                time.sleep(0.1)

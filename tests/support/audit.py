"""Compares the database and the payment gateway's records with the responses that the load generator received."""

from bisect import bisect
from collections import Counter, defaultdict

from sagas.models import HistoryEntry, Job, Run
from tests.apps.worker_app import external_state
from tests.apps.worker_app.effects import get_subject
from tests.apps.worker_app.models import Case, Effect, Order, Part
from tests.apps.worker_app.workflows import BASKETS, PARTS
from tests.support.load_generator import DISRUPTIVE_SCENARIOS, get_queryset

RUN_STATUSES = {"shipped": "succeeded", "failed": "failed", "cancelled": "cancelled"}
# A lock timeout may roll back one call. Any further call by the same process needs an injected fault as its cause.
MAX_STEP_CALLS = 2


class Audit:
    """``violations`` lists each lost, duplicated or unfinished effect."""

    def __init__(self, load_generator, fault_times=()):
        """``fault_times`` are the monotonic times of the faults that roll back a surviving process's transaction."""
        self.accepted = load_generator.accepted
        self.violations = [f"A request raised {error}." for error in load_generator.errors]
        self.status_counts = Counter()
        self._effects, self._parts = defaultdict(list), defaultdict(list)
        for subject, name in get_queryset(Effect).order_by("pk").values_list("subject", "name"):
            self._effects[subject].append(name)
        for part in get_queryset(Part).exclude(order=None).order_by("pk"):
            self._parts[part.order_id].append(part)
        self._charges, self._refunds = defaultdict(dict), defaultdict(set)
        for call in external_state.read_records("charge"):
            self._charges[call["order"]][call["key"]] = call["item"]
        for call in external_state.read_records("refund"):
            self._refunds[call["charge"]].add(call["key"])
        self._runs = defaultdict(list)
        for run in get_queryset(Run).all():
            self._runs[run.workflow, run.object_id].append(run.status)
            if run.is_live:
                self.violations.append(f"{run} is still {run.status}. {run.error}")
        orders = list(get_queryset(Order).order_by("pk"))
        self._check_equal("database", "orders", len(orders), load_generator.order_count)
        self._check_equal("database", "jobs left", get_queryset(Job).count(), 0)
        for order in orders:
            self._check_order(order)
        cases = list(get_queryset(Case).filter(scenario__in=DISRUPTIVE_SCENARIOS))
        self._check_equal("database", "disruptive runs", len(cases), load_generator.disruptive_count)
        for case in cases:
            self._check_case(case)
        self._step_calls = Counter(
            (call["subject"], call["name"], call["pid"], bisect(fault_times, call["at"]))
            for call in external_state.read_records("write")
        )
        for (subject, name, *_), count in self._step_calls.items():
            if count > MAX_STEP_CALLS:
                self.violations.append(f"{subject}: one process called the step {name!r} {count} times.")

    @property
    def metrics(self):
        charges, writes = sum(map(len, self._charges.values())), sum(map(len, self._effects.values()))
        refunds = sum(map(len, self._refunds.values()))
        return {
            "runs": len(self._runs),
            "database effects": writes,
            "database effects rolled back": len(external_state.read_records("write")) - writes,
            "steps called again without a fault": sum(count > 1 for count in self._step_calls.values()),
            "maximum calls of a step without a fault": max(self._step_calls.values(), default=0),
            "attempts abandoned by an operator": get_queryset(HistoryEntry).filter(kind="abandoned").count(),
            "charges": charges,
            "charge calls repeated under the same key": len(external_state.read_records("charge")) - charges,
            "refunds": refunds,
            "refund calls repeated under the same key": len(external_state.read_records("refund")) - refunds,
        }

    def _check_equal(self, subject, name, actual, expected):
        if actual != expected:
            self.violations.append(f"{subject}: {name} should be {expected!r}, not {actual!r}.")

    def _check_case(self, case):
        subject, statuses = get_subject(case), self._runs["worker_app.CaseFlow", str(case.pk)]
        self._check_equal(f"{subject} ({case.scenario})", "runs", statuses, [DISRUPTIVE_SCENARIOS[case.scenario]])
        self._check_equal(subject, "effects", self._effects[subject], ["before"] * (case.scenario == "slow_body"))

    def _check_order(self, order):
        subject, parts = f"{get_subject(order)} ({order.kind})", self._parts[order.pk]
        status = self._get_expected_status(order, parts)
        self.status_counts[order.kind, order.status] += 1
        self._check_equal(subject, "status", order.status, status)
        self._check_equal(subject, "runs", self._runs["worker_app.OrderFlow", str(order.pk)], [RUN_STATUSES[status]])
        effects = ["reserved", "joined", "shipped"] if status == "shipped" else ["reserved", "unreserved"]
        self._check_equal(subject, "effects", self._effects[get_subject(order)], effects)

        charges = self._charges[order.pk]
        items = ["deposit", *(item for item in BASKETS.get(order.kind, []) if item != "stolen")]
        self._check_equal(subject, "charges", sorted(charges.values()), sorted(items))
        for key, item in charges.items():
            self._check_equal(subject, f"refunds of {item}", len(self._refunds.get(key, ())), int(status != "shipped"))

        self._check_equal(subject, "parts", len(parts), PARTS.get(order.kind, 0))
        released = [part for part in parts if self._check_part(part)]
        if order.kind == "quorum":
            self._check_equal(subject, "parts released", len(released), 1)
            self._check_equal(
                subject, "parts kept", [part.status for part in parts if part not in released], ["approved"] * 2
            )
        else:
            expected_releases = [
                part for part in parts if status != "shipped" and part.status in ("approved", "cancelled")
            ]
            self._check_equal(subject, "parts released", released, expected_releases)

    def _get_expected_status(self, order, parts):
        if self.accepted.get((order, "cancel")):
            return "cancelled"
        if order.kind in ("verdict", "deadline"):
            return "shipped" if parts and self.accepted.get((parts[0], "approve")) else "failed"
        return "failed" if order.kind in ("refused", "declined") else "shipped"

    def _check_part(self, part):
        """Return whether the part was released."""
        subject, effects = get_subject(part), self._effects[get_subject(part)]
        accepted_statuses = [
            status
            for name, status in (("approve", "approved"), ("reject", "rejected"))
            if self.accepted.get((part, name))
        ]
        self._check_equal(
            subject,
            "accepted events",
            accepted_statuses,
            [part.status] if part.status in ("approved", "rejected") else [],
        )
        self._check_equal(subject, "runs", len(self._runs["worker_app.PartFlow", str(part.pk)]), 1)
        decisions = [] if part.status == "cancelled" else [part.status]
        self._check_equal(subject, "effects", effects, decisions + ["released"] * ("released" in effects))
        return "released" in effects

"""The state outside the database during one simulated history, and the log of its facts."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count

from django.db import connection

from tests.apps.simulation_app.models import Entry


@dataclass(frozen=True)
class Fact:
    """An occurrence between the ticks ``earliest`` and ``latest``, inclusive."""

    kind: str
    name: str
    detail: str
    earliest: float
    latest: float


class ExternalState:
    def __init__(self, parts):
        self.parts = parts
        self.facts = []
        self.attempt_counts = Counter()
        self.applied_keys = set()
        self.repaired = set()
        # True if the abort signal of the current attempt is set during its execution.
        self.aborts_attempt = False
        self.next_tick = count(1).__next__

    def log_fact(self, kind, name="", detail="", since=None):
        now = self.next_tick()
        self.facts.append(Fact(kind, name, detail, since or now, now))

    def write_fact(self, kind, name, detail=""):
        with connection.cursor() as cursor:
            cursor.execute(
                "INSERT INTO simulation_app_entry VALUES (%s, %s, %s, %s)", [self.next_tick(), kind, name, detail]
            )

    def get_history(self):
        rows = Entry.objects.values_list("kind", "name", "detail", "tick", "tick")
        return sorted([*self.facts, *(Fact(*row) for row in rows)], key=lambda fact: fact.latest)


current_state = ContextVar("external_state")

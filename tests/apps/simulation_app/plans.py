"""A workflow as data: the statements of a body, and the work that they start."""

from dataclasses import dataclass, field

RETRIES = 1
REQUEST_MINUTES = 25
SLEEP_MINUTES = 10


@dataclass
class Named:
    name: str = field(default="", kw_only=True)


@dataclass
class Work(Named):
    # "", or "function" or "activity" followed by "reliable", "flaky" (fails once) or "broken" (fails until repaired).
    undo: str = field(default="", kw_only=True)


@dataclass
class Function(Work):
    rejects: bool = False


@dataclass
class ActivityCall(Work):
    """An activity."""

    # "returns", "rejects", "flaky" (fails once), "fails", or "in doubt" (takes effect, then times out).
    behavior: str = "returns"


@dataclass
class ManualChild(Work):
    """A child run with no body."""


@dataclass
class Child(Work):
    """A run with a body in each of one or two states."""

    bodies: list


@dataclass
class Task(Work):
    body: list
    # Whether it starts its legs on its caller's saga.
    uses_caller_saga: bool = False


@dataclass
class Sleep(Work):
    minutes: int


@dataclass
class Statement(Named):
    caught: bool = field(default=False, kw_only=True)


@dataclass
class Raise(Statement):
    pass


@dataclass
class Await(Statement):
    work: Work


@dataclass
class Join(Statement):
    kind: str  # all, quorum or first
    works: list
    required_count: int = 1
    cancels_losers: bool = True
    timeout: int | None = None
    # The statements between the start of the legs and the join.
    before_join: list = field(default_factory=list)


@dataclass
class Group(Statement):
    works: list
    concurrency: int | None = None
    fail_fast: bool = False
    is_map: bool = False


@dataclass
class Scope(Statement):
    body: list
    ending: str  # complete, keep or leave


def assign_names(part, parts):
    """Assigns a unique name to each statement and work in ``part``, and returns them keyed by name."""
    if isinstance(part, list):
        for each in part:
            assign_names(each, parts)
    elif isinstance(part, Named):
        part.name = f"{type(part).__name__.lower()}{len(parts)}"
        parts[part.name] = part
        assign_names(list(vars(part).values()), parts)
    return parts


@dataclass
class EventPlan:
    """The body of a ``Listener``: a sequence of waits in one scope."""

    # Each is "activity", "sleep", "wait_for", or "race" (wait_for against a sleep).
    waits: list
    deadline_minutes: int
    name: str = "listener"

"""The calls that do not wait: ``once``, ``patched`` and ``run_as``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

from sagas.actors import Actor, get_user_key
from sagas.call_sites import get_call_site
from sagas.definition.activities import ActivityDefinition
from sagas.enums import StepKind
from sagas.errors import UsageError
from sagas.models import Step
from sagas.replay.drift import CallArguments
from sagas.replay.driver import get_replay
from sagas.replay.identity import compute_identity
from sagas.replay.journal import MarkerKey
from sagas.replay.segments import EntryKind
from sagas.replay.source import get_call_position, get_call_syntax
from sagas.replay.step_calls import call_step, replay_assignments, replay_effects
from sagas.serialization.exceptions import encode_error


def once[**P, T](label: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call ``fn`` in the engine's transaction the first time. On replay, return its recorded result."""
    replay = get_replay("once()")
    label = replay.clean_label(label)
    if isinstance(fn, ActivityDefinition) or not callable(fn):
        raise replay.fail(
            f'once("{label}", …) at {get_call_site()}: fn must be a synchronous function; got {type(fn).__name__}.',
            "Pass the function uncalled, and then its arguments. Await an activity instead.",
            code="invalid_step",
        )
    identity = compute_identity((fn, args, kwargs))
    arguments = CallArguments(args, kwargs, get_call_syntax(get_call_position(), skipped_count=2))
    step = replay.match_record(Step, StepKind.ONCE, label, identity, arguments)
    if step is None:
        previews = arguments.encode_previews()
        result = call_step(replay, label, partial(fn, *args, **kwargs), identity.instances, may_raise=True)
        value = encode_error(result.error) if result.error else result.value
        assignments = result.assignments.encode(replay) if result.assignments else ""
        step = replay.add_record(
            Step, StepKind.ONCE, label, identity, value=value, failed=bool(result.error), assignments=assignments
        )
        replay.unrecorded_writes.add_step(step)
        replay.record_entry(EntryKind.ARGUMENTS, step, previews)
        replay.record_entry(EntryKind.STEP_EFFECTS, step, result.effects)
    else:
        replay_effects(replay, step, lambda: identity.instances)
    if step.assignments:
        replay_assignments(replay, step.assignments)
    if step.failed:
        raise replay.prepare_raise(replay.decode_error(step))
    return cast(T, replay.decode_value(step))


def patched(name: str) -> bool:
    """Return false in a visit that had already passed this point under older code, and true otherwise."""
    replay = get_replay("patched()")
    task, name = replay.task, replay.clean_label(name)
    if (task.id, name) not in replay.patches:
        key = MarkerKey.for_patch(name, task.id)
        if task.is_new and key not in replay.journal.markers:
            with replay.engine:
                replay.journal.set_marker(key, "true")
        replay.patches[task.id, name] = key in replay.journal.markers
    return replay.patches[task.id, name]


@contextmanager
def run_as(user: Actor) -> Iterator[None]:
    """Attribute the steps and legs inside the block, and the events that those steps send, to ``user``."""
    if not get_user_key(user):
        raise UsageError(f"run_as(): user must be a saved user; got {user!r}.", code="invalid_user")
    task = get_replay("run_as()").task
    previous_key, task.actor_key = task.actor_key, get_user_key(user)
    try:
        yield
    finally:
        task.actor_key = previous_key

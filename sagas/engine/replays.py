"""Creates the replay of a run's body."""

from collections.abc import Callable
from typing import cast

from django.contrib.auth import get_user_model

from sagas.actors import Actor
from sagas.engine import user_code
from sagas.engine.locked_run import LockedRun
from sagas.enums import BodyStatus
from sagas.errors import CodeMismatch
from sagas.replay.cleanup import CleanupInfo
from sagas.replay.driver import Replay
from sagas.replay.host import ReplayHost


def get_body(locked_run: LockedRun) -> Callable[..., object] | None:
    """During a cleanup, return the body of the visit that has ended. The journal must then be loaded."""
    run, definition = locked_run.run, locked_run.definition
    if cleanup := CleanupInfo.load(locked_run.journal):
        name = state.name if (state := definition.get_state(cleanup.state)) else cleanup.state
    else:
        name = locked_run.get_state().name
    body = definition.bodies.get(name)
    if body is None and (cleanup or run.body_status in (BodyStatus.PARKED, BodyStatus.RUNNABLE)):
        problem = f"The state {name} no longer has the body that this run is in."
        raise CodeMismatch(problem, "Restore the body.", code="body_missing", subject=name)
    return body


def create_replay(locked_run: LockedRun, host: ReplayHost, body: Callable[..., object]) -> Replay:
    run, cleanup = locked_run.run, CleanupInfo.load(locked_run.journal)
    if cleanup and (state := locked_run.definition.get_state(cleanup.state)):
        cleanup = cleanup._replace(state=state.name)

    def call_body(replay: Replay) -> object:
        actor = (
            replay.returned_rows.create_row(get_user_model(), run.actor_key, "actor", replay.root)
            if run.actor_key
            else None
        )
        return body(user_code.build_workflow_instance(locked_run, replay.item.instance, cast("Actor | None", actor)))

    is_first = run.body_status == BodyStatus.NOT_STARTED and not cleanup
    return Replay(host, user_code.require_row(locked_run, body.__name__), call_body, is_first, cleanup)

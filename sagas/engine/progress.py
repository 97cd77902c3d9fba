"""Advances a run as far as possible in one transaction."""

from sagas.engine import compensation, events, host, legs, lifecycle, status_conflicts
from sagas.engine.locked_run import LockedRun


def advance_run(locked_run: LockedRun, defers_undos: bool = False) -> bool:
    """Execute at most one visit's body, so that a bug in the next cannot roll it back. See ``host.run_body``."""
    run = locked_run.run
    if run.is_body_stuck:
        return False
    for group in locked_run.groups_to_fill:
        if legs.fill_group(locked_run, group) is not None:
            legs.notify_join(locked_run, group)
    locked_run.groups_to_fill.clear()
    host.flush_children(locked_run)  # an undo, timer or handler may query them
    compensation.start_pending_undos(locked_run)
    if run.cleanup_status:
        if lifecycle.can_run_body(locked_run) and not locked_run.pass_state.has_started_cleanup:
            host.run_cleanup(locked_run)
        if run.cleanup_status or run.body_status:
            return False
    visit = run.visit
    is_paused = lifecycle.can_run_body(locked_run) and host.run_body(locked_run, defers_undos)
    status_conflicts.raise_if_conflicting(locked_run, locked_run.row)  # before the activities that the body started
    if run.visit == visit and locked_run.has_unchecked_events():
        events.apply_held_events(locked_run)
    return is_paused

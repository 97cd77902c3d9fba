"""Signals, each sent after the commit with the workflow class as its sender."""

from django.dispatch import Signal

state_changed = Signal()  # run, source, target (state names; source is None at the start), actor
run_finished = Signal()  # run
run_stuck = Signal()  # run

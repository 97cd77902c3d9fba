"""OpenTelemetry spans and metrics. They hold names and ids, and never a recorded value or an exception's message."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

lazy from opentelemetry import metrics, trace
lazy from opentelemetry.context import Context
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

type Attributes = Mapping[str, str | int]

_NO_SPAN = nullcontext()


@dataclass
class Instruments:
    transitions: metrics.Counter
    attempts: metrics.Counter
    attempt_duration: metrics.Histogram
    backlog_age: Any  # the class of a gauge has no public name
    stuck_runs: Any


def is_tracing() -> bool:
    """A project that has not imported the SDK cannot have configured it."""
    return "opentelemetry.sdk.trace" in sys.modules


def is_metering() -> bool:
    return "opentelemetry.sdk.metrics" in sys.modules


def get_trace_context() -> str:
    """Return the current span as a W3C ``traceparent``, or an empty string."""
    if not is_tracing():
        return ""
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent", "")


def start_span(kind: str, name: str, parent: str, run_id: object, workflow: str) -> AbstractContextManager[None]:
    """``parent`` is a result of ``get_trace_context()``. If it is empty, the span begins a trace."""
    if not is_tracing():
        return _NO_SPAN
    return _start_span(f"{kind} {name}", parent, {"sagas.run.id": str(run_id), "sagas.workflow": workflow})


@contextmanager
def _start_span(name: str, parent: str, attributes: Attributes) -> Iterator[None]:
    context = TraceContextTextMapPropagator().extract({"traceparent": parent}, Context())
    with trace.get_tracer("sagas").start_as_current_span(
        name, context, attributes=attributes, record_exception=False, set_status_on_exception=False
    ):
        try:
            yield
        except Exception as error:
            mark_span_failed(type(error).__name__)
            raise


def mark_span_failed(error_type: str) -> None:
    if is_tracing():
        span = trace.get_current_span()
        span.set_status(trace.StatusCode.ERROR)
        span.set_attribute("error.type", error_type)


@cache
def get_instruments() -> Instruments:
    meter = metrics.get_meter("sagas")
    return Instruments(
        meter.create_counter("sagas.transitions", description="Committed changes of state"),
        meter.create_counter("sagas.attempts", description="Finished attempts of activities"),
        meter.create_histogram("sagas.attempt.duration", "s", "The duration of an attempt"),
        meter.create_gauge("sagas.backlog.age", "s", "For how long the oldest due job has waited"),
        meter.create_gauge("sagas.runs.stuck", description="The runs that need a repair"),
    )

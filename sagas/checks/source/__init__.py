"""Static analysis of bodies. A rule reports only what is certain; the engine enforces the rest at run time."""

from collections.abc import Iterable
from contextlib import suppress

from sagas.checks.source.analyzer import Analyzer
from sagas.definition.workflows import WorkflowDefinition


def analyze_workflows(definitions: Iterable[WorkflowDefinition]) -> Analyzer:
    analyzer = Analyzer()
    for definition in definitions:
        with suppress(RecursionError):  # code that is nested too deeply is checked only at run time
            analyzer.analyze_workflow(definition)
    return analyzer

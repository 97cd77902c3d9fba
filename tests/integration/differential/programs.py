"""A generated body as a tree of source lines."""

import linecache
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

from django.db import connection
from django.db.models import Count, F, Max, Sum
from django.utils import timezone

from sagas import WorkflowError
from tests.apps.differential_app import effects
from tests.apps.differential_app.models import Line, Order, Product

START_TIME = datetime(2030, 1, 1, 23, 30, tzinfo=UTC)
PRIMITIVE_NAMES = "begin_saga first_finished once run sleep start_task wait_for when when_all when_any".split()  # noqa: SIM905


@dataclass(frozen=True)
class Statement:
    """Each part is a line, or a tuple of statements that is rendered as an indented block."""

    parts: tuple

    def render_lines(self):
        for part in self.parts:
            if isinstance(part, str):
                yield part
            else:
                yield from (f"    {line}" for each in part for line in each.render_lines()) if part else ["    pass"]


@dataclass(frozen=True)
class Program:
    seed: int  # also selects the actions and the edits
    statements: tuple

    def render_source(self):
        # The last write is outside once(), which is valid after the last wait.
        first, last = Statement(("value = 0",)), Statement(('log_effect("end", value)', "return self.done"))
        function = Statement(("async def body(self):", (first, *self.statements, last)))
        return "\n".join(function.render_lines()) + "\n"


def fetch_scalar(sql, *params):
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return int(cursor.fetchone()[0])


@contextmanager
def compile_program(program):
    """Yields the module's code. Its source is in a file, because the engine reads the source of a body."""
    with NamedTemporaryFile(prefix="generated_", suffix=".py") as file:
        source = program.render_source()
        Path(file.name).write_text(source)
        try:
            yield compile(source, file.name, "exec")
        finally:
            linecache.cache.pop(file.name, None)


def load_body(code, overrides):
    """Returns the body in ``code``. ``overrides`` has the primitives, and can replace the activities."""
    names = (Count, F, Line, Max, Order, Product, Sum, WorkflowError, fetch_scalar, partial, timedelta)
    namespace = {
        **vars(effects),
        **{each.__name__: each for each in names},
        "__name__": "tests.apps.differential_app.generated",
        "timezone": timezone,
        "START_TIME": START_TIME,
        **overrides,
    }
    exec(code, namespace)
    return namespace["body"]

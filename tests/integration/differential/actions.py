"""The initial data, the external actions, and the observable result of an execution."""

from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from random import Random

import time_machine
from django.db import connection, transaction

from tests.apps.differential_app.effects import log_effect
from tests.apps.differential_app.models import Order
from tests.integration.differential.programs import START_TIME

ACTION_DURATION = timedelta(microseconds=1)
TABLES = ("product", "order", "line", "approval")


@dataclass(frozen=True)
class Action:
    """What happens next to a parked body. ``edits`` are SQL statements, which are executed first."""

    kind: str
    argument: object = None
    edits: tuple = ()

    def __str__(self):
        return self.kind if self.argument is None else f"{self.kind} {self.argument}"


def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql.replace("@", "differential_app_"))
        return cursor.fetchall() if sql.startswith("SELECT") else None


def choose_deadline(seed):
    minutes = Random(f"deadline {seed}").choice((None,) * 6 + (8, 27))
    return minutes and START_TIME + timedelta(minutes=minutes, seconds=30)


def choose_edit(random, action_index):
    amount = random.randint(1, 9)
    return random.choice(
        (
            f"UPDATE @product SET price = price + {amount}",
            f"UPDATE @product SET price = price + {amount}, stock = stock + 1 WHERE id = {amount % 3 + 1}",
            f"UPDATE @product SET stock = stock + {amount}",
            f"UPDATE @order SET total = total + {amount}",
            f"UPDATE @order SET quantity = quantity + {amount}, product_id = {amount % 3 + 1}",
            f"UPDATE @line SET price = 50 - price + {amount}",
            f"UPDATE @approval SET price = price + {amount}",
            f"DELETE FROM @line WHERE id = {amount % 3 + 1}",
            f"INSERT INTO @line (id, order_id, product_id, price) VALUES ({action_index + 4}, 1, 2, {amount * 5})",
        )
    )


@contextmanager
def prepare_execution():
    """Inserts the products, freezes the clock and yields it. Rolls back all changes at the end."""
    with transaction.atomic(), time_machine.travel(START_TIME, tick=False) as clock:
        execute_sql("INSERT INTO @product (id, price, stock) VALUES (1, 10, 5), (2, 21, 6), (3, 32, 7)")
        yield clock
        transaction.set_rollback(True)


def create_order(seed):
    Order.objects.bulk_create([Order(pk=1, product_id=1, deadline=choose_deadline(seed))])
    execute_sql("INSERT INTO @line (id, order_id, product_id, price) VALUES (1, 1, 1, 15), (2, 1, 2, 30), (3, 1, 3, 8)")
    return Order.objects.get()


def begin_action(action, clock):
    log_effect(f"> {'; '.join([*action.edits, str(action)])}")
    for edit in action.edits:
        execute_sql(edit)
    clock.shift(action.argument if action.kind == "advance_clock" else ACTION_DURATION)


def read_trace(run_status):
    """The actions and effects in order, then the final rows and ``run_status``."""
    effects = [text for (text,) in execute_sql("SELECT text FROM @effect ORDER BY id")]
    if run_status == "stuck":
        # The failed pass is rolled back, and the contract does not say how many passes follow an action.
        last_index = max((index for index, text in enumerate(effects) if text.startswith(">")), default=-1)
        return [*effects[: last_index + 1], "run stuck"]
    rows = [f"{table} {row}" for table in TABLES for row in execute_sql(f"SELECT * FROM @{table} ORDER BY id")]
    return [*effects, *rows, f"run {run_status}"]

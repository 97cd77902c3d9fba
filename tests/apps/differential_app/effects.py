"""The steps, activities and undos that generated bodies call. Each logs its name and its arguments."""

from django.db import connection
from django.db.models import F, Model

from sagas import WorkflowError, activity
from tests.apps.differential_app.models import Approval, Line, Order, Product

# Rows that bodies create have primary keys from this value up. Lower keys belong to the initial data and to edits.
FIRST_GENERATED_KEY = 1000


def describe_value(value):
    if isinstance(value, Model):
        fields = {name: each for name, each in vars(value).items() if name in ("price", "stock", "total", "quantity")}
        return f"{type(value).__name__}({value.pk}, {dict(sorted(fields.items()))})"
    return repr(value)


def log_effect(name, *values):
    with connection.cursor() as cursor:
        text = " ".join([name, *map(describe_value, values)])
        cursor.execute("INSERT INTO differential_app_effect (text) VALUES (%s)", [text])
    return len(text)


def get_next_key():
    """A key that is equal in every execution. Sequences are not, because a rollback does not reset them."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT COUNT(*) FROM differential_app_effect")
        return FIRST_GENERATED_KEY + cursor.fetchone()[0]


def create_line(name, order, price):
    log_effect(name, order, price)
    return Line.objects.create(pk=get_next_key(), order_id=order.pk, product_id=1, price=price % 50).price


def create_product(name, price):
    log_effect(name, price)
    return Product.objects.create(pk=get_next_key(), price=price % 50)


def create_approval(name, price):
    log_effect(name, price)
    return Approval.objects.create(pk=get_next_key(), price=price % 50)


def update_rows(name, value):
    """Writes without an instance, so that every loaded row becomes stale."""
    Product.objects.update(price=F("price") + 1)
    Order.objects.update(quantity=F("quantity") + 1)
    return log_effect(name, value)


def increment_and_save(name, row, field):
    log_effect(name, row)
    setattr(row, field, getattr(row, field) + 3)
    row.save()
    return getattr(row, field)


def write_and_fail(name, value):
    update_rows(name, value)
    raise WorkflowError(name)


@activity
def call_service(name, *values):
    return log_effect(name, *values)


@activity
def call_failing_service(name, value):
    log_effect(name, value)
    raise WorkflowError(name)


@activity
def update_rows_in_activity(name, value):
    return update_rows(name, value)


@activity
def save_in_activity(name, row, field):
    return increment_and_save(name, row, field)


@activity
def fetch_product(name, key):
    log_effect(name, key)
    return Product.objects.get(pk=key)


def undo_in_function(name, *result):
    Product.objects.update(stock=F("stock") + 1)
    log_effect(name, *result)


@activity
def undo_in_activity(name, *result):
    Order.objects.update(quantity=F("quantity") + 1)
    log_effect(name, *result)

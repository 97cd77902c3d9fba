"""The contract's rules for rows, implemented on the plain ORM for the reference."""

from contextlib import contextmanager
from functools import partial

from django.db.models import Model, QuerySet


class WriteConflict(BaseException):
    """``save()`` on a queried row would overwrite a newer value, so the contract requires a stuck run."""


def get_values(row):
    return {field.attname: vars(row)[field.attname] for field in row._meta.fields if field.attname in vars(row)}


def select_row(row):
    return QuerySet(type(row)).filter(pk=row.pk)


def reload_value(value):
    """Copies ``value`` as serialization does: a row is stored as its key."""
    return select_row(value).get() if isinstance(value, Model) else value


class Rows:
    def __init__(self, item, get_task):
        self.item = item
        self.get_task = get_task
        self.current_rows = []  # the rows that show current values after each wait
        self.protected_fields = {"status"}  # the fields of the item that the body cannot write
        self.has_conflict = self.is_refreshing = False
        self.track_current_row(item)

    def wrap_assignment(self, set_attribute):
        """A cleanup's assignment to a field that the ending event assigned has no effect."""

        def assign(row, name, value):
            if row is not self.item or name not in self.protected_fields or self.is_refreshing:
                set_attribute(row, name, value)

        return assign

    def get_wait_count(self):
        return self.get_task().wait_count if self.get_task() else 0

    def track_row(self, row, save):
        """Maintains ``row.stored_values``: the values at the last load or save. Any other value is an assignment."""

        def call_and_mark_stored(method, **options):
            self.is_refreshing = True
            method(row, **options)
            self.is_refreshing = False
            self.mark_stored(row)

        self.mark_stored(row)
        row.save = partial(call_and_mark_stored, save)
        row.refresh_from_db = partial(call_and_mark_stored, Model.refresh_from_db)

    def mark_stored(self, row):
        row.stored_values, row.wait_count = get_values(row), self.get_wait_count()

    def track_current_row(self, row):
        self.track_row(row, self.save_item if row is self.item else Model.save)
        self.current_rows.append(row)

    def track_queried_row(self, row):
        self.track_row(row, self.save_queried_row)

    def get_assignments(self, row):
        return {name: value for name, value in get_values(row).items() if value != row.stored_values[name]}

    def save_item(self, item):
        Model.save(item, update_fields=get_values(item).keys() - {"id", *self.protected_fields})

    def save_queried_row(self, row):
        row.is_stale = getattr(row, "is_stale", False) or row.wait_count != self.get_wait_count()
        if not row.is_stale:
            return Model.save(row)
        assignments = self.get_assignments(row)
        if not select_row(row).filter(**{name: row.stored_values[name] for name in assignments}).exists():
            self.has_conflict = True
            raise WriteConflict
        return Model.save(row, update_fields=assignments)

    def save_item_assignments(self):
        if assignments := self.get_assignments(self.item):
            Model.save(self.item, update_fields=assignments.keys() - self.protected_fields)
            self.mark_stored(self.item)

    def refresh_rows(self, rows):
        for row in rows:
            assignments = self.get_assignments(row)
            row.stored_values = select_row(row).values().get()
            vars(row).update(row.stored_values | assignments)
        related_rows = self.item._state.fields_cache
        if self.get_task().parent is not None:  # only the body keeps its related objects
            related_rows.clear()
        if (product := related_rows.pop("product", None)) and product.pk == self.item.product_id:
            related_rows["product"] = reload_value(product)

    @contextmanager
    def enter_new_task(self):
        """Starting a task refreshes the returned rows and related objects, but not the caller's ``self.item``."""
        values, returned_rows = dict(vars(self.item)), self.current_rows[1:]
        self.refresh_rows(returned_rows)
        yield
        vars(self.item).update(values)
        self.refresh_rows(returned_rows)

"""Registers each public function of ``sagas.formatting`` as a filter."""

import inspect

from django import template

from sagas import formatting

register = template.Library()

for name, function in inspect.getmembers(formatting, inspect.isfunction):
    if function.__module__ == formatting.__name__ and not name.startswith("_"):
        register.filter(name, function)

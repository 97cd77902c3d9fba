"""Runs in a project built from the README. Calls the functions named in argv, and prints the last result as JSON."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from html.parser import HTMLParser
from importlib import import_module, metadata

import django
from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.contrib.staticfiles import finders
from django.db.backends.signals import connection_created
from django.test import Client
from django.utils.module_loading import import_string

opened_aliases = []
recorded_transitions = []


class Page(HTMLParser):
    """An admin page, whose static files must all exist."""

    def __init__(self, client, path):
        super().__init__()
        response = client.get(path)
        assert response.status_code == 200, (path, response.status_code)
        self.text = response.content.decode()
        self.feed(self.text)

    def handle_starttag(self, tag, attrs):
        for _, value in attrs:
            if value and value.startswith("/static/"):
                assert finders.find(value.removeprefix("/static/")), value


def get_rows(name):
    return apps.get_model(name).objects.order_by("pk")


def create_staff_client():
    model = get_user_model()
    flags = {"is_staff": True, "is_superuser": True}
    user, _ = model.objects.get_or_create(**{model.USERNAME_FIELD: "staff@example.com"}, defaults=flags)
    client = Client(headers={"host": "localhost"})
    client.force_login(user)
    return client


def run_worker():
    subprocess.run([sys.executable, "manage.py", "sagas", "worker", "--until-idle"], check=True)
    return [row.status for row in [*get_rows("travel.Trip"), *get_rows("travel.Booking")]]


def create_trip():
    response = create_staff_client().post("/admin/travel/trip/add/", {"city": "Lisbon"})
    assert response.status_code == 302, response.context["errors"]
    return run_worker()


def send_event(event, kind):
    client, booking = create_staff_client(), get_rows("travel.Booking").get(kind=kind)
    run = import_string("travel.workflows.BookingFlow").run_for(booking)
    assert event.title() in Page(client, f"/admin/travel/booking/{booking.pk}/change/").text
    response = client.post(f"/api/sagas/runs/{run.pk}/events/{event}/")
    assert response.status_code == 200, response.content
    assert kind in Page(client, f"/admin/sagas/run/{run.parent_id}/change/").text
    return run_worker()


def confirm_flight():
    return send_event("confirm", "flight")


def confirm_hotel():
    return send_event("confirm", "hotel")


def refuse_hotel():
    return send_event("refuse", "hotel")


def get_released_kinds():
    return [booking.kind for booking in get_rows("travel.Booking").filter(is_released=True)]


def get_history():
    client, run = (
        create_staff_client(),
        import_string("travel.workflows.BookingFlow").run_for(get_rows("travel.Booking")[0]),
    )
    return client.get(f"/api/sagas/runs/{run.pk}/history/").content.decode()


def get_installed_versions():
    return {package.name.lower(): package.version for package in metadata.distributions()}


def get_connections_after_import():
    import_module(settings.ROOT_URLCONF)
    return opened_aliases


def record_fsm_transitions():
    def record_transition(instance, name, source, target, **kwargs):
        recorded_transitions.append([source, target])

    import_string("django_fsm.signals.post_transition").connect(record_transition, weak=False)


def exercise_django_fsm():
    """Confirm a new booking from Python, and return what django-fsm and a stale instance report."""
    flow = import_string("travel.workflows.BookingFlow")
    car = get_rows("travel.Booking").create(kind="car", trip=get_rows("travel.Trip").get())
    stale = get_rows("travel.Booking").get(pk=car.pk)
    flow.start(car)
    available_transitions = [transition.name for transition in car.get_available_status_transitions()]
    flow.confirm.send(car)
    car.save()
    with suppress(import_string("django_fsm.ConcurrentTransition")):
        stale.save()
    stale.refresh_from_db()
    stale.full_clean()
    return {
        "signals": recorded_transitions,
        "graph": sorted({(transition.source, transition.target) for transition in car.get_all_status_transitions()}),
        "statuses": [car.status, stale.status, get_rows("travel.Booking").get(pk=car.pk).status],
        "available_transitions": available_transitions,
    }


def get_state_log():
    return [
        [log.content_type.model, log.source_state, log.state, str(log.by)]
        for log in get_rows("django_fsm_log.StateLog")
    ]


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
    connection_created.connect(lambda connection, **kwargs: opened_aliases.append(connection.alias), weak=False)
    django.setup()
    print(json.dumps([globals()[name]() for name in sys.argv[1:]][-1]))

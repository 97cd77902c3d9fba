"""Times the operations that a project calls, with no worker running: python -m benchmarks.interfaces"""

import statistics
import subprocess
import sys
import time

from benchmarks.__main__ import recreate_database
from benchmarks.cluster import start_postgresql
from benchmarks.engines.django_sagas import Engine

BOOKINGS_URL = "/admin/site/booking/"
DATA = {"reference": "AB12"}


def measure_ms(action, *arguments):
    start_time = time.perf_counter()
    action(*arguments)
    return 1000 * (time.perf_counter() - start_time)


def print_median(name, samples):
    print(f"{name:42} {statistics.median(samples):8.2f} ms")


def run_django_command(command):
    subprocess.run([sys.executable, "-m", "django", command], check=True, stdout=subprocess.DEVNULL)


def main(url):
    engine = Engine(url, "web_settings")
    from django.contrib.auth.models import User
    from django.core import checks
    from django.test import Client

    from benchmarks.site.models import Booking, Note, Trip
    from sagas.models import Run
    from sagas.testing import settle

    def create_parked_bookings(count):
        engine.create_parked_runs(count)
        return list(Booking.objects.filter(status="pending"))

    def post_request(path):
        assert client.post(path, DATA).status_code in (200, 302), path

    def run_trip_test():
        key = engine.start_trip()
        settle()
        for leg in engine.get_parked_legs([key])[0]:
            engine.send_event(leg, "confirm")
        settle()
        assert Trip.objects.get(pk=key).status == "booked"

    def run_bulk_action(event, rows):
        choice = {"action": f"sagas:site.BookingFlow:{event}", "_selected_action": rows[0].pk, "select_across": 1}
        url = client.post(f"{BOOKINGS_URL}?status__exact=pending", {**choice, "index": 0}).url
        assert client.get(url).status_code == 200
        assert "1000 accepted" in client.post(url, DATA, follow=True).text.replace(",", "")

    client = Client()
    client.force_login(User.objects.create_superuser("staff"))
    print_median("Start-up, with all system checks", [measure_ms(run_django_command, "check") for _ in range(5)])
    checks.run_checks(tags=["urls"])  # Imports the views, so that the next measurement excludes that cost.
    print_median("Of that, the sagas checks", [measure_ms(lambda: checks.run_checks(tags=["sagas"]))])
    print_median("A test: start, settle, two events, settle", [measure_ms(run_trip_test) for _ in range(30)])
    print_median(
        "An event from Python", [measure_ms(engine.send_event, row, "confirm") for row in create_parked_bookings(200)]
    )
    for interface, path in (
        ("REST", "/api/runs/{}/events/confirm/"),
        ("the admin", f"{BOOKINGS_URL}sagas/send/{{}}/confirm/?_visit=1"),
    ):
        create_parked_bookings(200)
        runs = list(Run.objects.filter(status="waiting").values_list("id", flat=True))
        print_median(f"An event through {interface}", [measure_ms(post_request, path.format(key)) for key in runs])
        assert not Booking.objects.filter(status="pending").exists()
    for event in ("refuse", "confirm"):
        samples = [measure_ms(run_bulk_action, event, create_parked_bookings(1000)) for _ in range(3)]
        print_median(f"A bulk action on 1,000 rows: {event}", samples)
    assert not Booking.objects.filter(status="pending").exists()

    tracked, untracked = Trip.objects.first(), Note.objects.create()
    pairs = [(measure_ms(tracked.save), measure_ms(untracked.save)) for _ in range(2000)]
    print_median("save(), tracked", [pair[0] for pair in pairs])
    print_median("save(), untracked", [pair[1] for pair in pairs])


if __name__ == "__main__":
    with start_postgresql() as server:
        main(recreate_database(server))

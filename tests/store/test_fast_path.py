"""Statement batches and prepared statements on PostgreSQL, under the configurations that a project may have."""

from contextlib import contextmanager

import pytest
from django.db import DatabaseError, IntegrityError, connection, connections, transaction
from django.db.models.signals import post_save
from django.test.utils import CaptureQueriesContext
from psycopg import IsolationLevel
from psycopg.adapt import Loader

from sagas import Event, State, Success, Workflow
from sagas.conf import get_config
from sagas.engine.batch import begin_transaction
from sagas.models import Run
from sagas.runners.worker import Worker
from sagas.services import passes
from sagas.store import backends, reads
from sagas.store.backends import has_psycopg3
from tests.apps.services_app.models import FsmPaper
from tests.apps.trips.models import Flight, Hotel, Tally, Trip
from tests.apps.trips.workflows import FlightFlow, HotelFlow, TallyFlow, TripFlow
from tests.support.batching import create_batching_context
from tests.support.queries import get_statements
from tests.support.run_utils import start_row

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(not has_psycopg3(connection), reason="requires PostgreSQL with psycopg 3"),
]


@pytest.fixture(autouse=True)
def reset_connection():
    connection.close()
    yield
    connection.close()


def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def alter_database(alter_sql, revert_sql):
    execute_sql(alter_sql)
    try:
        yield
    finally:
        execute_sql(revert_sql)


def create_waiting_hotel():
    hotel = Hotel.objects.create(trip=Trip.objects.create())
    HotelFlow.start(hotel)
    return hotel


def send_confirm(hotel):
    with CaptureQueriesContext(connection) as queries:
        HotelFlow.confirm.send(hotel)
    assert (Hotel.objects.get(pk=hotel.pk).status, HotelFlow.run_for(hotel).status) == ("confirmed", "succeeded")
    return [query["sql"] for query in queries if query["sql"] not in ("BEGIN", "COMMIT")]


def prepare_statements():
    for _ in range(6):
        sent = send_confirm(create_waiting_hotel())
    return sent


@pytest.mark.skipif(not get_config().POSTGRES_FAST_PATH, reason="requires the fast path")
def test_event_takes_two_queries_whose_statements_become_prepared():
    unprepared, prepared = send_confirm(create_waiting_hotel()), prepare_statements()

    assert [sql.count("EXECUTE") for sql in unprepared] == [0, 0]
    assert [sql.count("EXECUTE") for sql in prepared] == [2, 2]


@pytest.mark.parametrize("atomic", [False, True], ids=["alone", "in the caller's transaction"])
@pytest.mark.parametrize("invalidating_sql", ["DISCARD ALL", "ALTER TABLE trips_hotel ALTER status TYPE varchar(40)"])
def test_send_succeeds_after_prepared_statements_are_invalidated(invalidating_sql, atomic):
    prepare_statements()
    hotel = create_waiting_hotel()

    with alter_database(invalidating_sql, "ALTER TABLE trips_hotel ALTER status TYPE varchar(20)"):
        with transaction.atomic() if atomic else connection.cursor():
            send_confirm(hotel)
        prepare_statements()


def test_pass_succeeds_after_prepared_statements_are_invalidated():
    def book_trips():
        for _ in range(6):
            TripFlow.start(Trip.objects.create())
            Worker().run(until_idle=True)

    book_trips()
    with alter_database(*[f"ALTER TABLE trips_flight ALTER undone TYPE {kind}" for kind in ("bigint", "int")]):
        book_trips()

    assert set(Run.objects.values_list("status", flat=True)) == {"waiting"}
    assert Flight.objects.count() == 12


def test_rollback_by_caller_reverts_event():
    prepare_statements()
    hotel = create_waiting_hotel()

    with transaction.atomic():
        send_confirm(hotel)
        transaction.set_rollback(True)

    assert (Hotel.objects.get(pk=hotel.pk).status, HotelFlow.run_for(hotel).status) == ("pending", "waiting")


def test_status_that_violates_constraint_makes_only_its_run_stuck():
    trips = [Trip.objects.create(city=city) for city in ("Oslo", "Atlantis", "Rome")]
    runs = [TripFlow.start(trip) for trip in trips]
    Worker().run(until_idle=True)
    for flight, hotel in zip(Flight.objects.all(), Hotel.objects.all(), strict=True):
        FlightFlow.confirm.send(flight)
        HotelFlow.confirm.send(hotel)

    constraint_sql = (
        "ALTER TABLE trips_trip ADD CONSTRAINT forbidden_city CHECK (city <> 'Atlantis' OR status <> 'booked')"
    )
    with alter_database(constraint_sql, "ALTER TABLE trips_trip DROP CONSTRAINT forbidden_city"):
        Worker().run(until_idle=True)

    assert [Run.objects.get(pk=run.pk).status for run in runs] == ["succeeded", "stuck", "succeeded"]


@pytest.mark.parametrize("check", ["CHECK (status <> 'confirmed')", "UNIQUE (status) DEFERRABLE INITIALLY DEFERRED"])
def test_send_raises_constraint_violation_and_writes_nothing(check):
    if "UNIQUE" in check:
        send_confirm(create_waiting_hotel())
    hotel = create_waiting_hotel()

    with (
        alter_database(
            f"ALTER TABLE trips_hotel ADD CONSTRAINT own {check}", "ALTER TABLE trips_hotel DROP CONSTRAINT own"
        ),
        pytest.raises(IntegrityError),
    ):
        HotelFlow.confirm.send(hotel)

    assert (hotel.status, HotelFlow.run_for(hotel).status) == ("pending", "waiting")
    send_confirm(hotel)


def test_configured_isolation_level_is_used(monkeypatch, connect_receiver):
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", IsolationLevel.REPEATABLE_READ)

    hotel, levels = create_waiting_hotel(), []
    connect_receiver(post_save, lambda **kwargs: levels.extend(execute_sql("SHOW transaction_isolation")), Hotel)

    send_confirm(hotel)

    assert levels == [("repeatable read",)]


def test_server_side_binding_disables_batching(monkeypatch):
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "server_side_binding", True)
    monkeypatch.setitem(vars(connection.features), "uses_server_side_binding", True)
    backends._backends.clear()
    try:
        assert len(prepare_statements()) == 4
        TripFlow.start(Trip.objects.create())
        TripFlow.start(Trip.objects.create())
        Worker().run(until_idle=True)
    finally:
        backends._backends.clear()

    assert Flight.objects.count() == 2


def test_setting_disables_fast_path_and_leaves_connection_unmodified(settings):
    settings.SAGAS = {"POSTGRES_FAST_PATH": False}
    fresh_connection = connections.create_connection("default")
    attributes = set(vars(fresh_connection))

    backends.get_backend(fresh_connection)

    assert set(vars(fresh_connection)) == attributes
    assert [sql.split()[0] for sql in prepare_statements()] == ["SELECT", "SELECT", "UPDATE", "WITH"]


def test_execute_wrapper_of_project_receives_single_statements():
    observed = []

    def add_context(run, sql, params, many, context):
        observed.append(sql.split()[0])
        result = run(f"SELECT set_config('audit.user', 'ann', true); {sql}", params, many, context)
        while context["cursor"].nextset():
            pass
        return result

    prepare_statements()
    hotel = create_waiting_hotel()
    with connection.execute_wrapper(add_context):
        HotelFlow.confirm.send(hotel)

    assert observed == ["SELECT", "SELECT", "UPDATE", "WITH"]
    assert HotelFlow.run_for(hotel).status == "succeeded"


def test_naive_datetimes_round_trip(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Kolkata"
    hotel = create_waiting_hotel()
    started_at = HotelFlow.run_for(hotel).started_at

    run = HotelFlow.confirm.send(hotel)

    assert (run.started_at, started_at.tzinfo) == (started_at, None)
    assert Run.objects.get().finished_at == run.finished_at


def test_key_out_of_range_of_prepared_type_is_found():
    trip = Trip.objects.create()
    with alter_database(*[f"ALTER TABLE trips_hotel ALTER id TYPE {kind}" for kind in ("int", "bigint")]):
        prepare_statements()
    hotel = Hotel.objects.create(id=2**31, trip=trip)

    HotelFlow.start(hotel)

    assert HotelFlow.run_for(hotel).status == "waiting"


def test_pass_succeeds_after_status_column_becomes_enum():
    def count_two():
        with transaction.atomic():  # as in a request, whose reads are not prepared
            runs = [TallyFlow.start(Tally.objects.create(steps=0)) for _ in range(2)]
        passes.advance_runs({run.id: [] for run in runs}, create_batching_context())

    for _ in range(6):
        count_two()
    change = "ALTER TABLE trips_tally ALTER status TYPE {0} USING status::{0}"
    with (
        alter_database("CREATE TYPE stage AS ENUM ('counting', 'counted')", "DROP TYPE stage"),
        alter_database(change.format("stage"), change.format("varchar(20)")),
    ):
        count_two()

    assert set(Run.objects.values_list("status", flat=True)) == {"succeeded"}


@pytest.mark.skipif(not get_config().POSTGRES_FAST_PATH, reason="requires the fast path")
def test_event_in_caller_transaction_takes_two_prepared_queries():
    prepare_statements()
    hotel = create_waiting_hotel()

    with transaction.atomic():
        sent = send_confirm(hotel)

    assert [sql.count("EXECUTE") for sql in sent] == [2, 2]


@pytest.mark.parametrize("failure", ["constraint", "unsendable key", "receiver"])
def test_failed_event_leaves_caller_transaction_usable(failure, connect_receiver):
    hotel, callbacks = create_waiting_hotel(), []

    def write_and_fail(**kwargs):
        transaction.on_commit(lambda: callbacks.append("receiver"))
        Trip.objects.create(city="Receiver")
        execute_sql("SELECT 1 / 0")

    if failure == "receiver":
        connect_receiver(post_save, write_and_fail, Hotel)
    check = "status <> 'confirmed'" if failure == "constraint" else "true"
    with (
        alter_database(
            f"ALTER TABLE trips_hotel ADD CONSTRAINT own CHECK ({check})", "ALTER TABLE trips_hotel DROP CONSTRAINT own"
        ),
        transaction.atomic(),
    ):
        Trip.objects.create(city="Before")
        transaction.on_commit(lambda: callbacks.append("caller"))
        with pytest.raises(DatabaseError):
            if failure == "unsendable key":
                with begin_transaction() as batch:
                    reads.fetch_latest_runs(batch.unit.connection, "\0", ["1"])
            else:
                HotelFlow.confirm.send(hotel)
        Trip.objects.create(city="After")

    assert set(Trip.objects.exclude(pk=hotel.trip_id).values_list("city", flat=True)) == {"Before", "After"}
    assert (Hotel.objects.get().status, callbacks) == ("pending", ["caller"])


@pytest.mark.skipif(not get_config().POSTGRES_FAST_PATH, reason="requires the fast path")
def test_statements_stay_prepared_across_requests_with_pool(monkeypatch):
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "pool", {"min_size": 1, "max_size": 1})
    try:
        for _ in range(6):
            sent = send_confirm(create_waiting_hotel())
            connection.close()
    finally:
        connection.close()
        connection.close_pool()

    assert [sql.count("EXECUTE") for sql in sent] == [2, 2]


def test_loader_registered_during_session_is_used():
    class UpperCaseLoader(Loader):
        def load(self, data):
            return bytes(data).decode().upper()

    backend, statements = backends.get_backend(connections["default"]), [backends.Statement("SELECT 'a'::text")]
    assert backend.execute(statements) == [[("a",)]]

    connection.connection.adapters.register_loader("text", UpperCaseLoader)

    assert backend.execute(statements) == [[("A",)]]


@pytest.mark.skipif(not get_config().POSTGRES_FAST_PATH, reason="requires the fast path")
def test_event_with_handler_takes_two_queries_and_one_update():
    class Flow(Workflow[FsmPaper]):
        draft = State(initial=True)
        done = Success()
        go = Event(source=draft, target=done)

        @go.handler
        def set_count(self, data):
            self.item.count = "7"

    paper = start_row(Flow)

    with CaptureQueriesContext(connection) as queries:
        Flow.go.send(paper)

    statements = [sql for sql in get_statements(queries) if sql not in ("BEGIN", "COMMIT")]
    assert [sql.count('UPDATE "services_app_fsmpaper"') for sql in statements] == [0, 1]
    assert (paper.status, paper.count) == ("done", 7)

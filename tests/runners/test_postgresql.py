"""Workers on a temporary PostgreSQL, with a non-default alias and an unreadable replica."""

import signal

import pytest
from django.db import connections
from django.utils.connection import ConnectionDoesNotExist

from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Case
from tests.support.processes import build_primary_settings, wait_until
from tests.support.servers import PgBouncer
from tests.support.worker_utils import (
    check_activities_with_connection_pool,
    check_worker_with_fast_clock,
    get_effects,
    run_load_and_audit,
    start_part,
    start_scenario,
    wait_for_records,
    wait_for_result,
    wait_for_status,
)

pytestmark = [pytest.mark.services, pytest.mark.processes]

NO_POLLING = {"POLL": 3600}


def get_listener_pids(postgres):
    return postgres.execute("SELECT pid FROM pg_stat_activity WHERE query LIKE 'LISTEN%'")


def test_notifications_without_polling_finish_all_runs_and_replica_is_not_read(postgres_deployment, postgres):
    with pytest.raises(ConnectionDoesNotExist):
        Case.objects.count()
    postgres_deployment.start_workers(2, SAGAS=NO_POLLING)
    wait_until(lambda: len(get_listener_pids(postgres)) == 2)

    assert run_load_and_audit(90) == []


def test_polling_without_notifications_finishes_all_runs(postgres_deployment, postgres):
    postgres_deployment.start_workers(2, SAGAS={"LISTEN": False})

    assert run_load_and_audit(18) == []
    assert get_listener_pids(postgres) == []


def test_worker_reconnects_and_listens_after_database_restart(postgres_deployment, postgres):
    run = start_scenario("blocking_activity")
    worker = postgres_deployment.start_worker(SAGAS=NO_POLLING)
    wait_for_records("blocked")

    postgres.stop()
    try:
        external_state.set_flag("unblock")
        worker.wait_for_output("The database is unavailable")
    finally:
        connections["primary"].close()
        postgres.start()

    assert wait_for_result(run) == "1"
    assert get_effects(run.item) == ["before", "after"]
    wait_until(lambda: get_listener_pids(postgres))
    assert wait_for_result(start_scenario("doubling", 4)) == "8"


def test_worker_suspended_in_step_loses_locks_and_write(postgres_deployment):
    run = start_scenario("blocking_step")
    stale = postgres_deployment.start_worker(SAGAS={"LEASE": 0.5})
    wait_for_records("blocked")
    stale.suspend()
    external_state.set_flag("unblock")
    postgres_deployment.start_worker()
    wait_for_status(run, "succeeded")

    stale.resume()
    stale.send_signal(signal.SIGTERM)

    assert stale.wait() == 0
    assert len(external_state.read_records("write")) == 2
    assert get_effects(run.item) == ["written"]


def test_step_that_exceeds_transaction_timeout_becomes_stuck(postgres_deployment):
    slow, healthy = start_scenario("slow_step"), start_scenario("doubling", 2)
    postgres_deployment.start_worker(SAGAS={"LEASE": 0.1})

    assert "5 times" in wait_for_status(slow, "stuck").error
    assert wait_for_result(healthy) == "4"


@pytest.mark.parametrize("listen", [False, True], ids=["polling", "listening"])
def test_joins_races_and_crash_work_through_pgbouncer(postgres_deployment, postgres, listen):
    with PgBouncer(postgres) as bouncer:
        postgres_deployment.settings |= build_primary_settings(
            {**postgres_deployment.settings["DATABASES"]["primary"], "PORT": bouncer.port}
        )
        connections["primary"].settings_dict["PORT"] = bouncer.port
        run = start_scenario("blocking_activity")
        killed = postgres_deployment.start_worker(SAGAS={"LEASE": 1, "LISTEN": listen})
        wait_for_records("blocked")
        killed.kill()
        external_state.set_flag("unblock")
        postgres_deployment.start_workers(2, SAGAS={"LISTEN": listen})

        assert run_load_and_audit(18) == []
        assert wait_for_result(run) == "2"
        assert get_effects(run.item) == ["before", "after"]


def test_activities_do_not_exhaust_connection_pool(postgres_deployment):
    check_activities_with_connection_pool(postgres_deployment, postgres_deployment.start_worker)


def test_worker_with_fast_clock_fires_no_deadline_and_repeats_no_activity(postgres_deployment):
    check_worker_with_fast_clock(postgres_deployment.start_worker)


@pytest.mark.parametrize("value", ["0001-01-01 BC", "-infinity", "10000-01-01", "infinity"])
def test_unreadable_job_datetime_affects_no_other_run(postgres_deployment, postgres, value):
    start_part()
    postgres.execute(f"UPDATE sagas_job SET due_at = '{value}', ready_at = '{value}', timer_start_at = '{value}'")
    first = start_scenario("doubling")
    worker = postgres_deployment.start_worker(SAGAS={"LISTEN": False})

    assert wait_for_result(first) == "2"
    assert wait_for_result(start_scenario("sleeping", 1)) == "None"
    assert worker.is_alive
    assert "An iteration of the worker failed" not in worker.output

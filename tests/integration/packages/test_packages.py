"""Third-party packages that change how Django reads and writes rows."""

from contextlib import closing

import pytest

from tests.support.processes import Deployment
from tests.support.servers import Redis

pytestmark = pytest.mark.processes

APPS = ["django.contrib.auth", "django.contrib.contenttypes", "sagas", "tests.apps.worker_app"]


def run_program(deployment, name, **settings):
    code = f"import django; django.setup(); from tests.integration.packages import programs; programs.{name}()"
    process = deployment.start_python("-c", code, **settings)
    assert process.wait() == 0, process.output


def test_cachalot_returns_current_statuses_and_runs(deployment):
    run_program(deployment, "verify_cached_reads", INSTALLED_APPS=[*APPS, "cachalot"])


@pytest.mark.services
def test_cacheops_returns_current_statuses_and_runs(deployment):
    with Redis() as redis:
        settings = {"CACHEOPS": {"*.*": {"ops": "all", "timeout": 60}}, "CACHEOPS_REDIS": redis.url}
        run_program(deployment, "verify_cached_reads", INSTALLED_APPS=["cacheops", *APPS], **settings)


def test_reversion_preserves_status_of_live_run(tmp_path):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "db.sqlite3")}
    settings = {"DATABASES": {"default": database}, "INSTALLED_APPS": [*APPS, "reversion"]}
    with closing(Deployment(tmp_path, **settings)) as deployment:
        assert deployment.start_command("migrate", "--run-syncdb", "--skip-checks").wait() == 0
        run_program(deployment, "verify_reversion")

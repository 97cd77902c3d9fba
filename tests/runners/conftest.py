from contextlib import closing, contextmanager

import pytest
from django.apps import apps
from django.db import connection, connections, transaction

from tests.support.processes import Deployment, build_primary_settings
from tests.support.servers import Postgres

CONNECTION_KEYS = ("ENGINE", "NAME", "HOST", "PORT", "USER", "PASSWORD")


@contextmanager
def create_deployment(directory, settings, **databases):
    settings.EXTERNAL_STATE_DIRECTORY = str(directory)
    with closing(Deployment(directory, SAGAS={"POLL": 0.05}, **databases)) as deployment:
        yield deployment
    for process in deployment.processes:
        print(process.log.name, process.output[-5000:])  # shown if the test failed


@pytest.fixture
def deployment(transactional_db, tmp_path, settings):
    """Subprocesses that use the test database."""
    database = {key: connection.settings_dict[key] for key in CONNECTION_KEYS}
    with create_deployment(tmp_path, settings, DATABASES={"default": database}) as deployment:
        yield deployment


@pytest.fixture(scope="package")
def postgres(tmp_path_factory):
    with Postgres() as server:
        with closing(
            Deployment(tmp_path_factory.mktemp("migration"), **build_primary_settings(server.database))
        ) as deployment:
            deployment.migrate()
        yield server


@pytest.fixture
def postgres_deployment(postgres, tmp_path, settings, django_db_blocker):
    """The test and its subprocesses use a temporary PostgreSQL as "primary". Reads from the replica fail."""
    database_settings = build_primary_settings(postgres.database)
    primary = dict(database_settings["DATABASES"]["primary"])
    connections.settings["primary"] = connections.configure_settings({"default": primary})["default"]
    settings.DATABASE_ROUTERS = database_settings["DATABASE_ROUTERS"]
    try:
        with django_db_blocker.unblock(), create_deployment(tmp_path, settings, **database_settings) as deployment:
            with transaction.atomic("primary"), connections["primary"].cursor() as cursor:
                for model in [
                    *apps.get_app_config("worker_app").get_models(),
                    *apps.get_app_config("sagas").get_models(),
                ]:
                    cursor.execute(f"DELETE FROM {model._meta.db_table}")
            yield deployment
    finally:
        connections["primary"].close()
        del connections["primary"], connections.settings["primary"]


@pytest.fixture
def external_state_directory(settings, tmp_path):
    settings.EXTERNAL_STATE_DIRECTORY = str(tmp_path)

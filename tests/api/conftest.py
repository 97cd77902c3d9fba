import pytest

from tests.apps.tenants.helpers import EDIT_PERMISSIONS, REPAIR_PERMISSIONS, create_client


@pytest.fixture(autouse=True)
def url_configuration(db, settings):
    settings.ROOT_URLCONF = "tests.apps.tenants.urls"


@pytest.fixture
def clerk(url_configuration):
    return create_client(*EDIT_PERMISSIONS, username="clerk")


@pytest.fixture
def operator(url_configuration):
    return create_client(*EDIT_PERMISSIONS, *REPAIR_PERMISSIONS, username="operator")


@pytest.fixture
def superuser(url_configuration):
    return create_client(is_superuser=True, username="superuser")

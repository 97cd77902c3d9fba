import logging

import pytest


@pytest.fixture(autouse=True)
def extend_leases(settings):
    """Only an injected fault expires a lease. Advancing the clock to a timer does not."""
    settings.SAGAS = {"LEASE": 86_400}


@pytest.fixture(autouse=True)
def disable_logging():
    """Thousands of activities fail by design, and pytest would retain every traceback."""
    logging.disable(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)

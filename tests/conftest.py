"""Fixtures shared by the whole suite."""

import shutil

import pytest
from django.db import connections

pytest_plugins = ["tests.support.fixtures"]

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture
def browser(request):
    """A headless Chromium for one test.

    Playwright runs an event loop in this thread, so Django would reject ORM calls and later tests would execute bodies
    under a running loop. The fixture is therefore function-scoped and nested inside the database fixtures.
    """
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)
    if chromium is None:
        pytest.fail(f"Browser tests need one of {', '.join(CHROMIUM_NAMES)} on PATH.")
    for name in ("live_server", "transactional_db"):
        if name in request.fixturenames:
            request.getfixturevalue(name)
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        with playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS) as chromium_browser:
            yield chromium_browser
        # Django stores connections opened under an event loop separately, so no other fixture closes them.
        connections.close_all()


@pytest.fixture
def page(browser):
    """A page in a new browser. The test can also use the ORM and ``live_server``."""
    return browser.new_page(viewport={"width": 1280, "height": 900})


@pytest.fixture(scope="session")
def live_server(django_db_setup, live_server):
    """Depends on the test database. Otherwise it assumes in-memory SQLite and shares one connection among threads."""
    return live_server

from tests.runners.conftest import deployment  # noqa: F401

from tests.api.conftest import clerk, superuser, url_configuration

__all__ = ["clerk", "superuser", "url_configuration"]

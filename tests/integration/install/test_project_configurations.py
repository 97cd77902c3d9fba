import pytest

from tests.integration.install.sites import BOOKED_STATUSES

pytestmark = pytest.mark.install

EMAIL_USER = """
import uuid
from django.contrib.auth.models import AbstractBaseUser, BaseUserManager, PermissionsMixin

class Member(AbstractBaseUser, PermissionsMixin):
    number = models.UUIDField(primary_key=True, default=uuid.uuid4)
    email = models.EmailField(unique=True)
    is_staff = models.BooleanField(default=False)
    objects = BaseUserManager()
    USERNAME_FIELD = "email"
"""
DEADLINES = """
    @pending.after(lambda booking: datetime.now() + timedelta(minutes=30 if booking.kind == "flight" else -30))
    def expire_booking(self):
        return self.refused


def release_booking("""


def test_importing_the_app_opens_no_database_connection(site):
    assert site.call_client("get_connections_after_import") == []
    site.run_readme_commands()
    assert site.call_client("get_released_kinds", "get_connections_after_import") == ["default"]


def test_custom_user_with_uuid_key_and_no_username_is_recorded_in_history(site):
    site.append_code("travel/models.py", EMAIL_USER)
    site.append_code("mysite/settings.py", 'AUTH_USER_MODEL = "travel.Member"')
    site.run_readme_commands()
    assert site.call_client("create_trip", "confirm_flight", "confirm_hotel") == BOOKED_STATUSES
    assert "staff@example.com" in site.call_client("get_history")


@pytest.mark.parametrize("zone", ["America/Chicago", "Asia/Tokyo"])
def test_timers_use_local_time_without_time_zone_support(site, zone):
    site.append_code("mysite/settings.py", f"USE_TZ = False\nTIME_ZONE = {zone!r}")
    site.replace_code("travel/workflows.py", "\n\ndef release_booking(", DEADLINES)
    site.replace_code("travel/workflows.py", "from sagas", "from datetime import datetime, timedelta\nfrom sagas")
    site.run_readme_commands()
    assert site.call_client("create_trip") == ["planning", "pending", "refused"]
    assert site.call_client("confirm_flight") == ["abandoned", "confirmed", "refused"]
    assert site.call_client("get_released_kinds") == ["flight"]


@pytest.mark.parametrize("dump", ["parked.json", "parked.xml"])
def test_parked_run_unwinds_after_dumpdata_and_loaddata(site, dump):
    site.run_readme_commands()
    assert site.call_client("create_trip", "confirm_flight") == ["planning", "confirmed", "pending"]
    options = ["--natural-foreign", "--exclude", "contenttypes", "--exclude", "auth.permission"]
    site.run_manage_py("dumpdata", *options, "--format", dump.split(".")[1], "--output", dump)
    (site.directory / "db.sqlite3").unlink()
    site.run_manage_py("migrate")
    site.run_manage_py("loaddata", dump)

    assert site.call_client("refuse_hotel") == ["abandoned", "confirmed", "refused"]
    assert site.call_client("get_released_kinds") == ["flight"]

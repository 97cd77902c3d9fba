from zipfile import ZipFile

import pytest

from tests.integration.install.sites import BOOKED_STATUSES, ROOT, Site, install_with_pip, install_with_uv, run_command

pytestmark = pytest.mark.install


def test_wheel_contains_whole_app_and_no_demo(wheel):
    with ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names >= set(run_command("git", "ls-files", "sagas", cwd=ROOT).stdout.split())
    assert {name.split("/")[0] for name in names} == {"sagas"}


def test_readme_project_books_trip_without_extras(site):
    assert site.book_trip() == BOOKED_STATUSES
    assert not {"celery", "django-fsm", "django-fsm-2", "drf-spectacular", "psycopg"} & set(
        site.call_client("get_installed_versions")
    )
    assert "no issues" in site.run_manage_py("check").stdout


def test_project_installed_from_git_url_books_trip(tmp_path):
    site = Site(tmp_path / "site", install_with_pip(tmp_path / "venv", f"git+{ROOT.as_uri()}"))
    assert site.book_trip() == BOOKED_STATUSES
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    paths = run_command("git", "ls-tree", "-r", "--name-only", "HEAD", "sagas", cwd=ROOT).stdout.split()
    assert [path for path in paths if not (packages / path).is_file()] == []


def test_lowest_dependency_versions_book_trip(tmp_path, wheel):
    site = Site(tmp_path / "site", install_with_uv(tmp_path / "venv", f"{wheel}[fsm]", "--resolution", "lowest"))
    assert site.book_trip() == BOOKED_STATUSES
    assert site.call_client("get_installed_versions")["django"] == "6.1"

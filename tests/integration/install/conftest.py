import pytest

from tests.integration.install.sites import ROOT, UV, Site, install_with_pip, run_command


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    run_command(*UV, "build", "--out-dir", output_directory, ROOT)
    (wheel_path,) = output_directory.glob("*.whl")
    return wheel_path


@pytest.fixture(scope="session")
def python_executable(tmp_path_factory, wheel):
    return install_with_pip(tmp_path_factory.mktemp("venv"), wheel)


@pytest.fixture
def site(tmp_path, python_executable):
    """A project that contains the README's files. The README's commands have not been run."""
    return Site(tmp_path / "site", python_executable)

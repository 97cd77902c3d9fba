"""Builds a project from the docs' code blocks, and runs its tests. Each block's first line names its file."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from django.utils.text import slugify

from tests.integration.deprecations import DEPRECATIONS_AS_ERRORS

ROOT = Path(__file__).parents[3]
PAGES = ["tutorial", "testing", "replay", "messages", "compensation", "functions"]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SETTINGS = """
from tests.site.settings import *
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}}}
INSTALLED_APPS = [app for app in INSTALLED_APPS if not app.startswith("tests.")] + {apps}
"""


def test_examples_pass_system_checks_and_their_tests(tmp_path):
    blocks = [block for page in PAGES for block in CODE_BLOCK_PATTERN.findall((ROOT / f"docs/{page}.md").read_text())]
    for block in blocks:
        path = tmp_path / re.match(r"# (\w+/\w+\.py)", block)[1]
        path.parent.mkdir(exist_ok=True)
        (path.parent / "__init__.py").touch()
        with path.open("a") as file:
            file.write(block + "\n\n")
    (tmp_path / "settings.py").write_text(SETTINGS.format(apps=sorted(path.name for path in tmp_path.iterdir())))

    result = subprocess.run(
        [sys.executable, "-m", "django", "test", "--settings=settings"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT), "PYTHONWARNINGS": DEPRECATIONS_AS_ERRORS},
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr
    assert f"Ran {sum(block.count('    def test_') for block in blocks)} tests" in result.stderr
    assert "no issues" in result.stdout


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    return anchor in map(slugify, re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE))


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())

    assert [link for link in links if not is_valid_link(page, link)] == []

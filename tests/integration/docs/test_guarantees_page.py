import re
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def test_cited_tests_exist_in_linked_files():
    cited = re.findall(r"\[`(test_\w+)`\]\(([^)]+)\)", (DOCS / "guarantees.md").read_text())

    assert cited
    assert [name for name, path in cited if f"def {name}(" not in (DOCS / path).read_text()] == []

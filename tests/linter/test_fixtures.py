"""Every `# expect: CODE` line under fixtures/ is reported, and no other."""

import re
import shutil

import pytest
from linter_support import FIXTURES

from devguard.linter.findings import RULES

CASES = [*sorted(FIXTURES.glob("launches/*")), *sorted(FIXTURES.glob("rules/*"))]


def expected(root):
    return sorted(
        (str(path.relative_to(root)), row, code.decode())
        for path in root.rglob("*.py")
        for row, line in enumerate(path.read_bytes().splitlines(), 1)
        for code in re.findall(rb"DG\d{3}", line.partition(b"# expect:")[2])
    )


def install(case, root):
    (shutil.copytree if case.is_dir() else shutil.copy)(case, root / case.name)


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_marked_lines_are_reported(case, project):
    install(case, project.root)
    assert sorted(project.findings()) == expected(project.root)


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_parsing_every_unit_gives_the_same_answer(case, project, monkeypatch):
    install(case, project.root)
    default = project.run("list"), project.run("check")
    monkeypatch.setenv("DEVGUARD_REFERENCE", "1")
    assert (project.run("list"), project.run("check")) == default


@pytest.mark.parametrize("code", RULES)
def test_each_rule_has_a_page_and_a_fixture(code):
    assert RULES[code].page.startswith(f"# {code}: {RULES[code].name}\n")
    assert code in {found for _, _, found in expected(FIXTURES)}

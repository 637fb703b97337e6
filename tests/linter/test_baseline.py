import json

import pytest
from linter_support import BARE, BARE_ROW, KERNEL

# Every later release must read this as it stands.
VERSION_1 = """{
  "version": 1,
  "entries": [
    {"path": "lib/ops.py", "function": "run", "rule": "DG001", "kernel": "bump", "count": 1}
  ]
}
"""


@pytest.fixture
def adopted(project):
    project.write({"lib/ops.py": BARE, "known.json": VERSION_1})
    project.configure('baseline = "known.json"')
    return project


def test_what_is_written(project):
    project.write({"lib/ops.py": BARE})
    assert project.run("check", "--write-baseline", "lib").status == 0
    assert project.read("devguard-baseline.json") == VERSION_1
    assert project.run("check", "--baseline", "devguard-baseline.json").status == 0


def test_moved_code_is_still_known_from_any_folder(adopted, monkeypatch):
    adopted.write({"lib/ops.py": "# moved\n" * 9 + BARE})
    monkeypatch.chdir("lib")
    assert adopted.run("check") == (0, "All checks passed! 1 finding in the baseline.\n", "")


def test_one_more_launch_is_new(adopted):
    adopted.write({"lib/ops.py": BARE + "    bump[(1,)](x)\n"})
    assert adopted.findings() == [("lib/ops.py", BARE_ROW + 1, "DG001")]


def test_stale_entries_are_reported_but_do_not_fail(adopted):
    adopted.write({"lib/ops.py": KERNEL, "other.py": ""})
    status, _, err = adopted.run("check")
    assert status == 0
    assert "stale baseline entry: lib/ops.py: DG001 `bump` in `run`" in err
    assert adopted.run("check", "other.py").err == ""
    assert adopted.run("check", "--select", "DG003").err == ""


def test_writing_for_some_files_keeps_the_others(adopted):
    adopted.write({"more.py": BARE})
    adopted.run("check", "more.py", "--write-baseline")
    paths = [entry["path"] for entry in json.loads(adopted.read("known.json"))["entries"]]
    assert paths == ["lib/ops.py", "more.py"]


def test_fix_leaves_what_is_in_the_baseline(adopted):
    assert adopted.run("--fix").status == 0
    assert adopted.read("lib/ops.py") == BARE


@pytest.mark.parametrize(
    ("content", "cause"),
    [("[1]", "not a devguard baseline"), ('{"version": 2}', "needs a newer devguard")],
)
def test_a_bad_baseline_is_refused_and_not_overwritten(adopted, content, cause):
    adopted.write({"known.json": content})
    for flags in ([], ["--write-baseline"]):
        status, _, err = adopted.run("check", *flags)
        assert status == 2
        assert cause in err
    assert adopted.read("known.json") == content


def test_no_baseline_shows_the_accepted_findings(adopted):
    assert adopted.findings("--no-baseline") == [("lib/ops.py", BARE_ROW, "DG001")]

import json
import subprocess
import sys

import pytest

from devguard.cli import observed
from devguard.linter.errors import DevguardError


def row(filename, first, verdict, last=None):
    return {
        "filename": str(filename),
        "location": {"row": first, "column": 5},
        "end_location": {"row": last or first, "column": 40},
        "function": "forward",
        "kernel": "kernel",
        "verdict": verdict,
        "reason": "",
    }


def site(filename, line, **fields):
    usual = {
        "import_path": "pkg/ops.py",
        "expected": 0,
        "function": "forward",
        "kernel": "kernel",
        "launches": 2,
    }
    blank = {
        "tested": 2,
        "in_backward": 0,
        "faults": 0,
        "test": "test_a.py::test_a",
        "helper": "",
        "note": "",
    }
    return {"filename": str(filename), "line": line, **usual, **blank, **fields}


@pytest.fixture
def ops(tmp_path):
    return tmp_path / "src" / "pkg" / "ops.py"


@pytest.fixture
def join(tmp_path):
    def join(sites, rows, roots=()):
        (tmp_path / "report.json").write_text(json.dumps({"version": 1, "sites": sites}))
        return observed.join(observed.read(str(tmp_path / "report.json")), rows, roots)

    return join


@pytest.mark.parametrize(
    ("verdict", "seen", "status"),
    [
        ("guarded", {}, "agree"),
        ("unguarded", {"faults": 1}, "agree"),
        ("suppressed", {"faults": 1}, "agree"),
        ("unguarded", {"expected": 1}, "agree"),
        ("unguarded", {}, "disagree"),
        ("wrong-guard", {}, "disagree"),
        ("guarded-by-callers", {"faults": 1}, "disagree"),
        ("guarded", {"faults": 1, "helper": "_inner"}, "disagree"),
        ("guarded-by-callers", {"faults": 1, "helper": "_inner"}, "helper"),
        ("unguarded", {"tested": 0}, "untested"),
        ("unguarded", {"in_backward": 2}, "untested"),
        ("backward-only", {"in_backward": 2}, "agree"),
        ("guarded", {"line": 9}, "not-reached"),
        ("guarded", {"launches": 0, "faults": 1}, "not-reached"),
    ],
)
def test_status(join, ops, verdict, seen, status):
    assert join([{**site(ops, 3), **seen}], [row(ops, 3, verdict)])[0].status == status


def test_a_line_belongs_to_the_innermost_launch_around_it(join, ops):
    rows = [row(ops, 3, "guarded", 9), row(ops, 5, "guarded", 6)]
    joined = join([site(ops, 3), site(ops, 9), site(ops, 6, launches=7)], rows)
    assert [each.as_json()["observed"]["launches"] for each in joined] == [4, 7]


def test_an_installed_copy_is_matched_unless_that_is_ambiguous(join, ops, tmp_path):
    sites, rows = [site("/ci/site-packages/pkg/ops.py", 3)], [row(ops, 3, "guarded")]
    assert [each.status for each in join(sites, rows)] == ["agree"]
    rows.append(row(tmp_path / "build" / "pkg" / "ops.py", 3, "guarded"))
    assert [each.status for each in join(sites, rows)] == ["not-reached"] * 2


def test_a_launch_that_the_linter_missed_is_shown_only_under_the_listed_paths(join, ops):
    sites = [site(ops, 3), site("/elsewhere/other.py", 1, import_path="other.py")]
    for root in (ops, ops.parent):
        assert [each.status for each in join(sites, [], [str(root)])] == ["not-listed"]


OPS = """import torch, triton

@triton.jit
def kernel(x): ...

def forward(x):
    with torch.cuda.device(x.device):
        kernel[(1,)](x)
        kernel[(1,)](x)
        kernel[(1,)](x)
"""


def test_the_command(ops, tmp_path):
    def listed(*options):
        command = [sys.executable, "-m", "devguard", "list", "--no-cache", *options, "src"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    ops.parent.mkdir(parents=True)
    ops.write_text(OPS)
    sites = [site(ops, 8), site(ops, 9, faults=1, test="test_a[\x1b]")]
    (tmp_path / "report.json").write_text(json.dumps({"version": 1, "sites": sites}))
    start = "`kernel` in `forward`: the linter says guarded;"
    assert listed("--observed", "report.json").stdout.splitlines() == [
        f"src/pkg/ops.py:10:9: not-reached {start} no test reached it",
        f"src/pkg/ops.py:9:9: disagree {start} a fault in test_a[\\x1b]",
        "3 launches: 1 agree, 1 disagree, 1 not reached.",
    ]
    rows = json.loads(listed("--observed", "report.json", "--output-format", "json").stdout)
    assert [row["observed"]["status"] for row in rows] == ["agree", "disagree", "not-reached"]
    missing = listed("--observed", "missing.json")
    assert (missing.returncode, missing.stdout) == (2, "")
    assert "cannot read missing.json" in missing.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\xff{", "is not a report"),
        (b"[]", "is not a report"),
        (b'{"version": 1, "sites": [{"line": 1}]}', "is not a report"),
        (json.dumps({"version": 1, "sites": [site("a.py", "1")]}).encode(), "is not a report"),
        (b'{"version": 2}', "has version 2"),
    ],
)
def test_a_bad_report_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(DevguardError, match=message):
        observed.read(str(tmp_path / "report.json"))

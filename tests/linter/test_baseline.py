import json

import pytest
from linter_support import BARE, BARE_ROW, GUARD, KERNEL, UNFIXABLE

# As d8502ee wrote it. Every later release must read it as it stands.
VERSION_1 = """{
  "version": 1,
  "entries": [
    {"path": "lib/ops.py", "function": "run", "rule": "DG001", "kernel": "bump", "count": 1}
  ]
}
"""
GUARDED = BARE.replace("    bump[", f"    {GUARD}\n        bump[")
SECOND = "\n\ndef second(x):\n    bump[(1,)](x)\n"


@pytest.fixture
def adopted(project):
    project.write({"lib/ops.py": BARE, "known.json": VERSION_1})
    project.configure('baseline = "known.json"')
    return project


def test_what_is_written(project):
    project.write({"lib/ops.py": BARE})
    assert project.run("check", "--write-baseline", "lib").status == 0
    with_shape = VERSION_1.replace('"count"', '"shape": "11b28b19", "count"')
    assert project.read("devguard-baseline.json") == with_shape
    assert project.run("check", "--baseline", "devguard-baseline.json").status == 0


def test_moved_code_is_still_known_from_any_folder(adopted, monkeypatch):
    adopted.write({"lib/ops.py": "# moved\n" * 9 + BARE})
    monkeypatch.chdir("lib")
    assert adopted.run("check") == (0, "All checks passed! 1 finding in the baseline.\n", "")


def test_one_more_launch_is_new(adopted):
    adopted.write({"lib/ops.py": BARE + "    bump[(1,)](x)\n"})
    assert adopted.findings() == [("lib/ops.py", BARE_ROW + 1, "DG001")]


def entries(project):
    return [(e["path"], e["function"]) for e in json.loads(project.read("known.json"))["entries"]]


@pytest.fixture(params=["as d8502ee wrote it", "with shapes"])
def either(adopted, request):
    if request.param == "with shapes":
        adopted.run("check", "--write-baseline")
    return adopted


def test_a_stale_entry_fails_the_run_that_checks_its_file(either):
    either.write({"lib/ops.py": KERNEL, "other.py": ""})
    status, out, err = either.run("check")
    assert (status, out) == (1, "")
    assert "error: stale baseline entry: lib/ops.py: DG001 `bump` in `run`" in err
    for flags in (["other.py"], ["--select", "DG003"], ["--no-baseline"]):
        assert either.run("check", *flags)[::2] == (0, "")


def test_fix_removes_a_stale_entry_and_adds_none(either):
    either.write({"lib/ops.py": GUARDED, "new.py": UNFIXABLE})
    assert either.run("--fix").status == 1
    assert entries(either) == []
    either.write({"lib/ops.py": BARE})
    assert either.files() == ["lib/ops.py", "new.py"]


def test_fix_lowers_a_count(project):
    project.write({"ops.py": BARE + "    bump[(1,)](x)\n"})
    project.run("check", "--write-baseline", "known.json")
    project.write({"ops.py": BARE})
    assert project.run("check", "--baseline", "known.json").status == 1
    assert project.run("--fix", "--baseline", "known.json").status == 0
    assert [each["count"] for each in json.loads(project.read("known.json"))["entries"]] == [1]


def test_fix_keeps_the_entries_of_what_it_could_not_read(adopted):
    adopted.write({"lib/ops.py": BARE + "(\n"})
    assert adopted.run("--fix").status == 2
    adopted.feed(KERNEL.encode())
    assert adopted.run("--fix", "-", "--stdin-filename", "lib/ops.py").status == 0
    assert adopted.read("known.json") == VERSION_1


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("lib/ops.py", BARE.replace("def run", "def start")),
        ("lib/ops.py", BARE.replace("bump", "raise_it")),
        ("lib/ops.py", BARE.replace("](x)", "](\n        x,  # why\n    )").replace("run", "go")),
        ("other/moved.py", BARE),
        ("other/moved.py", BARE.replace("](x)", "](x, 2)")),
    ],
    ids=["function", "kernel", "reformatted", "moved", "moved and edited"],
)
def test_an_entry_survives_a_rename_or_a_move(either, path, source):
    (either.root / "lib/ops.py").unlink()
    either.write({path: source})
    for flags in ([], [path], ["--fix"], []):
        assert either.run("check", *flags).status == 0
    assert either.read(path) == source
    assert entries(either) == [(path, source.rpartition("def ")[2].partition("(")[0])]


def test_a_function_moves_out_of_a_file_that_stays(either):
    either.write({"lib/ops.py": "from new import run\n", "lib/new.py": BARE})
    assert either.run("check").status == 0


def test_with_shapes_everything_may_be_renamed_at_once(adopted):
    adopted.run("check", "--write-baseline")
    (adopted.root / "lib/ops.py").unlink()
    adopted.write({"lib/new.py": BARE.replace("run", "start").replace("bump", "start_kernel")})
    assert adopted.run("check").status == 0


@pytest.mark.parametrize(
    "files",
    [
        {"lib/copy.py": BARE},
        {"lib/ops.py": GUARDED, "lib/copy.py": BARE},
        {"lib/ops.py": GUARDED + SECOND},
        {"lib/ops.py": KERNEL + "def run(x):\n    pass\n" + SECOND},
        {"lib/ops.py": BARE.replace("def run", "def start") + SECOND},
        {"lib/ops.py": BARE.replace("bump[", "other[") + KERNEL.replace("bump", "other")},
    ],
)
def test_a_new_launch_does_not_pass_for_an_old_one(either, files):
    either.write(files)
    assert len(either.findings()) == 1


def test_shapes_tell_which_launch_is_new(adopted):
    adopted.run("check", "--write-baseline")
    adopted.write({"lib/ops.py": BARE.replace("    bump[", "    bump[(2,)](x)\n    bump[")})
    assert adopted.findings() == [("lib/ops.py", BARE_ROW, "DG001")]
    adopted.write({"lib/ops.py": KERNEL + SECOND.replace("](x)", "](x, x)")})
    assert len(adopted.findings()) == 1


def test_a_named_caller_is_searched_only_for_new_launches(project, monkeypatch):
    caller = "from .ops import run\n\ndef f(x):\n    run(x)\n"
    project.write({"lib/__init__.py": "from .ops import run\n", "lib/ops.py": BARE})
    project.write({"lib/api.py": caller})
    project.run("check", "--write-baseline", "known.json")
    with monkeypatch.context() as patch:
        patch.setattr("devguard.linter.driver.run.Through", None)
        assert project.run("check", "--baseline", "known.json", "lib/api.py").status == 0
    project.write({"lib/ops.py": BARE + "    bump[(2,)](x)\n"})
    found = project.findings("--baseline", "known.json", "lib/api.py")
    assert found == [("lib/ops.py", BARE_ROW + 1, "DG001")]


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
    [
        ('{"version": 2}', "needs a newer devguard"),
        *((text, "not a devguard baseline") for text in ("", "[1]", "[" * 10**5, "<<<<<<< HEAD")),
        *(
            (VERSION_1.replace('"count": 1', f'"count": {count}'), "`count` must be a whole number")
            for count in ("Infinity", "NaN", "-1", "1.5", "true", "null", '"x"')
        ),
        (VERSION_1.replace("lib/ops.py", "a\\u0000"), "`path` must be a string"),
        (VERSION_1.replace("lib/ops.py", "\\ud800"), "not a devguard baseline"),
        (VERSION_1.replace('"run"', "[]"), "`function` must be a string"),
        ('{"version": 1, "entries": {}}', "`entries` must be a list"),
        ('{"version": 1, "entries": [1]}', "`path` must be a string"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_baseline_is_refused_and_not_overwritten(adopted, content, cause):
    adopted.write({"known.json": content})
    for flags in ([], ["--write-baseline"]):
        status, _, err = adopted.run("check", *flags)
        assert (status, err.count("\n")) == (2, 1)
        assert cause in err
    assert adopted.read("known.json") == content


def test_no_baseline_shows_the_accepted_findings(adopted):
    assert adopted.findings("--no-baseline") == [("lib/ops.py", BARE_ROW, "DG001")]

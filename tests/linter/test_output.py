import json
from pathlib import Path

import jsonschema
import pytest
from linter_support import BARE, BARE_ROW, KERNEL, UNFIXABLE, with_edits

SCHEMA = json.loads((Path(__file__).parent / "data/sarif-2.1.0-rtm.5.json").read_text())
FORMATS = ["full", "concise", "json", "github", "gitlab", "sarif"]


@pytest.fixture
def bare(project):
    project.write({"ops.py": BARE})
    return project


def test_full(bare):
    assert bare.run("check") == (
        1,
        "DG001 [*] `bump` is launched with no device guard\n"
        "  --> ops.py:11:5\n"
        "   |\n"
        "11 |     bump[(1,)](x)\n"
        "   |     ^^^^^^^^^^^^^\n"
        "   = way in: `run` (has no caller in the package)\n"
        "help: launch it inside `with torch.cuda.device(x.device):`\n"
        "\n"
        "Found 1 finding.\n"
        "[*] 1 fixable with `--fix`.\n",
        "",
    )


def test_concise(bare):
    out = bare.run("check", "-q", "--output-format", "concise").out
    assert out == "ops.py:11:5: DG001 [*] `bump` is launched with no device guard\n"


def test_json(bare):
    (finding,) = bare.json("check")
    assert finding["filename"] == str(bare.root / "ops.py")
    assert finding["location"] == {"row": BARE_ROW, "column": 5}
    assert (finding["code"], finding["kernel"], finding["fixable"]) == ("DG001", "bump", True)


def test_github(bare):
    out = bare.run("check", "--output-format", "github").out
    assert out.startswith("::error title=devguard (DG001),file=ops.py,line=11,col=5,endLine=11,")
    assert out.count("\n") == 1


def test_sarif_is_valid_and_names_unchecked_files(bare):
    bare.write({"broken file.py": BARE + "(\n"})
    report = json.loads(bare.run("check", "--output-format", "sarif").out)
    jsonschema.validate(report, SCHEMA)
    (run,) = report["runs"]
    assert run["results"][0]["locations"][0]["physicalLocation"]["region"]["startLine"] == BARE_ROW
    (invocation,) = run["invocations"]
    assert not invocation["executionSuccessful"]
    assert "broken%20file.py" in json.dumps(invocation)


def test_json_has_edits_that_each_fix_one_finding(project):
    source = BARE.replace("import torch\n", "from torch import Tensor\n").replace("torch.T", "T")
    source += "\n\ndef größe(é: Tensor):\n    bump[(1,)](é)\n\n\ndef vague(x):\n    bump[(1,)](8)\n"
    project.write({"ops.py": source})
    *fixable, vague = project.json("check")
    assert project.json("check") == [*fixable, vague]
    assert (len(fixable), vague["fix"]) == (2, None)
    for finding in fixable:
        project.write({"ops.py": with_edits(source, finding["fix"]["edits"])})
        left = {each["function"] for each in project.json("check")}
        assert left == {"run", "größe", "vague"} - {finding["function"]}


@pytest.mark.parametrize("has_git", [True, False])
def test_hosts_get_paths_from_the_root_of_the_repository(project, monkeypatch, has_git):
    project.write({"lib/ops.py": BARE, "docs/index.md": ""})
    if not has_git:
        (project.root / ".git").rmdir()
        monkeypatch.setenv("GITHUB_WORKSPACE", str(project.root))
    for folder, path in (("lib", "."), ("docs", "../lib")):
        monkeypatch.chdir(project.root / folder)
        assert ",file=lib/ops.py," in project.run("check", path, "--output-format", "github").out
        assert '"path": "lib/ops.py"' in project.run("check", path, "--output-format", "gitlab").out
        assert '"uri": "lib/ops.py"' in project.run("check", path, "--output-format", "sarif").out


def test_sarif_has_what_code_scanning_asks_for(bare):
    bare.write({"ops.py": BARE + "\ndef entry(x):\n    run(x)\n"})
    report = json.loads(bare.run("check", "--output-format", "sarif").out)
    jsonschema.validate(report, SCHEMA)
    for rule in report["runs"][0]["tool"]["driver"]["rules"]:
        assert len(rule["shortDescription"]["text"]) < len(rule["fullDescription"]["text"]) <= 1024
        assert rule["help"]["text"].startswith(f"# {rule['id']}")
    (result,) = report["runs"][0]["results"]
    assert result["partialFingerprints"]["primaryLocationLineHash"]
    assert result["relatedLocations"][0]["physicalLocation"]["region"] == {"startLine": 14}


def test_gitlab_fingerprints_differ_and_survive_moved_lines(project):
    def report(source):
        project.write({"ops.py": source + "    bump[(1,)](x)\n"})
        return json.loads(project.run("check", "--output-format", "gitlab").out)

    before, after = report(BARE), report("\n" + BARE)
    assert [each["location"]["lines"]["begin"] for each in after] == [12, 13]
    assert (after[0]["check_name"], after[0]["severity"]) == ("DG001", "major")
    assert len({each["fingerprint"] for each in before + after}) == 2


@pytest.mark.parametrize("flags", [["check"], ["check", "--diff"], ["list"]])
def test_output_file(bare, flags):
    status, out, _ = bare.run(*flags)
    assert bare.run(*flags, "--output-file", "new/out.txt")[:2] == (status, "")
    assert bare.read("new/out.txt") == out
    assert bare.run(*flags, "-o", "new").err.startswith("error: new: cannot write")


def test_show_files(bare):
    bare.write({"a.ipynb": "", "b.txt": "", "old/c.py": ""})
    out = f"{bare.root / 'a.ipynb'}\n{bare.root / 'ops.py'}\n"
    assert bare.run("check", "--show-files", "--exclude", "old") == (0, out, "")


@pytest.mark.parametrize(
    ("config", "flags", "is_fixed", "status", "ending"),
    [
        ("", "--fix", True, 1, "Found 2 findings (1 fixed, 1 remaining).\n"),
        ("", "--fix --no-fix", False, 1, "fixable with `--fix`.\n"),
        ("fix = true", "", True, 1, "1 remaining).\n"),
        ("fix = true", "--no-fix", False, 1, "fixable with `--fix`.\n"),
        ("", "--fix-only", True, 0, "Fixed 1 finding.\n"),
        ("", "--fix-only --exit-non-zero-on-fix", True, 1, "Fixed 1 finding.\n"),
        ("", "--fix --exit-non-zero-on-fix ops.py", True, 1, "0 remaining).\n"),
        ("", "--fix ops.py", True, 0, "0 remaining).\n"),
        ("", "--fix-only --exit-non-zero-on-fix vague.py", False, 0, ""),
    ],
)
def test_the_flags_of_fixing(bare, config, flags, is_fixed, status, ending):
    bare.write({"vague.py": UNFIXABLE})
    bare.configure(config)
    outcome = bare.run("check", *flags.split())
    assert (outcome.status, bare.read("ops.py") != BARE) == (status, is_fixed)
    assert outcome.out.endswith(ending)


def test_a_clean_run(project):
    project.write({"ops.py": KERNEL})
    assert project.run("check") == (0, "All checks passed!\n", "")
    assert project.run("check", "--output-format", "json") == (0, "[]\n", "")


def test_a_run_that_checks_nothing_says_so(bare):
    for flags in (["check", "--exclude", "*.py"], ["--fix", "--force-exclude", "--exclude=*", "."]):
        status, out, err = bare.run(*flags)
        assert (status, out) == (0, "")
        assert err.startswith("warning: no file was checked")


def test_colour_changes_only_the_colour(bare, monkeypatch):
    from rich.text import Text

    plain = bare.run("check").out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = bare.run("check").out
    assert "\x1b[" in coloured
    assert Text.from_ansi(coloured).plain.rstrip() == plain.rstrip()


@pytest.mark.parametrize("flags", [*(["--output-format", each] for each in FORMATS), ["--diff"]])
def test_users_text_stays_text(project, flags):
    source = BARE.replace("](x)", "](x)  # \x1b[31m [bold]x[/bold] ##[error]x \u2028::error::x")
    project.write({"::error::a\x1b[2J\n::warning::[red].py": source})
    _, out, err = project.run("check", *flags)
    assert "\x1b" not in out + err
    assert "##[" not in out + err
    commands = [line for line in (out + err).splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == ("github" in flags)


def test_markup_is_not_rendered(project, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    project.write({"[red].py": BARE.replace("](x)", "](x)  # [/bold] :smile:")})
    out = project.run("check").out
    assert "[red].py" in out
    assert "[/bold] :smile:" in out


def test_statistics_name_the_guards_that_clear_most(project):
    source = "def _a(x):\n    bump[(1,)](x)\n    bump[(1,)](x)\n\ndef _b(x):\n    bump[(1,)](x)\n\n"
    source += "def both(x):\n    _a(x)\n    _b(x)\n\ndef one(x):\n    _b(x)\n"
    project.write({"ops.py": KERNEL + source})
    assert project.json("check", "--statistics") == [
        {"code": "DG001", "name": "unguarded-launch", "count": 3, "fixable_count": 0},
        {"entry_point": "ops.py: both", "reaches": 3, "clears": 2},
        {"entry_point": "ops.py: one", "reaches": 1, "clears": 0},
    ]
    assert "     2        3  ops.py: both\n" in project.run("check", "--statistics").out


@pytest.mark.parametrize(("callers", "listed"), [(15, 15), (16, 1)])
def test_statistics_stop_at_a_function_with_many_callers(project, callers, listed):
    calls = "".join(f"\ndef caller_{number}(x):\n    run(x)\n" for number in range(callers))
    project.write({"ops.py": BARE + calls})
    _, *entries = project.json("check", "--statistics")
    assert (len(entries), entries[0]["clears"]) == (listed, int(listed == 1))


def test_stdin_stands_in_for_the_named_file(project):
    caller = "import torch\nfrom .ops import run\n\ndef f(x):\n    with torch.cuda.device_of(x):\n"
    project.write(
        {"lib/__init__.py": "", "lib/ops.py": "", "lib/api.py": caller + "        run(x)"}
    )
    project.feed(BARE.encode())
    assert project.findings("-", "--stdin-filename", "lib/ops.py") == []
    project.feed(BARE.encode())
    assert project.findings("-", "--stdin-filename", "new.py") == [("new.py", BARE_ROW, "DG001")]


def test_rule(project):
    assert "DG007  device-bound-cache" in project.run("rule").out
    assert project.run("rule", "dg002").out.startswith("# DG002")
    assert project.run("rule", "DG900") == (2, "", "error: unknown rule code `DG900`\n")

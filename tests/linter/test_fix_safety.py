"""Nothing is ever lost."""

import ast
import errno
import os
import subprocess
import sys
from textwrap import indent

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from linter_support import BARE, GUARD, KERNEL

from devguard.linter.fix import changes, edits

BLOCKS = [
    "if n:\n{}",
    "if n:\n    pass\nelse:\n{}",
    "for _ in range(n):  # é\n{}",
    "while n:\n{}",
    "try:\n{}\nfinally:\n    n = 0",
    "try:\n    pass\nexcept ValueError :\n{}",
    "with open(n) as f:\n{}",
    "match n:\n    case 1:\n{:nested}",
    "def inner():\n{}",
]
LAUNCHES = [
    "bump[(1,)](x)",
    "y = bump[(1,)](n, x)  # é",
    "bump[\n    (1,)\n](\n    x,  # first\n\n    n,\n)",
    "bump[(1,)](x, 'é', '''a\\nb''')",
    "bump[(1,)](x)\n# between\nbump[(n,)](x)",
    "if n: bump[(1,)](x)",
    "bump[(1,)](n, \\\n    x)",
]


def nest(block, body):
    depth = 2 if "nested" in block else 1
    return block.replace(":nested", "").replace("{}", indent(body, "    " * depth))


class Unguard(ast.NodeTransformer):
    def visit_With(self, node):
        self.generic_visit(node)
        return node.body if "cuda" in ast.unparse(node.items[0]) else node


@settings(
    max_examples=120,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    blocks=st.lists(st.sampled_from(BLOCKS), max_size=3),
    launch=st.sampled_from(LAUNCHES),
    in_class=st.booleans(),
    step=st.sampled_from(["    ", "  ", "\t"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "latin-1", "gbk"]),
    ending=st.sampled_from(["", "\n"]),
)
def test_only_a_guard_is_added(project, blocks, launch, in_class, step, newline, encoding, ending):
    for block in [*blocks, "def run(n, x: torch.Tensor):\n{}", *["class A:\n{}"] * in_class]:
        launch = nest(block, launch)
    text = f"# coding: {encoding.removesuffix('-sig')}\n{KERNEL}{launch}{ending}"
    text = text.replace("    ", step).replace("\n", newline)
    project.write({"ops.py": text.encode(encoding)})
    assert project.run("--fix", "--no-cache").status == 0
    data = (project.root / "ops.py").read_bytes()
    fixed = data.decode(encoding)
    assert fixed.encode(encoding) == data
    words, guard = "".join(fixed.split()), "".join(GUARD.split())
    assert words.count(guard) == 1
    assert ast.dump(Unguard().visit(ast.parse(fixed))) == ast.dump(ast.parse(text))
    assert words.replace(guard, "") == "".join(text.split())
    assert not {"\r", "\n"} & set(fixed.replace(newline, ""))
    assert fixed.endswith(newline) == bool(ending)


def test_the_mode_and_a_symlink_stay(project):
    project.write({"real/ops.py": BARE})
    os.chmod("real/ops.py", 0o751)
    os.symlink("real/ops.py", "link.py")
    assert project.run("--fix").status == 0
    assert os.path.islink("link.py")
    assert os.stat("real/ops.py").st_mode & 0o777 == 0o751
    assert project.read("real/ops.py").count(GUARD) == 1


def assert_intact(project, status, cause, content=BARE):
    outcome = project.run("--fix")
    assert outcome.status == status
    assert "ops.py" in outcome.err
    assert cause in outcome.err
    assert project.read("ops.py") == content
    assert sorted(os.listdir()) == [".git", "ops.py"]


def test_a_read_only_file(project):
    project.write({"ops.py": BARE})
    os.chmod("ops.py", 0o444)
    assert_intact(project, 2, "read-only")


def test_a_full_disk(project, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    project.write({"ops.py": BARE})
    monkeypatch.setattr(os, "fsync", full)
    assert_intact(project, 2, "No space left")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_a_run_that_is_ended_while_it_writes_leaves_no_draft(project, name):
    project.write({"ops.py": BARE})
    script = (
        "import os, signal; from devguard import cli\n"
        # A background job starts with some signals ignored.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"os.fsync = lambda _: os.kill(os.getpid(), signal.{name})\n"
        "cli.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "--fix", "--no-cache"], capture_output=True
    )
    assert done.returncode not in (0, 1)
    assert sorted(os.listdir()) == [".git", "ops.py"]
    assert GUARD in project.read("ops.py")


def test_a_file_that_changes_meanwhile(project, monkeypatch):
    project.write({"ops.py": BARE})
    monkeypatch.setattr(changes, "check_syntax", lambda *_: project.write({"ops.py": "theirs"}))
    assert_intact(project, 2, "it changed", content="theirs")


@pytest.mark.parametrize("slip", [("(1,)", "(2,)"), ("# why", "# what")])
def test_an_edit_that_does_more_than_intended_is_dropped(project, monkeypatch, slip):
    wrap = edits.UnitEditor._wrap

    def careless(editor, *arguments):
        wrap(editor, *arguments)
        editor.lines = [line.replace(*slip) for line in editor.lines]

    project.write({"ops.py": BARE + "    # why\n"})
    monkeypatch.setattr(edits.UnitEditor, "_wrap", careless)
    assert_intact(project, 1, "changed more than it should", content=BARE + "    # why\n")

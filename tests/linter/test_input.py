"""Files as people save them, and files that cannot be checked."""

import signal
import subprocess
import sys
import time

import pytest
from linter_support import BARE, BARE_ROW, COMMAND, KERNEL

from devguard.linter.semantic.files import MAX_FILE_BYTES
from devguard.linter.syntax import limits

ACCENTED = KERNEL + 'def größe(é):\n    s = "ü"; bump[(1,)](é)\n'
NEW_SYNTAX = """
type Pair[T = int] = tuple[T, T]
label = f"{names["a"]} {"(" if ready else '#'} {width:'>{8}}"
template = t"{label!r}"

class Box[T]:
    def run[U](self, x: U):
        try:
            bump[(1,)](x, f"{x["k"]}")
        except* ValueError:
            pass
        try:
            pass
        except KeyError, TypeError:
            pass
"""


@pytest.mark.parametrize(
    "data",
    [
        ACCENTED.encode(),
        ACCENTED.encode("utf-8-sig"),
        ACCENTED.replace("\n", "\r\n").encode(),
        ACCENTED.replace("\n", "\r").encode(),
        ACCENTED.rstrip().encode(),
        ACCENTED.replace("import torch", "# coding: latin-1").encode("latin-1"),
        ACCENTED.replace("import torch", "# \u2028 \x0c \x1c").encode(),
        ACCENTED.replace("\ndef größe", "\n\x0cdef größe").encode(),
    ],
)
def test_same_position_however_it_is_saved(project, data):
    project.write({"größe.py": data})
    (finding,) = project.json("check")
    assert (finding["location"], finding["function"]) == ({"row": 11, "column": 14}, "größe")


def test_tabs(project):
    project.write({"a.py": (KERNEL + "class A:\n\tdef f(x):\n\t\tbump[(1,)](x)\n").encode()})
    assert project.json("check")[0]["location"] == {"row": 12, "column": 3}


def test_syntax_newer_than_the_interpreter(project):
    project.write({"new.py": KERNEL + NEW_SYNTAX})
    assert project.run("check").status == 1
    assert project.findings() == [("new.py", 18, "DG001")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (BARE + "def broken(:\n", "bad.py:12: brackets do not balance"),
        (BARE + "x = = 1\n", "bad.py:12: invalid syntax"),
        (BARE + "    return return\n", "bad.py:12: invalid syntax"),
        (BARE + "x = 'open\n", "bad.py:12: a string is never closed"),
        (BARE.encode("utf-16"), "save it as UTF-8"),
        (BARE.encode() + b"# \xe9\n", "cannot decode"),
        ("# coding: nonsense\n" + BARE, "cannot decode"),
        (BARE + "    y = " + "(" * 3000 + ")" * 3000 + "\n", "nested more than"),
        (BARE + "    y = 1" + " + 1" * 9000 + "\n", "are chained"),
        (BARE + "    y = x" + ".f(1, 2)" * 9000 + "\n", "are chained"),
        (BARE + "    y = " + "-" * 9000 + "1\n", "are chained"),
        (BARE + "    y = 1\n" * 120_000, "longer than"),
        (BARE + "#" * MAX_FILE_BYTES, "larger than"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_an_unreadable_file_is_named_and_the_rest_are_checked(project, content, cause):
    project.write({"bad.py": content if isinstance(content, bytes) else content.encode()})
    project.write({"good.py": BARE})
    status, out, err = project.run("check", "--output-format", "concise")
    assert (status, err.count("\n")) == (2, 1)
    assert err.startswith("error: bad.py")
    assert cause in err
    assert f"good.py:{BARE_ROW}" in out


def test_a_broken_file_with_no_launch_does_not_matter(project):
    project.write({"template.py": "def {{ name }}(:\n"})
    assert project.run("check").status == 0


def test_a_missing_path_and_a_bad_flag(project):
    assert project.run("check", "gone.py") == (2, "", "error: gone.py: no such file or directory\n")
    assert project.run("check", "--select", "X").err == "error: --select: unknown rule code `X`\n"
    assert project.run("check", "--colour").status == 2


CHAIN = limits.MAX_CHAIN - 10


@pytest.mark.parametrize(
    "statement",
    [
        "y = " + "(" * 95 + "x" + ")" * 95,
        "y = " + "f([" * 45 + "x" + "])" * 45,
        "y = 1" + " + x" * CHAIN,
        "y = x" + " and x" * CHAIN,
        "y = " + "not " * CHAIN + "x",
        "y = " + "x if x else " * CHAIN + "x",
        "y = x" + " ** x" * (CHAIN // 2),
        "y = " + "lambda: " * CHAIN + "x",
        "y = x" + ".f()" * (CHAIN // 2),
        "if x: pass" + "\n    elif x: pass" * CHAIN,
        "x = x + 1\n    " * 5000 + "pass",
    ],
    ids=lambda statement: statement[:16],
)
def test_code_just_inside_the_limits_is_checked_within_2_gb(project, statement):
    resource = pytest.importorskip("resource")
    project.write({"deep.py": f"{BARE}    {statement}\n    bump[(1,)](x)\n".encode()})

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    done = subprocess.run([*COMMAND, "check"], capture_output=True, text=True, preexec_fn=cap)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Found 2 findings" in done.stdout


def many_files(project):
    body = "".join(f"def f{n}(x):\n    bump[(1,)](x)\n" for n in range(200))
    project.write({f"m{number}.py": KERNEL + body for number in range(40)})


def test_a_closed_pipe_ends_the_run_quietly(project):
    many_files(project)
    with subprocess.Popen([*COMMAND, "check"], stdout=-1, stderr=-1) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


def test_ctrl_c_ends_the_run_quietly(project):
    def listen():  # a background job starts with the signal ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdin": -1, "stdout": -1, "stderr": -1}
    with subprocess.Popen([*COMMAND, "check", "-"], preexec_fn=listen, **pipes) as child:
        child.stdin.write(b"#" * 1_000_000)  # returns once the run is reading it
        child.stdin.flush()
        time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        assert (child.stderr.read(), child.wait()) == (b"", 130)


def test_the_linter_loads_no_torch_and_a_warm_run_no_libcst(project):
    project.write({"ops.py": BARE})
    code = "import sys; from devguard import cli; cli.run(['check']); "
    code += "print([name for name in ('torch', 'triton', 'rich', 'libcst') if name in sys.modules])"
    runs = [subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2)]
    assert [each.splitlines()[-1] for each in runs] == ["['libcst']", "[]"]


@pytest.mark.parametrize("step", [0, 1], ids=["recursive", "layered"])
def test_functions_with_many_branches_do_not_multiply_the_work(project, step):
    def walker(level):
        arm = "    if node == {0}:\n        return walk_{1}(node.child)\n"
        arms = "".join(arm.format(n, level + step) for n in range(60))
        return f"def walk_{level}(node):\n{arms}    return bump\n\n"

    launch = "def run(x, node):\n    walk_0(node)[(1,)](x)\n"
    project.write({"ops.py": KERNEL + "".join(map(walker, range(8))) + launch})
    assert project.files() == ["ops.py"]


def test_an_object_that_makes_another_of_its_class_is_followed_to_the_end(project):
    step = "class Step:\n    def __init__(self, function):\n        self.function = function\n\n"
    step += "    def copy(self):\n        return Step(self.function)\n\n_FIRST = Step(run)\n"
    project.write({"a.py": f"{BARE}\n{step}"})
    assert "way in: `run` (is kept in `self.function`)" in project.run("list").out

import json

import pytest
from linter_support import BARE, GUARD, KERNEL, notebook, with_edits

RUN = "def run(x: torch.Tensor):\n    bump[(1,)](x, 'é')"
FIXED = f"def run(x: torch.Tensor):\n    {GUARD}\n        bump[(1,)](x, 'é')"


def places(project, *arguments):
    found = project.json("check", *arguments)
    return [(each["cell"], each["location"]["row"], each["code"]) for each in found]


def test_positions_are_by_cell_in_every_format(project):
    caller = "x = 1\n\ndef entry(x):\n    run(x)"
    project.write({"a.ipynb": notebook("# Title", KERNEL, "", RUN, caller)})
    assert places(project) == places(project, "a.ipynb") == [(4, 2, "DG001")]
    assert "--> a.ipynb:cell 4:2:5\n  |\n2 |     bump[" in project.run("check").out
    assert project.run("list").out.startswith("a.ipynb:cell 4:2:5: unguarded")
    for form in ("github", "gitlab", "sarif"):
        assert "cell 4, line 2: `bump`" in project.run("check", "--output-format", form).out


def test_a_notebook_is_a_caller_like_any_script(project):
    calls = f"def a(x):\n    {GUARD}\n        run(x)\n\ndef b(x):\n    run(x)"
    project.write({"ops.py": BARE, "a.ipynb": notebook("import torch\nfrom ops import run", calls)})
    assert "this one is not: `b` at a.ipynb:cell 2:6" in project.run("check", "a.ipynb").out


@pytest.mark.parametrize(
    "cell",
    [
        "%load_ext autoreload\n%autoreload 2",
        "!echo don't (\n!pip install a \\\n    b[c \\\n  d\nx = 1",
        "files = !ls 'a\nbest, b = %timeit -o f(",
        "if True:\n    !ls\nelse:\n    %cd ..",
        "torch.add?\n??torch\ntorch.*add*??",
        "pip install -U torch",
        "%%bash\nfor i in 1 2; do kernel[(1,)](x) '",
        "\n%%capture out\nimport os\n!ls",
        "x = (7\n  % 2\n  != 1)\ny = 7 \\\n  % 2\ns = '''\n%a\n!b'''\n%time s",
        "  x = 1\n  y = 2",
        "# coding: latin-1\nawait ready()",
        "x = 1\r\n!ls\r\ny = 2",
    ],
)
def test_ipython_is_tolerated_and_kept(project, cell):
    project.write({"a.ipynb": notebook(cell, KERNEL, cell, RUN, cell)})
    assert places(project) == [(4, 2, "DG001")]
    assert project.run("--fix").status == 0
    assert project.read("a.ipynb").encode() == notebook(cell, KERNEL, cell, FIXED, cell)


def test_a_fix_in_a_cell_with_magics(project):
    cell = "%%time\n!ls \\\n -l\n{}\n    n = !nproc\n%time run(y)"
    project.write({"a.ipynb": notebook(KERNEL, cell.format(RUN))})
    assert places(project) == [(2, 5, "DG001")]
    project.run("--fix")
    assert project.read("a.ipynb").encode() == notebook(KERNEL, cell.format(FIXED))


@pytest.mark.parametrize(
    "save",
    [
        lambda *cells: notebook(*cells, indent=None, separators=(",", ":")),
        lambda *cells: notebook(*cells, indent="\t", ensure_ascii=True, sort_keys=True),
        lambda *cells: b"\xef\xbb\xbf" + notebook(*cells).replace(b"\n", b"\r\n").rstrip(),
        lambda *cells: notebook(*cells).replace(b"def run", b"\\u0064ef run"),
        lambda *cells: json.dumps(
            {"cells": [{"source": each, "cell_type": "code"} for each in cells]}
        ).encode(),
    ],
)
def test_a_fix_keeps_every_other_byte(project, save):
    project.write({"a.ipynb": save(KERNEL, RUN)})
    assert "cuda.device" in project.run("--diff").out
    assert project.run("--fix").status == 0
    assert project.read("a.ipynb").encode() == save(KERNEL, FIXED)


def test_an_import_goes_into_its_own_cell_and_json_says_so(project):
    cells = ["# Title", "import triton\nfrom torch import Tensor", KERNEL.partition("\n\n\n")[2]]
    cells.append(RUN.replace("torch.", ""))
    project.write({"a.ipynb": notebook(*cells)})
    edits = project.json("check")[0]["fix"]["edits"]
    assert [each["cell"] for each in edits] == [2, 4]
    for each in edits:
        cells[each["cell"] - 1] = with_edits(cells[each["cell"] - 1], [each])
    assert project.run("--fix").status == 0
    assert project.read("a.ipynb").encode() == notebook(*cells)


def test_no_fix_imports_from_a_notebook(project):
    helper = "def on(x):\n    return torch.cuda.device(x.device)\n\n"
    helper += "def f(x):\n    with on(x):\n        bump[(1,)](x)"
    project.write({"lib/__init__.py": "", "lib/b.py": BARE})
    project.write({"lib/a.ipynb": notebook(KERNEL, helper)})
    project.run("--fix")
    assert GUARD in project.read("lib/b.py")


def test_stdin_a_suppression_and_a_baseline(project):
    project.feed(notebook(KERNEL, RUN))
    fixed = project.run("--fix", "-", "--stdin-filename", "a.ipynb").out
    assert fixed.encode() == notebook(KERNEL, FIXED)
    project.write({"a.ipynb": notebook(KERNEL, RUN + "  # devguard: ignore[DG004]")})
    assert places(project) == [(2, 2, "DG001"), (2, 2, "DG008")]
    project.run("check", "--write-baseline", "known.json")
    project.write({"a.ipynb": notebook(KERNEL, "", RUN + "  # devguard: ignore[DG004]")})
    assert project.run("check", "--baseline", "known.json").status == 0


def test_an_empty_notebook_and_one_in_another_language(project):
    project.write({"new.ipynb": "", "a.ipynb": notebook(BARE + "(", language="julia")})
    assert project.run("check") == (0, "All checks passed!\n", "")


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (notebook(KERNEL, "# Title", RUN + "\nx = = 1"), "a.ipynb:cell 3:3: invalid syntax"),
        (notebook(BARE)[:-9], "a.ipynb: not a notebook: invalid JSON"),
        (notebook(BARE).decode().encode("utf-16"), "a.ipynb: not a notebook: invalid JSON"),
        (b'{"worksheets": []}', "a.ipynb: not a notebook in format 4"),
        (b'{"cells": [{"cell_type": "code", "source": 1}]}', "a.ipynb: not a notebook in format 4"),
        (b"[]", "a.ipynb: not a notebook in format 4"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_unreadable_notebook_is_an_error(project, data, error):
    project.write({"a.ipynb": data})
    status, _, err = project.run("check")
    assert (status, err.count("\n")) == (2, 1)
    assert err.startswith(f"error: {error}")

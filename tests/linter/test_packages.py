"""Facts come from the whole package, whichever files are named."""

import os

import pytest
from linter_support import BARE, BARE_ROW, KERNEL

from devguard.linter.driver.config import Configs
from devguard.linter.driver.discovery import Files
from devguard.linter.driver.workspace import Workspace

HELPER = "import torch\n\ndef on(x):\n    return torch.cuda.device(x.device)\n"
NO_HELPER = "import contextlib\n\ndef on(x):\n    return contextlib.nullcontext()\n"
CALLER = "from {0}kernels import run\nfrom {0}scope import on\n\n"
CALLER += "def entry(x):\n    with on(x):\n        run(x)\n"
LAUNCH = ("lib/kernels.py", BARE_ROW, "DG001")


@pytest.fixture
def library(project):
    files = {"__init__": "", "kernels": BARE, "scope": HELPER, "api": CALLER.format(".")}
    project.write({f"lib/{name}.py": text for name, text in files.items()} | {"lib/other.py": ""})
    return project


def test_a_caller_in_another_file_clears_the_launch(library):
    assert library.findings("lib/kernels.py") == []


def test_strict_trusts_no_caller(library):
    assert library.findings("--strict") == [LAUNCH]


def test_a_guard_removed_from_a_caller_shows_when_the_caller_is_named(library):
    library.write({"lib/api.py": "from .kernels import run\n\ndef entry(x):\n    run(x)\n"})
    assert library.findings("lib/api.py") == [LAUNCH]
    assert library.findings("lib/other.py") == []


def test_a_guard_removed_from_a_helper_shows_when_the_helper_is_named(library):
    library.write({"lib/scope.py": NO_HELPER})
    assert library.findings("lib/scope.py") == [LAUNCH]


def test_the_report_counts_the_callers(library):
    library.write({"lib/bare.py": "from .kernels import run\n\ndef careless(x):\n    run(x)\n"})
    assert library.json("check")[0]["notes"] == [
        "way in: `careless` (has no caller in the package) -> `run`",
        "1 of 2 callers are guarded; this one is not: `careless` at lib/bare.py:4",
    ]


@pytest.mark.parametrize(
    ("folder", "prefix", "is_regular"),
    [
        ("src/lib", "lib.", True),
        ("src/lib", "lib.", False),
        ("space/lib", "space.lib.", False),
        ("lib", ".", False),
        ("scripts", "", False),
    ],
)
def test_layouts(project, folder, prefix, is_regular):
    files = {"kernels": BARE, "scope": HELPER, "api": CALLER.format(prefix)}
    files |= {"__init__": ""} if is_regular else {}
    project.write({f"{folder}/{name}.py": text for name, text in files.items()})
    assert project.findings(f"{folder}/kernels.py") == project.findings() == []


def test_a_namespace_package_spans_its_folders(project):
    caller = CALLER.format("space.low.")
    project.write({"space/low/kernels.py": BARE, "space/low/scope.py": HELPER})
    project.write({"space/high/api.py": caller})
    assert project.findings("space/low/kernels.py") == []


def test_a_stray_import_does_not_join_unrelated_folders(tmp_path):
    files = {"stray.py": "from . import a\n", "a/one.py": "", "b/two.py": "", "c/three.py": ""}
    files["d/four.py"] = "\ufefffrom ..c import three\n"
    for name, text in files.items():
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "pyproject.toml").touch()
    found = Files(Configs({}))
    joined = [each for each in "abcd" if found.package(str(tmp_path / "code" / each))[1]]
    assert joined == ["a", "c", "d"]


def test_a_folder_named_after_its_package_is_not_that_package(project):
    files = {"__init__.py": "", "kernels.py": BARE, "scope.py": HELPER}
    project.write({f"lib/lib/{name}": text for name, text in files.items()})
    project.write({"lib/lib/api.py": CALLER.format("lib.")})
    assert project.findings("lib") == []


def test_import_cycles_and_symlink_loops_end(library):
    library.write({"lib/a.py": "from .b import *\nfrom .b import k\n\ndef f(x, n):\n    k[n](x)\n"})
    library.write({"lib/b.py": "from .a import *\nfrom .a import k\n"})
    os.symlink(".", "lib/loop")
    os.symlink("self.py", "lib/self.py")
    assert library.run("check").status == 0


def test_a_long_chain_of_callers(project):
    chain = "".join(f"def f{n + 1}(x):\n    f{n}(x)\n" for n in range(2000))
    top = "def top(x):\n    with torch.cuda.device(x.device):\n        f2000(x)\n"
    source = KERNEL + "def f0(x):\n    bump[(1,)](x)\n" + chain
    project.write({"open.py": source, "closed.py": source + top})
    assert project.files() == ["open.py"]


def test_list_gives_each_verdict_and_its_reason(library):
    assert library.run("list").out == (
        "lib/kernels.py:11:5: guarded-by-callers `bump` in `run`: "
        "every way in is guarded: `entry` at lib/api.py:6\n"
        "1 launch: 1 guarded-by-callers.\n"
    )


def test_a_caller_that_cannot_be_parsed_is_an_error(library):
    library.write({"lib/broken.py": "from .kernels import run\n\ndef f(x):\n    run(x\n"})
    status, _, err = library.run("check", "lib/broken.py")
    assert (status, err) == (2, "error: lib/broken.py:3: invalid syntax, in a caller of a launch\n")


def test_a_neighbours_broken_config_is_not_read(project):
    project.write({"many/a/ops.py": BARE, "many/b/pyproject.toml": "[", "many/b/c.py": ""})
    assert project.files("many/a/ops.py") == ["many/a/ops.py"]


def test_a_base_class_in_a_neighbouring_package_can_be_the_caller(project):
    base = "class Base:\n    def start(self, x):\n        self.step(x)\n"
    layer = "from core.base import Base\n\nclass Layer(Base):\n"
    layer += "    def step(self, x):\n        bump[(1,)](x)\n"
    project.write({"core/__init__.py": "", "core/base.py": base, "pyproject.toml": ""})
    project.write({"lib/__init__.py": "", "lib/layer.py": KERNEL + layer})
    assert project.files("lib") == ["lib/layer.py"]


def test_an_error_of_ours_fails_one_package_and_keeps_its_baseline(library, monkeypatch):
    library.write({"lib/scope.py": NO_HELPER, "tools/__init__.py": "", "tools/ops.py": BARE})
    library.run("check", "--write-baseline")
    accepted, opened = library.read("devguard-baseline.json"), Workspace.open
    monkeypatch.setattr(
        Workspace, "open", lambda self, g, old: 1 / 0 if "lib" in g.top[-3:] else opened(self, g)
    )
    status, out, err = library.run("check")
    assert status == 2
    assert "tools/ops.py" in out
    assert err.startswith("error: lib: not checked, because of an error in devguard")
    library.run("check", "--write-baseline")
    assert library.read("devguard-baseline.json") == accepted

"""Which guard `--fix` writes, and where its import goes."""

import subprocess
import sys
from textwrap import dedent

import pytest
from linter_support import BARE, GUARD, KERNEL

IMPORT = "from lib._devguard import guarded"
DECORATOR = """
    import functools

    def on_device(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            tensors = (t for t in (*args, *kwargs.values()) if isinstance(t, torch.Tensor))
            with torch.cuda.device_of(next(tensors, None)):
                return function({})
        return wrapper

    @on_device
    def safe(x):
        bump[(1,)](x)
"""
LAUNCH = "\ndef run(x: torch.Tensor):\n    bump[(1,)](x)\n"


@pytest.fixture
def library(project):
    """Fixes a file of a package that has a copy of the guard."""

    def fixed(source, head=KERNEL):
        project.write({"lib/__init__.py": "", "lib/ops.py": head + dedent(source)})
        assert project.run("vendor", "lib").status == 0
        project.run("--fix")
        return project.read("lib/ops.py")

    return fixed


def test_one_line_a_function_under_its_other_decorators(library, project):
    before = """
        class Op(torch.autograd.Function):
            @staticmethod
            def forward(ctx, bias: torch.Tensor | None, x):
                out = torch.empty(8, device="cuda")
                bump[(1,)](bias, x, out)
                bump[(2,)](x)
    """
    after = dedent(before).replace("    def", "    @guarded\n    def")
    assert library(before) == KERNEL.replace("triton\n", f"triton\n\n{IMPORT}\n", 1) + after
    assert project.findings() == []


@pytest.mark.parametrize(
    "source",
    [
        "def f(x: torch.Tensor):\n    bump[(1,)](x)\n    yield\n",
        "def f(x: torch.Tensor):\n    bump[(1,)](x)\n    torch.cuda.set_device(0)\n",
        "def f(x: torch.Tensor):\n    bump[(1,)](x)\n    return torch.ones(1, device='cuda')\n",
        "def f(y: torch.Tensor, z: torch.Tensor):\n    x = y.to(z.device)\n    bump[(1,)](x)\n",
        "def f(xs):\n    for x in xs:\n        x.is_contiguous()\n        bump[(1,)](x)\n",
        "def f(y: torch.Tensor, where):\n    x = y.to(where)\n    bump[(1,)](x)\n",
        "def f(y: torch.Tensor, x: torch.Tensor):\n    x.copy_(y)\n    bump[(1,)](x)\n",
        "def f(y: torch.Tensor, x: torch.Tensor):\n    bump[(1,)](y.type_as(x), x)\n",
    ],
    ids=["generator", "sets", "own output", "moves", "many devices", "to", "copy_", "type_as"],
)
def test_a_function_that_a_decorator_would_change_gets_a_with(library, source):
    fixed = library(source)
    assert "@guarded" not in fixed
    assert "with device_context(" in fixed


@pytest.mark.parametrize(
    ("definition", "is_torchs"),
    [
        ("from cutlass.cute import Tensor", False),
        ("class Tensor: pass", False),
        ("from torch import Tensor", True),
        ("class Tensor(torch.Tensor): pass", True),
    ],
)
def test_only_torchs_tensor_is_taken_at_its_annotation(library, project, definition, is_torchs):
    source = f"{definition}\ndef f(x: Tensor):\n    bump[(1,)](x)\n"
    assert (GUARD in project.fixed(source)) == is_torchs
    assert ("lib._devguard" in library(source)) == is_torchs


@pytest.mark.parametrize(
    "source",
    [
        "def f(named):\n    bump[(1,)](**named)\n",
        "def f(named):\n    bump[(1,)](named['x'])\n",
        "def f(named: dict[int, torch.Tensor]):\n    bump[(1,)](named[0])\n",
        "def f(layer):\n    bump[(1,)](layer.weight)\n",
        "def f(layer):\n    bump[(1,)](buffer_of(layer))\n",
    ],
)
def test_no_decorator_for_what_it_does_not_look_into(library, source):
    assert library(source) == KERNEL + source


def test_a_function_that_passes_on_its_keywords_is_decorated(library):
    source = "def _launch(**named):\n    bump[(1,)](**named)\ndef run(t):\n    _launch(x=t)\n"
    assert library(source).endswith("@guarded\n" + source)


def test_a_decorator_clears_nothing_in_a_function_that_is_returned(library, project):
    source = "def f(x: torch.Tensor):\n    bump[(1,)](x)\n    return lambda t=x: bump[(2,)](t)\n"
    assert library(source).endswith("@guarded\n" + source)
    assert len(project.findings()) == 1


def test_no_decorator_where_it_would_find_no_tensor(library, project):
    source = """
        class Strided:
            def __init__(self, base):
                self.base = base

        def _run(x):
            bump[(x.stride(0),)](x)

        def run(t):
            _run(Strided(t))
    """
    assert library(source) == KERNEL + dedent(source)
    assert len(project.findings()) == 1


@pytest.mark.parametrize(
    ("arguments", "is_reused"),
    [("*args, **kwargs", True), ("*(t.contiguous() for t in args), **kwargs", False)],
)
def test_the_projects_decorator_is_reused_if_it_only_switches(project, arguments, is_reused):
    fixed = project.fixed(dedent(DECORATOR.format(arguments)) + LAUNCH)
    assert (fixed.count("@on_device"), GUARD in fixed) == (1 + is_reused, not is_reused)


@pytest.mark.parametrize("name", ["@vendor.pin", "devguard.guarded"])
def test_fix_guard_may_name_a_decorator(project, name):
    project.configure(f'fix-guard = "{name}"')
    assert f"@{name.rpartition('.')[2]}\ndef run" in project.fixed(LAUNCH)
    assert project.findings() == []


def test_a_helper_that_raises_on_the_cpu_is_not_reused(project):
    helper = "def on(t):\n    return torch.cuda.device(t.device)\n"
    used = "def f(x):\n    with on(x):\n        bump[(1,)](x)\n"
    assert GUARD in project.fixed(helper + used + LAUNCH)


def test_a_function_that_serves_xpu_gets_a_guard_for_both(project):
    helper = "def on(t):\n    return torch.cuda.device_of(t)\n"
    used = "def f(x):\n    with on(x):\n        bump[(1,)](x)\n"
    fixed = project.fixed(helper + used + LAUNCH.replace("(1,)", "(2 if x.is_xpu else 1,)"))
    assert fixed.count("with on(") == 1
    assert 'with (torch.xpu if x.device.type == "xpu" else torch.cuda).device(\n' in fixed
    assert 'x.device if x.device.type in ("cuda", "xpu") else -1\n' in fixed
    assert project.findings() == []


def test_a_guard_for_cuda_clears_nothing_on_xpu(project):
    source = f"def f(x):\n    {GUARD}\n        bump[(2 if x.is_xpu else 1,)](x)\n"
    project.write({"ops.py": KERNEL + source})
    assert len(project.findings()) == 1


def test_the_copy_is_suggested_and_never_made(project):
    project.write({"ops.py": BARE})
    assert project.run("--fix").err.count("devguard vendor") == 1
    assert sorted(each.name for each in project.root.glob("*.py")) == ["ops.py"]


@pytest.mark.parametrize(
    ("head", "start"),
    [("lazy import torch\n", ""), ("", "    import torch\n")],
    ids=["lazy", "in the function"],
)
def test_a_file_that_loads_without_torch_still_does(library, head, start):
    source = f"def f(k, x):\n{start}    x = x.contiguous()\n    k[(1,)](x)\n"
    assert library(source, head) == head + source.replace("    k[", f"    {GUARD}\n        k[")


@pytest.mark.parametrize(
    ("settings", "imports"),
    [
        ("", ""),
        ("", '"""Words."""\n\nfrom __future__ import annotations\n'),
        ("", "import os\n\nimport torch\n\nfrom . import z\n"),
        ("", "import torch\n\nimport lib.z\nfrom lib import a\nfrom lib.z import b\n"),
        ("", "import torch\n\nfrom lib._devguard import device_context\n"),
        ("", "import torch\nlazy import numpy\n\nlazy import lib.z\nlazy from lib import a\n"),
        ("", "import torch\n\nlazy from lib._devguard import device_context\n"),
        ("force-single-line = true", "from lib._devguard import device_context\n"),
        ("lines-between-types = 1", "import torch\n\nimport lib.z\n"),
        ("force-sort-within-sections = true", "from lib import a\nimport lib.z\n"),
        ("", "import torch\n\n# A note on the next line.\nfrom lib.z import a\n"),
    ],
)
def test_ruff_leaves_the_imports_as_they_are(library, project, settings, imports):
    config = f'[tool.ruff]\ntarget-version = "py315"\n[tool.ruff.lint.isort]\n{settings}'
    project.write({"pyproject.toml": config, "lib/z.py": ""})
    source = "def f(k, x):\n    k[(1,)](x.contiguous())\n"
    fixed = library(source, imports + "\n\n" * bool(imports))
    assert "@guarded" in fixed
    assert fixed.count("lazy ") == imports.count("lazy ")
    ruff = [sys.executable, "-m", "ruff", "check", "--no-cache", "--select", "I", "--diff"]
    done = subprocess.run(ruff, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_copy_passes_any_lint(library, project):
    library("")
    ruff = [sys.executable, "-m", "ruff", "check", "--no-cache", "--isolated", "lib/_devguard.py"]
    strict = ["--select", "ALL", "--line-length", "79"]
    for target in ("py310", "py315"):
        done = subprocess.run([*ruff, *strict, "--target-version", target], capture_output=True)
        assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("path", ["missing/guard.py", "lib/my-guard.py", "lib/ops.py"])
def test_vendor_writes_over_nothing_but_a_copy(project, path):
    project.write({"lib/ops.py": BARE})
    assert project.run("vendor", path).status == 2
    assert [each.name for each in project.root.glob("lib/*")] == ["ops.py"]
    assert project.read("lib/ops.py") == BARE

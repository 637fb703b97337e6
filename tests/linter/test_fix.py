"""What `--fix` writes."""

import shutil
from textwrap import dedent

import pytest
from linter_support import BARE, FIXTURES, GUARD, KERNEL

CASES = sorted(FIXTURES.glob("fix/*.py"))
HELPER = "import torch\n\ndef on(device):\n    return torch.cuda.device(device.index)\n"
USER = KERNEL + "from lib.scope import on\n\ndef safe(x):\n    with on(x.device):\n"
USER += "        bump[(1,)](x)\n"


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_before_and_after(case, project):
    shutil.copy(case, project.root)
    wanted = FIXTURES / "fixed" / case.name
    for _ in range(2):
        status = project.run("--fix").status
        assert (project.root / case.name).read_bytes() == (
            wanted if wanted.exists() else case
        ).read_bytes()
        assert status == (b"fix: required" not in case.read_bytes())


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def f(x):\n    bump[(1,)](x)\n", "provably a tensor"),
        ("def f(x: torch.Tensor | None):\n    bump[(1,)](x)\n", "provably a tensor"),
        ("def f(x):\n    if x is not None:\n        x.stride(0)\n    bump[(1,)](x)\n", "provably"),
        ("def f(y):\n    x = torch.empty(8, pin_memory=True)\n    bump[(1,)](x, y)\n", "provably"),
        ("def f(x: torch.Tensor):\n    a = (x,)\n    x = 1\n    bump[(1,)](*a)\n", "provably"),
        ("def f(x: torch.Tensor):\n    assert x.is_pinned()\n    bump[(1,)](x)\n", "provably"),
        ("def f(x: torch.Tensor, y):\n    return bump[(1,)](x), bump[(1,)](y)\n", "shares its"),
        ("async def f(x: torch.Tensor):\n    bump[(1,)](x, [i async for i in x])\n", "`await`"),
        ("def f(x: torch.Tensor):\n    yield bump[(1,)](x)\n", "across `yield`"),
        ("def f(x: torch.Tensor):\n    if bump[(1,)](x):\n        pass\n", "in the header"),
        pytest.param("def f(x: torch.Tensor):\n" + "    bump[(1,)](x)\n" * 201, "200", id="many"),
        ("def f(x: torch.Tensor):\n    x and bump[(1,)](x)\n", "after `and`"),
        ("def f(x: torch.Tensor):\n    x = x.t(); bump[(1,)](x)\n", "shares its line"),
        (
            "def f(x: torch.Tensor):\n    with torch.cuda.device(0):\n        bump[(1,)](x)\n",
            "may be meant",
        ),
    ],
)
def test_without_proof_it_says_why(project, source, reason):
    assert project.fixed(source) == source
    finding = project.json("check")[0]
    assert not finding["fixable"]
    assert reason in finding["notes"][-1]


def test_strings_stay_and_a_next_line_directive_moves_along(project):
    before = '''
        def f(x: torch.Tensor):
            # pyre-ignore[6]
            bump[(1,)](x, """a
            b""", \\
                1)
    '''
    after = f'''
        def f(x: torch.Tensor):
            {GUARD}
                # pyre-ignore[6]
                bump[(1,)](x, """a
            b""", \\
                    1)
    '''
    assert project.fixed(before) == dedent(after)


def test_stray_tensors_and_false_guards_are_repaired(project):
    before = """
        def f(x: torch.Tensor):
            out = torch.empty(8, device="cuda")
            table = torch.arange(8).cuda()
            with torch.device(x.device):
                bump[(1,)](out, table, x)
    """
    after = f"""
        def f(x: torch.Tensor):
            {GUARD}
                out = torch.empty(8, device="cuda")
                table = torch.arange(8).cuda()
                with torch.device(x.device):
                    bump[(1,)](out, table, x)
    """
    assert project.fixed(before) == dedent(after)
    assert project.findings() == []


@pytest.mark.parametrize(
    ("start", "call"),
    [
        ("if a is None:\n        pass", "t, t"),
        ("isinstance(a, tuple)", "t, t"),
        ("a = a if b.ndim else None", "t, t"),
        ("pass", "None, t"),
        ("pass", "torch.zeros(8, pin_memory=True), t"),
        ("a.stride(0)", "Strided(t), t"),
    ],
)
def test_an_annotation_is_no_proof(project, start, call):
    source = f"def _run(a: torch.Tensor, b: torch.Tensor):\n    {start}\n    bump[(1,)](a, b)\n"
    source += f"class Strided:\n    pass\ndef run(t):\n    _run({call})\n"
    assert GUARD.replace("x.", "b.") in project.fixed(source)


@pytest.mark.parametrize(("result", "is_fixed"), [("x + 1", True), ("Strided()", False)])
def test_a_helpers_result_is_looked_into(project, result, is_fixed):
    source = f"class Strided:\n    pass\ndef _made(x):\n    return {result}\n"
    source += "def f(y):\n    x = _made(y)\n    bump[(1,)](x, x.stride(0))\n"
    assert (GUARD in project.fixed(source)) == is_fixed


def test_what_feeds_the_launch_is_covered_and_a_loop_is_entered_once(project):
    before = """
        def f(x: torch.Tensor, n):
            size = x.numel()
            count = torch.cuda.get_device_properties(torch.cuda.current_device()).major
            bump.warmup(x, grid=(1,))
            for _ in range(n):
                bump[(count,)](x, size)
            return x
    """
    lines = dedent(before).splitlines(keepends=True)
    lines[3:7] = [f"    {each}" for each in (GUARD + "\n", *lines[3:7])]
    assert project.fixed(before) == "".join(lines)


def test_a_tensor_that_is_not_bound_yet_gives_no_device(project):
    source = 'def f(xs):\n    out = torch.empty(8, device="cuda")\n    x = xs.pop().contiguous()\n'
    assert 'device="cuda"' in project.fixed(source + "    bump[(1,)](x, out)\n")


def test_a_functions_own_import_of_torch_is_used(project):
    source = "def f(k, x):\n    x = x.contiguous()\n    import torch\n    k[(1,)](x)\n"
    project.write({"ops.py": source})
    project.run("--fix")
    assert project.read("ops.py") == source.replace("    k[", f"    {GUARD}\n        k[")


def test_a_hidden_name_is_imported_under_another(project):
    fixed = project.fixed("def f(x, torch):\n    x = x.contiguous()\n    bump[(1,)](x)\n")
    assert "import torch as _torch\n" in fixed
    assert GUARD.replace("torch", "_torch") in fixed


@pytest.mark.parametrize(
    ("files", "lines"),
    [
        ({}, ["from lib.scope import on", "with on(x.device):"]),
        ({"lib/scope.py": "import lib.ops\n" + HELPER}, [GUARD]),  # would be a cycle
        ({"lib/user.py": ""}, [GUARD]),  # nothing uses the helper
        (
            {"lib/user.py": "", "pyproject.toml": '[project]\ndependencies = ["triton-devguard"]'},
            ["from devguard import guarded", "@guarded"],
        ),
        (
            {"pyproject.toml": '[tool.devguard]\nfix-guard = "vendor.pin"'},
            ["from vendor import pin", "with pin(x):"],
        ),
        (
            {"pyproject.toml": '[tool.devguard]\nfix-guard = "vendor.pin(tensor.device.index)"'},
            ["from vendor import pin", "with pin(x.device.index):"],
        ),
        (
            {"pyproject.toml": '[tool.devguard]\nfix-guard = "torch.xpu.device"'},
            ["with torch.xpu.device(x.device):"],
        ),
    ],
)
def test_which_guard(project, files, lines):
    library = {"__init__": "", "ops": BARE, "scope": HELPER, "user": USER}
    project.write({f"lib/{name}.py": text for name, text in library.items()} | files)
    assert project.run("--fix").status == 0
    old = {line.strip() for line in BARE.splitlines()}
    assert [
        s for line in project.read("lib/ops.py").splitlines() if (s := line.strip()) not in old
    ] == lines


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("lib/_ascend/ops.py", ""),
        ("lib/triton_ascend.py", ""),
        ("lib/ops.py", "import torch_npu\n"),
        ("lib/ops.py", "import torch.cuda, torch_npu\n"),
    ],
)
def test_another_backend_gets_no_cuda_guard(project, name, extra):
    project.write({"lib/__init__.py": "", name: extra + BARE})
    assert "`fix-guard`" in project.run("--fix").out
    assert project.read(name) == extra + BARE


@pytest.mark.parametrize(
    "helper",
    [
        "def on(layer):\n    return torch.cuda.device(layer.weight.device)\n",
        "@contextmanager\ndef on(t):\n  with no_grad(), torch.cuda.device_of(t):\n    yield\n",
    ],
)
def test_a_helper_that_takes_no_tensor_or_does_more_is_not_reused(project, helper):
    used = "def f(thing, x):\n    with on(thing):\n        bump[(1,)](x)\n"
    assert GUARD in project.fixed(helper + used + "def g(x: torch.Tensor):\n    bump[(1,)](x)\n")


def test_a_script_is_not_imported_for_its_helper(project):
    project.write({"train.py": USER.replace("from lib.scope import on\n", HELPER), "ops.py": BARE})
    project.run("--fix")
    assert GUARD in project.read("ops.py")


def test_diff_changes_nothing(project):
    project.write({"ops.py": BARE})
    status, out, _ = project.run("--diff")
    assert (status, project.read("ops.py")) == (1, BARE)
    assert out.endswith(f"-    bump[(1,)](x)\n+    {GUARD}\n+        bump[(1,)](x)\n")


def test_stdin_is_fixed_to_stdout(project):
    project.feed(BARE.encode())
    status, out, _ = project.run("--fix", "-")
    assert (status, out) == (0, BARE.replace("    bump[", f"    {GUARD}\n        bump["))


def test_only_named_files_are_changed(project):
    caller = "from .ops import run\n\ndef f(x):\n    run(x)\n"
    project.write({"lib/__init__.py": "", "lib/ops.py": BARE, "lib/api.py": caller})
    assert project.run("--fix", "lib/api.py").status == 1
    assert project.read("lib/ops.py") == BARE


@pytest.mark.parametrize(
    ("argument", "is_fixed"), [("x", False), ("x.data_ptr()", True)], ids=["array", "tensor"]
)
def test_only_a_torch_tensor_is_given_to_the_guard(project, argument, is_fixed):
    source = f"""
        import cupy

        scale = cupy.RawKernel("", "scale")

        def run(x):
            size = x.shape[0]
            scale((size,), (1,), ({argument},))
        """
    assert (GUARD in project.fixed(source)) == is_fixed

"""Naming one file gives what a run on the whole package gives for it."""

import pytest
from linter_support import BARE, FIXTURES
from test_fixtures import install

PACKAGES = sorted(
    path for path in FIXTURES.glob("*/*") if path.is_dir() and "fix" not in path.parent.name
)


@pytest.mark.parametrize("case", PACKAGES, ids=lambda path: path.name)
def test_each_file_alone(case, project):
    install(case, project.root)
    whole = set(project.findings("--no-cache"))
    for path in sorted(project.root.rglob("*.py")):
        name = str(path.relative_to(project.root))
        assert {each for each in whole if each[0] == name} <= set(project.findings(name)) <= whole


def test_a_call_of_an_object_that_another_file_defines(project):
    layer = "import torch\nfrom lib.ops import run\n\nclass Layer(torch.nn.Module):\n"
    layer += "    def forward(self, x):\n        return run(x)\n"
    model = "from lib.layer import Layer\n\nclass {}:\n    def __init__(self):\n"
    model += (
        "        self.layer = Layer()\n\n    def step(self, x):\n        return self.layer(x)\n"
    )
    files = {"lib/__init__.py": "", "lib/ops.py": BARE, "lib/layer.py": layer, "lib/other.py": ""}
    project.write(files | {"lib/a.py": model.format("A"), "lib/b.py": model.format("B")})
    assert project.files("lib/a.py") == project.files("lib/b.py") == ["lib/ops.py"]
    assert project.files("lib/other.py") == []


def test_a_framework_that_cannot_be_read_is_named(project):
    project.write({"a.py": "import warp as wp\n", "b.py": "from cutlass.cute.nvgpu import warp\n"})
    status, out, _ = project.run("check", "a.py", "b.py")
    assert (status, "All checks passed" in out) == (0, False)
    assert "NVIDIA Warp (1 file)" in out
    assert project.run("check", "b.py").out == "All checks passed!\n"


def test_lazy_imports_are_followed(project):
    caller = "lazy import torch\nlazy from lib.ops import run\n\ndef main(x):\n"
    caller += "    with torch.cuda.device(x.device):\n        run(x)\n"
    project.write({"lib/__init__.py": "", "lib/ops.py": BARE, "lib/main.py": caller})
    assert project.findings("lib") == []

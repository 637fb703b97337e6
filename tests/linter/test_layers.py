"""Imports run downward, and only `syntax` searches source text."""

import ast

import pytest
from linter_support import REPOSITORY

PACKAGE = REPOSITORY / "devguard"
LAYERS = ["syntax", "semantic", "devices", "checks", "fix", "report", "driver"]
TORCH_SIDE = {"runtime", "testing", "fp8"}
LINTER = sorted(PACKAGE.glob("linter/**/*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name.split(".") for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), each.name] for each in node.names)


def layer(parts):
    return LAYERS.index(parts[0]) if parts[0] in LAYERS else -1


@pytest.mark.parametrize("path", LINTER, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_linter_imports_downward(path):
    own = layer(path.relative_to(PACKAGE / "linter").parts)
    for name in imports(path):
        assert name[0] not in ("torch", "triton")
        assert name[0] != "libcst" or own == 0
        if name[0] == "devguard" and name[1] != "__version__":
            assert name[1] == "linter"
            assert layer(name[2:]) <= own, name


def test_the_torch_side_never_imports_the_linter():
    paths = [path for side in TORCH_SIDE for path in PACKAGE.glob(f"{side}/**/*.py")]
    assert paths
    assert not [
        path for path in paths if any(n[1:2] in (["linter"], ["cli"]) for n in imports(path))
    ]


def test_meaning_is_never_read_with_a_regex():
    analysis = [path for path in LINTER if path.parent.name in ("semantic", "devices", "checks")]
    assert not [path for path in analysis if any(name[0] == "re" for name in imports(path))]
    searches = [
        path.read_text().count("re.compile(") for path in PACKAGE.glob("linter/syntax/*.py")
    ]
    assert 0 < sum(searches) <= 20

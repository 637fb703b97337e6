"""The cache never changes an answer."""

import gc
import os
import pickle
import random
import subprocess
import zlib

import pytest
from linter_support import BARE, COMMAND, KERNEL

from devguard.linter.driver import cache, memory
from devguard.linter.semantic import files

GUARD = "import torch\n\ndef on(x):\n    return torch.cuda.device(x.device)\n"
NO_GUARD = "import torch\n\ndef on(x):\n    return torch.no_grad()\n"
CALL = (
    "from .{0} import run\nfrom .scope import on\n\ndef {1}(x):\n    with on(x):\n        run(x)\n"
)
TILE = "import tilelang\n\nkernel = tilelang.compile(None)\n"
VERSIONS = {
    "__init__": ["", "from .kernels import run\n"],
    "kernels": [BARE, "\n\n" + BARE, KERNEL + "def run(x):\n    pass\n"],
    "scope": [GUARD, NO_GUARD, "from .deeper import on\n", "from outside import on\n", None],
    "deeper": [GUARD, NO_GUARD, None],
    "middle": ["from . import kernels\n\ndef run(x):\n    kernels.run(x)\n", "", None],
    "api": [CALL.format("kernels", "entry"), CALL.format("middle", "entry"), None],
    "extra": ["from .kernels import run as go\n\ngo(1)\n", CALL.format("kernels", "more"), None],
    "tile": [TILE, "kernel = print\n", None],
    "user": ["from .tile import kernel\n\ndef f(x):\n    kernel(x)\n", "", None],
    "../outside": [GUARD, NO_GUARD, None],
}


@pytest.fixture
def library(project):
    project.write({f"lib/{name}.py": versions[0] for name, versions in VERSIONS.items()})
    return project


def cache_files(project):
    return list((project.root.parent / "cache").iterdir())


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_edits_and_deletions(library, seed):
    choose, answers = random.Random(seed).choice, set()
    for _ in range(40):
        name = choose(list(VERSIONS))
        if (text := choose(VERSIONS[name])) is None:
            (library.root / f"lib/{name}.py").unlink(missing_ok=True)
        else:
            library.write({f"lib/{name}.py": text})
        answer = library.run("list", "lib")
        assert answer == library.run("list", "lib", "--no-cache")
        answers.add(answer)
    assert len(answers) >= 4


def test_an_edit_that_keeps_the_size_and_the_time(library, monkeypatch):
    monkeypatch.setattr(files, "_SETTLED_NS", 0)
    library.write({"lib/extra.py": "", "lib/user.py": "", "lib/middle.py": ""})
    assert library.findings() == []
    before = os.stat("lib/scope.py")
    while os.stat("lib/scope.py").st_ctime_ns == before.st_ctime_ns:
        library.write({"lib/scope.py": GUARD.replace("cuda.device", "cuda.sevice")})
        os.utime("lib/scope.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert library.files() == ["lib/kernels.py"]


def test_config_and_version_changes(project, monkeypatch):
    project.write({"ops.py": "from vendor import go\n\ndef run(x):\n    go(x)\n"})
    assert project.findings() == []
    project.configure('launchers = ["vendor.go"]')
    assert len(project.findings()) == 1
    (file,) = cache_files(project)
    before = file.read_bytes()
    monkeypatch.setattr(cache, "code_digest", lambda: b"another version")
    assert len(project.findings()) == 1
    assert file.read_bytes()[:32] != before[:32]


@pytest.mark.parametrize(
    "damage", [lambda d: d[: len(d) // 2], lambda d: d[:-9] + b"x" * 9, bytes.upper]
)
def test_a_damaged_cache(library, damage):
    answer = library.run("check", "lib")
    (file,) = cache_files(library)
    file.write_bytes(damage(file.read_bytes()))
    assert library.run("check", "lib") == answer


def test_a_forged_cache_runs_no_code(library):
    class Forged:
        def __reduce__(self):
            return os.mkdir, ("it-ran",)

    answer = library.run("check", "lib")
    (file,) = cache_files(library)
    body = pickle.dumps(Forged())
    file.write_bytes(file.read_bytes()[:32] + zlib.crc32(body).to_bytes(4, "big") + body)
    assert library.run("check", "lib") == answer
    assert not os.path.exists("it-ran")


def test_nothing_is_written_in_the_tree_and_an_unwritable_cache_is_no_error(library):
    before = sorted(library.root.rglob("*"))
    assert library.run("check", "--cache-dir", "lib/api.py/cache") == library.run("check")
    assert sorted(library.root.rglob("*")) == before


def test_letting_files_go_changes_no_answer(library, monkeypatch, request):
    answers = [library.run(command, "-n") for command in ("list", "--diff")]
    monkeypatch.setattr(memory, "_TEXT_BYTES", 0)
    gc.freeze()  # or each collection would go through all that the other tests have loaded
    request.addfinalizer(gc.unfreeze)
    assert [library.run(command, "-n") for command in ("list", "--diff")] == answers


def test_edits_in_json_follow_the_settings_that_shape_them(project):
    project.write({"ops.py": BARE})
    contents = set()
    for text in ("", "[tool.ruff]\nline-length=40", "[project]\ndependencies=['triton-devguard']"):
        project.write({"pyproject.toml": text})
        assert project.json("check") == project.json("check", "--no-cache")
        contents.add(project.json("check")[0]["fix"]["edits"][-1]["content"])
    assert len(contents) == 3


def test_runs_at_once_on_several_cores(project):
    project.write({f"m{number}.py": BARE for number in range(40)})
    runs = [subprocess.Popen([*COMMAND, "check"], stdout=subprocess.PIPE) for _ in range(3)]
    outputs = {run.communicate()[0].decode() for run in runs}
    assert outputs == {project.run("check").out}
    assert "Found 40 findings" in outputs.pop()

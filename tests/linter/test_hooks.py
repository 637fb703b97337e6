"""The hooks, installed by pre-commit itself from a copy of this repository."""

import shutil
import subprocess
import sys

from linter_support import BARE, GUARD, REPOSITORY, notebook

SHIPPED = ["devguard", "rules", "pyproject.toml", "README.md", ".pre-commit-hooks.yaml"]


def commit_all(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *command], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_check_then_fix(project, tmp_path, monkeypatch):
    source, home = tmp_path / "devguard", tmp_path / "pre-commit"
    source.mkdir()
    for name in SHIPPED:
        copy = shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy
        copy(REPOSITORY / name, source / name)
    hooks = "[{id: devguard}, {id: devguard-fix}]"
    config = f"repos: [{{repo: '{source}', rev: '{commit_all(source)}', hooks: {hooks}}}]"
    project.write({"ops.py": BARE, "a.ipynb": notebook(BARE), ".pre-commit-config.yaml": config})
    commit_all(project.root)
    monkeypatch.setenv("PRE_COMMIT_HOME", str(home))

    def hook(name):
        command = [sys.executable, "-m", "pre_commit", "run", name, "--all-files"]
        return subprocess.run(command, capture_output=True, text=True)

    assert {"ops.py:11:5", "a.ipynb:cell"} <= {*hook("devguard").stdout.split()}
    assert "files were modified" in hook("devguard-fix").stdout
    assert GUARD in project.read("ops.py")
    assert hook("devguard").returncode == 0
    installed = {path.name for path in home.glob("*/py_env*/lib/*/site-packages/*")}
    assert "libcst" in installed
    assert not installed & {"torch", "triton", "rules"}

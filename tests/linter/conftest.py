import io
import sys

import pytest
from linter_support import Project


@pytest.fixture
def project(tmp_path, monkeypatch, capsysbinary):
    """An empty project as the working folder, with a cache of its own."""
    root = tmp_path / "project"
    (root / ".git").mkdir(parents=True)
    monkeypatch.chdir(root)
    monkeypatch.setenv("DEVGUARD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.delenv("DEVGUARD_TRACEBACK", raising=False)

    def feed(data):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))

    return Project(root, capsysbinary, feed)

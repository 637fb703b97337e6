"""Runs pytest on a small project, in a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import devguard

LIBRARY = """
import dataclasses
import torch
from devguard import device_context
from devguard.testing.selftest.faults import *

GPUS_AT_IMPORT = torch.cuda.device_count()
DEVICE = torch.device("cuda", torch.cuda.current_device()) if GPUS_AT_IMPORT else None

@dataclasses.dataclass
class Config:
    device: str

def make(device):
    return torch.ones(SIZE, device=device)

def get_device():
    return f"cuda:{torch.cuda.current_device()}"

def add_ones(x, config):
    return x + torch.ones(SIZE, device=config.device)

def add_buffer(x):
    return x + torch.ones(SIZE, device="cuda")

def check_mask(x):
    if (mask := make("cuda")).device != x.device:
        raise ValueError(f"got {x.device} and {mask.device}")

def logged(run):
    return lambda *args, **kwargs: run(*args, **kwargs)

def refuse(x):
    assert x.dim() == 2

def example():
    x = torch.ones(SIZE, device="cuda")
    double_kernel[ONE_PROGRAM](x, x, SIZE)  # own tensors
    return x

def guarded_by_name(device):
    x = torch.ones(SIZE, device=device)
    with torch.cuda.device(device):
        return first(x)

def first(x):
    y = torch.empty_like(x)
    double_kernel[ONE_PROGRAM](x, y, SIZE)  # first
    return y

def second(x):
    y = torch.empty_like(x)
    double_kernel[ONE_PROGRAM](x, y, SIZE)  # second
    return y

def _helper(x):
    double_kernel[ONE_PROGRAM](x, x, SIZE)  # helper

def always_on_gpu_0(x):
    with torch.cuda.device(0):
        double_kernel[ONE_PROGRAM](x, x, SIZE)

def count(x, out=None):
    out = x.new_empty(SIZE, dtype=torch.int32) if out is None else out
    with device_context(x):
        double_kernel[ONE_PROGRAM](x, out, SIZE)
    return out[-1]

def across(x, y):
    with device_context(x):
        double_kernel[ONE_PROGRAM](x, y, SIZE)  # across
"""

HEADER = """
import pytest, torch, triton, unittest
import library
from devguard.testing import DeviceSafetyError, assert_device_safe

@pytest.fixture
def x():
    return torch.ones(library.SIZE, device="cuda")
"""


class Run(NamedTuple):
    tests: str
    output: str
    status: int
    report_path: Path

    @property
    def report(self):
        return json.loads(self.report_path.read_text())

    def site(self, comment):
        """The row of the library's line that ends with this comment."""
        line = next(n for n, text in enumerate(LIBRARY.split("\n"), 1) if text.endswith(comment))
        sites = self.report["sites"]
        return next(s for s in sites if (s["import_path"], s["line"]) == ("library.py", line))

    def assert_outcomes_match_names(self):
        """A test's name holds its outcome, and a failure must be a DeviceSafetyError."""
        found = re.findall(r"^test_project.py::\S*?(test_\w+)\S* ([A-Z]+)", self.output, re.M)
        wanted = re.findall(r"def (test_([A-Z]+)\w+)", self.tests)
        if set(found) != set(wanted):
            print(self.output)
        assert set(found) == set(wanted)
        for failure in re.findall(r"^FAILED test_project.*", self.output, re.M):
            assert "DeviceSafetyError" in failure, self.output


def run_pytest(folder, tests, *options):
    (folder / "library.py").write_text(LIBRARY)
    (folder / "test_project.py").write_text(HEADER + tests)
    root = str(Path(devguard.__file__).parent.parent)
    path = os.pathsep.join([root, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": path, "COLUMNS": "250"}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "devguard.pytest_plugin", "-v", *options],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    return Run(tests, process.stdout + process.stderr, process.returncode, folder / "report.json")

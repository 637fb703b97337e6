import os
import re
import subprocess
import sys
from pathlib import Path

import devguard

LIBRARY = """
import torch
from devguard.testing.selftest.faults import *

GPUS_AT_IMPORT = torch.cuda.device_count()

def make(device):
    return torch.ones(SIZE, device=device)
"""

EXISTING_TESTS = """
import pytest, torch
import library

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

@pytest.fixture
def x():
    return torch.ones(library.SIZE, device="cuda")

def test_PASSED_guarded(x):
    assert library.GPUS_AT_IMPORT >= 2
    for same in (x.cpu().cuda(), x.cpu().to("cuda:0"), library.make(device="cuda")):
        assert torch.equal(library.safe(same), 2 * x)

def test_FAILED_unguarded(x):
    library.unguarded(x)

def test_FAILED_library_allocates_on_the_current_device(x):
    library.output_on_current_device(x)

def test_FAILED_leak(x):
    library.device_left_changed(x)

def test_FAILED_swallowed(x):
    library.with_fallback(library.unguarded)(x)

def test_PASSED_with_its_own_block(two_devices):
    assert torch.ones(1, device="cuda").device == two_devices.current
"""

FIXTURE_TESTS = """
import pytest, torch
import library
from devguard.testing import DeviceSafetyError

def test_PASSED_expected(two_devices):
    with pytest.raises(DeviceSafetyError):
        library.unguarded(library.make(two_devices.other))

def test_FAILED_unguarded(two_devices):
    library.unguarded(library.make(two_devices.other))

def test_FAILED_leak(two_devices):
    torch.cuda.set_device(two_devices.other)

def test_PASSED_afterwards():
    assert torch.cuda.device_count() == library.GPUS_AT_IMPORT
"""


def assert_outcomes_match_names(folder, tests, *options):
    (folder / "library.py").write_text(LIBRARY)
    (folder / "test_project.py").write_text(tests)
    root = str(Path(devguard.__file__).parent.parent)
    path = os.pathsep.join([root, *filter(None, [os.environ.get("PYTHONPATH")])])
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "devguard.pytest_plugin", "-rA", *options],
        cwd=folder,
        env={
            **os.environ,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONPATH": path,
            "COLUMNS": "200",
        },
        capture_output=True,
        text=True,
    ).stdout
    found = re.findall(r"^([A-Z]+) test_project.py::(\w+)(?: - .*?(\w+Error))?", output, re.M)
    wanted = [
        (outcome, name, "DeviceSafetyError" if outcome == "FAILED" else "")
        for name, outcome in re.findall(r"def (test_([A-Z]+)\w+)", tests)
    ]
    assert sorted(found) == sorted(wanted), output


def test_the_option_makes_two_gpu_tests_of_existing_ones(tmp_path):
    assert_outcomes_match_names(tmp_path, EXISTING_TESTS, "--devguard")


def test_the_fixture(tmp_path):
    assert_outcomes_match_names(tmp_path, FIXTURE_TESTS)

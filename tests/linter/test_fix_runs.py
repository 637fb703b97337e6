"""The fixed fixtures really run on the right device, and give the numbers that they gave."""

import runpy

import pytest
import torch
from linter_support import FIXTURES

from devguard.testing import DeviceSafetyError, assert_device_safe, two_devices

# `module_level` launches on import, where there is no argument to place.
CASES = [path for path in sorted(FIXTURES.glob("fixed/*.py")) if path.stem != "module_level"]


def values(result):
    return [each.cpu().tolist() for each in (result if isinstance(result, list) else [result])]


@pytest.mark.parametrize("fixed", CASES, ids=lambda path: path.stem)
def test_fails_before_and_passes_after(fixed):
    before = runpy.run_path(str(FIXTURES / "fix" / fixed.name))["run"]
    after = runpy.run_path(str(fixed))["run"]
    with two_devices() as devices:
        wanted = values(before(torch.arange(8.0, device=devices.current)))
        with pytest.raises(DeviceSafetyError):
            assert_device_safe(before, torch.arange(8.0))
        assert values(assert_device_safe(after, torch.arange(8.0))) == wanted

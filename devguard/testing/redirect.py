"""What `pytest --devguard` does: a test's `device="cuda"` is not the current device."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from devguard.testing.blocks import Devices, block, innermost, two_devices
from devguard.testing.calls import only_names_a_device, with_device_keyword
from devguard.testing.errors import DeviceSafetyError, user_frames

_ANY_GPU = torch.device("cuda")


@contextmanager
def tests_on_other_device(is_test_file: Callable[[str], bool]) -> Iterator[Devices]:
    # Each test is judged by itself; what a fixture leaves changed should not crash pytest's exit.
    with (
        suppress(DeviceSafetyError),
        two_devices() as pair,
        # Swapped, so that tests which say "cuda:0" are on the other device as well.
        block(pair.other, pair.current, pair.mode, peer_access=False) as devices,
        _Redirect(devices, is_test_file),
    ):
        yield devices


class _Redirect(TorchFunctionMode):
    """Library code that says "cuda" still gets the current device, as it would in production."""

    def __init__(self, devices: Devices, is_test_file: Callable[[str], bool]) -> None:
        self.devices, self.is_test_file = devices, is_test_file

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A test that opens a block of its own places its tensors itself.
        if innermost() is self.devices and not only_names_a_device(func):
            func, args, kwargs = with_device_keyword(func, args, kwargs)
            if kwargs.get("device") == _ANY_GPU and self._asked_by_a_test():
                kwargs["device"] = self.devices.other
        return func(*args, **(kwargs or {}))

    def _asked_by_a_test(self) -> bool:
        callee = None
        for frame in user_frames():
            if self.is_test_file(frame.f_code.co_filename):
                return callee is None or _was_given_any_gpu(callee)
            callee = frame
        return False


def _was_given_any_gpu(frame: FrameType) -> bool:
    """`Layer(device="cuda")`: the library allocates, but where the test told it to."""
    names, _, keywords, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names] + list(values.get(keywords or "", {}).values())
    return any(isinstance(value, str | torch.device) and str(value) == "cuda" for value in given)

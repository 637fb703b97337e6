"""Two-GPU checks that run on two GPUs, one, or none."""

from devguard.testing.blocks import Devices, assert_device_safe, two_devices
from devguard.testing.errors import DeviceSafetyError

__all__ = ["DeviceSafetyError", "Devices", "assert_device_safe", "two_devices"]

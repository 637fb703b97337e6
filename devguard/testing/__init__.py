"""Two-GPU checks that run on two GPUs, one, or none."""

try:
    from devguard.testing import versions

    versions.require()  # first, since the other modules may not even import

    from devguard.testing.blocks import Devices, two_devices
    from devguard.testing.errors import DeviceSafetyError, NothingCheckedError
    from devguard.testing.one_call import assert_device_safe
except ModuleNotFoundError as error:
    if error.name in ("numpy", "torch", "triton"):
        error.msg += ". devguard.testing needs: pip install torch triton numpy"
    raise

__all__ = [
    "DeviceSafetyError",
    "Devices",
    "NothingCheckedError",
    "assert_device_safe",
    "two_devices",
]

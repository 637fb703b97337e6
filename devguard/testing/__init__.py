"""Two-GPU checks that run on two GPUs, one, or none."""

try:
    from devguard.testing.blocks import Devices, assert_device_safe, two_devices
    from devguard.testing.errors import DeviceSafetyError
except ModuleNotFoundError as error:
    if error.name in ("numpy", "torch", "triton"):
        error.msg += ". devguard.testing needs: pip install torch triton numpy"
    raise

__all__ = ["DeviceSafetyError", "Devices", "assert_device_safe", "two_devices"]

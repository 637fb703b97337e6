"""The guard. It needs torch, and neither Triton nor the linter."""

from devguard.runtime.guard import device_context, guarded

# The name under which Unsloth's FP8 kernels know the guard.
_fp8_triton_device_context = device_context

__all__ = ["_fp8_triton_device_context", "device_context", "guarded"]

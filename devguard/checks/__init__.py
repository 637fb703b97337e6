"""One file for each rule: a function from a file of an analysed package to its findings."""

from devguard.checks import (
    device_bound_cache,
    device_not_restored,
    stale_stream,
    tensor_on_wrong_device,
    wrong_stream,
)

# DG001 and DG002 need the call graph, and are in `verdicts.py`. DG008 is in `suppressions.py`.
CHECKS = (
    device_not_restored.check,
    tensor_on_wrong_device.check,
    wrong_stream.check,
    stale_stream.check,
    device_bound_cache.check,
)

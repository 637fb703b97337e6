"""One file for each rule: a function from the analysis of a package to findings."""

from devguard.checks import (
    device_bound_cache,
    device_not_restored,
    stale_stream,
    tensor_on_wrong_device,
    wrong_stream,
)

# DG001 and DG002 come from each launch's verdict, and DG008 from the findings of all the others.
CHECKS = {
    "DG003": device_not_restored.check,
    "DG004": tensor_on_wrong_device.check,
    "DG005": wrong_stream.check,
    "DG006": stale_stream.check,
    "DG007": device_bound_cache.check,
}

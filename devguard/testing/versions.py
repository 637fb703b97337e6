"""The releases of torch and Triton on which the checks have been run."""

import os

import torch
import triton

# The oldest and the newest. The checks replace private functions, so others can crash.
KNOWN = {"torch": ((2, 10), (2, 16)), "Triton": ((3, 6), (3, 9))}
OVERRIDE = "DEVGUARD_ANY_VERSION"


class UnsupportedError(RuntimeError):
    """The checks cannot be trusted with the installed torch or Triton."""


def require() -> None:
    if os.environ.get(OVERRIDE) == "1":
        return
    for name, version in (("torch", torch.__version__), ("Triton", triton.__version__)):
        oldest, newest = KNOWN[name]
        release = tuple(int(part) for part in version.split(".")[:2])
        if not oldest <= release <= newest:
            span = "{}.{} to {}.{}".format(*oldest, *newest)
            advice = f" Set {OVERRIDE}=1 to try it all the same." if release > newest else ""
            raise UnsupportedError(
                f"devguard.testing works with {name} {span}, and this is {version}.{advice}"
            )

"""`two_devices`: choose a mode, set it up, and take it down again."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from devguard.testing import calls, expected, hooks, opcheck, scopes, watch
from devguard.testing.standin import phantom, simulated

__tracebackhide__ = True

Mode = Literal["real", "phantom", "simulated"]


@dataclass(frozen=True)
class Devices:
    """The two devices of a block. `current` is the one that was current when it began."""

    current: torch.device
    other: torch.device
    mode: Mode
    peer_access: bool


_blocks: list[Devices] = []


def innermost() -> Devices | None:
    return _blocks[-1] if _blocks else None


@contextmanager
def two_devices(*, peer_access: bool = False) -> Iterator[Devices]:
    """Provide two CUDA devices, and raise `DeviceSafetyError` for code that confuses them.

    One launch may take tensors from both devices only if `peer_access` is set and, on real GPUs,
    the hardware has it. That keeps the verdict the same on every machine.
    """
    with provided() as pair, block(pair.current, pair.other, pair.mode, peer_access) as devices:
        yield devices


@contextmanager
def provided() -> Iterator[Devices]:
    """Two devices, watched but not yet judged."""
    if _blocks:
        yield _blocks[0]
        return
    with hooks.Patches() as patches:
        _blocks.append(_set_up(patches))
        patches.callback(_blocks.pop)
        yield _blocks[0]


def _set_up(patches: hooks.Patches) -> Devices:
    # Dynamo keeps references to torch's device functions, so it must meet the real ones.
    importlib.import_module("torch._dynamo")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    first = torch.cuda.current_device() if count else 0  # this also initialises CUDA
    hooks.require(gpu=count > 0)
    # Compiled graphs bypass the checks, and would be built for devices that may not exist.
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    mode: Mode = "real"
    if count == 0:
        mode = "simulated"
        simulated.install(patches)
    elif count == 1:
        mode = "phantom"
        phantom.install(patches)
    for part in (watch, calls, expected, opcheck):
        part.install(patches)
    second = (first + 1) % max(count, 2)
    return Devices(torch.device("cuda", first), torch.device("cuda", second), mode, False)


@contextmanager
def block(
    current: torch.device, other: torch.device, mode: Mode, peer_access: bool
) -> Iterator[Devices]:
    with _checked(current, other, peer_access):
        _blocks.append(Devices(current, other, mode, connect(current, other)))
        try:
            yield _blocks[-1]
        finally:
            _blocks.pop()


def checked_again() -> AbstractContextManager[None]:
    """Judge a part of the innermost block by itself, starting from that block's device."""
    devices = _blocks[-1]
    return _checked(devices.current, devices.other, devices.peer_access)


@contextmanager
def _checked(current: torch.device, other: torch.device, peer_access: bool) -> Iterator[None]:
    with torch.cuda.device(current):
        scope = scopes.Scope((current.index, other.index), peer_access)
        with scopes.checked(scope):
            yield


def connect(first: torch.device, second: torch.device) -> bool:
    """Turn on peer access, if the innermost scope allows it and the hardware has it."""
    ways = ((first, second), (second, first))
    if not all(torch.cuda.can_device_access_peer(*way) for way in ways):
        return False
    for source, destination in ways:
        torch.zeros(1, device=source).to(destination)  # torch enables peer access for a copy
    return True

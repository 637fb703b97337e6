"""`two_devices` and `assert_device_safe`: choose a mode, set it up, and take it down again."""

import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from devguard.testing import hooks, watch
from devguard.testing.labels import tensors_in
from devguard.testing.standin import phantom, simulated

R = TypeVar("R")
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
    with hooks.Patches() as patches:
        pair = _blocks[0] if _blocks else _set_up(patches)
        with block(pair.current, pair.other, pair.mode, peer_access) as devices:
            yield devices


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
    watch.install(patches)
    second = (first + 1) % max(count, 2)
    return Devices(torch.device("cuda", first), torch.device("cuda", second), mode, False)


@contextmanager
def block(
    current: torch.device, other: torch.device, mode: Mode, peer_access: bool
) -> Iterator[Devices]:
    with _checked(current, other, peer_access):
        _blocks.append(Devices(current, other, mode, _connect(current, other)))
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
    with torch.cuda.device(current), watch.checked((current.index, other.index), peer_access):
        yield


def _connect(first: torch.device, second: torch.device) -> bool:
    ways = ((first, second), (second, first))
    if not all(torch.cuda.can_device_access_peer(*way) for way in ways):
        return False
    for source, destination in ways:
        torch.zeros(1, device=source).to(destination)  # torch enables peer access for a copy
    return True


def _own_block() -> AbstractContextManager[Devices]:
    outer = innermost()
    if outer is None:
        return two_devices()
    current = torch.device("cuda", torch.cuda.current_device())
    other = outer.current if current == outer.other else outer.other
    return block(current, other, outer.mode, outer.peer_access)


def assert_device_safe(fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call `fn` with its tensor arguments on the device that is not current; return its result.

    Tensors inside lists, tuples and dicts are moved too. Gradients flow back to the originals.
    """
    with _own_block() as devices:
        copies: dict[int, torch.Tensor] = {}

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in copies:  # a tensor passed twice stays one tensor
                copies[id(tensor)] = copy = tensor.to(devices.other)
                if copy.requires_grad:
                    copy.retain_grad()
            return copies[id(tensor)]

        args, kwargs = hooks.MAP_TENSORS(torch.Tensor, move, (args, kwargs))
        result = fn(*args, **kwargs)
    if devices.mode == "simulated" and innermost() is None:
        _simulate_backward_later(result)
    return result


def _simulate_backward_later(result: object) -> None:
    """Without a GPU, the kernels of `result.backward()` need a block of their own to run in."""
    pending, seen = [tensor.grad_fn for tensor in tensors_in(result)], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
        if isinstance(node, hooks.BACKWARD_NODE.value):
            for name in hooks.BACKWARD_METHODS:
                setattr(node, name, functools.partial(_backward_in_block, weakref.ref(node), name))


def _backward_in_block(reference: Callable[[], Any], method: str, *gradients: Any) -> Any:
    node = reference()
    with _own_block() as devices:
        moved = hooks.MAP_TENSORS(torch.Tensor, lambda tensor: tensor.to(devices.other), gradients)
        return getattr(type(node), method)(node, *moved)

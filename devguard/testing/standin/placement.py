"""Where the stand-ins' tensors really are, and which of them may meet in one operator."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from devguard.testing import hooks
from devguard.testing.errors import DeviceSafetyError
from devguard.testing.frames import user_site
from devguard.testing.labels import HOST, UNDECIDED, plain_label_of, set_label

CPU = torch.device("cpu")
_SIMULATED = [CPU]

# The real device behind the stand-ins. Empty outside a block, where a thread that was started
# inside one may still have their modes.
memory: list[torch.device] = []

# Operators whose tensors may be on two GPUs, and those that also take some from the host.
_ACROSS_GPUS = ("aten::copy_", "aten::set_", "aten::_foreach", "aten::is_", "aten::_has_")
_INDEXING = frozenset(
    f"aten::{name}"
    for name in ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index")
)
_WITH_HOST_TENSORS = (
    "aten::_unsafe_index_put",
    "aten::_pack_padded_sequence",
    "aten::_ctc_loss",
    "aten::_nested_",
    "aten::resize_as_",
)


class _Request(threading.local):
    index: int | None = None


_request = _Request()
_traced_on: list[int] = []


def is_simulated() -> bool:
    return memory == _SIMULATED


def real_device(index: int) -> torch.device:
    return CPU if index == HOST else memory[0]


def requested() -> int | None:
    """The device that Python code asked for, in the call that torch's C++ is now serving."""
    return _request.index


@contextmanager
def request(index: int | None) -> Iterator[None]:
    earlier, _request.index = _request.index, index
    try:
        yield
    finally:
        _request.index = earlier


def tracing_on() -> int | None:
    return _traced_on[-1] if _traced_on else None


@contextmanager
def traced_on(index: int) -> Iterator[None]:
    """For torch's tracers, which must see the real device, and whose tensors lose their labels.

    Meanwhile other code is told that a tensor with no label is on `index`.
    """
    _traced_on.append(index)
    try:
        yield
    finally:
        _traced_on.pop()


def gpus_among(labels: Iterable[int | None]) -> list[int]:
    return [label for label in dict.fromkeys(labels) if label is not None and label >= 0]


def adopt(tensors: Iterable[Tensor], index: int) -> None:
    """Label what torch allocated in C++, where it sees only the real device."""
    with hooks.NO_FUNCTION_MODES():
        for tensor in tensors:
            adopt_plain(tensor, index)


def adopt_plain(tensor: Tensor, index: int) -> None:
    """The same for one tensor, where function modes are off."""
    if plain_label_of(tensor) in (None, UNDECIDED) and tensor.device == memory[0]:
        set_label(tensor, index)


def may_span_gpus(operator: Any) -> bool:
    return bool(operator.name().startswith(_ACROSS_GPUS))


def _takes_host_tensors(name: str) -> bool:
    return name in _INDEXING or name.startswith(_WITH_HOST_TENSORS)


def refuse_mixing(operator: Any, inputs: list[Tensor], labels: list[int | None]) -> None:
    """Raise as torch does for a built-in operator that is given tensors of two devices."""
    devices = [f"cuda:{index}" for index in gpus_among(labels)]
    if is_simulated():  # beside a real GPU, torch sees host tensors for itself
        name = operator.name().partition(".")[0]
        for position, (tensor, label) in enumerate(zip(inputs, labels, strict=True)):
            if label == UNDECIDED or (label is not None and label >= 0):
                continue
            is_indexed = position == 0 and name in _INDEXING
            with hooks.NO_FUNCTION_MODES():
                # A host tensor with no dimensions is a number.
                is_data = tensor.is_cpu and tensor.dim() > 0 and tensor.layout == torch.strided
            if is_data and (is_indexed or not _takes_host_tensors(name)):
                devices.append("cpu")
    if len(devices) > 1:
        problem = (
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{devices[0]} and {devices[1]}, in {operator.name()}"
        )
        # With two GPUs it is a fault that one GPU hides, which even a dry run must fail for.
        if devices[1] != "cpu":
            raise DeviceSafetyError.at(user_site(), problem)
        raise RuntimeError(problem)

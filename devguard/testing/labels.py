"""Which device a tensor appears to be on.

A stand-in device has no memory of its own, so its tensors carry its index as a label. The label
is on the storage, which views share.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from devguard.testing import hooks

HOST = -1
PINNED = -2  # host memory that a kernel may address
UNDECIDED = -3  # made in C++, where a simulated GPU and the host have the same name
_LABEL = "_devguard_label"
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.Size})
_no_function_modes = hooks.NO_FUNCTION_MODES.value  # every operator comes this way several times


@contextmanager
def unobserved() -> Iterator[None]:
    """Let torch calls see tensors as they really are."""
    with hooks.NO_FUNCTION_MODES(), hooks.NO_DISPATCH_MODES():
        yield


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with _no_function_modes():
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # functorch's wrappers have none, nor have sparse tensors
            pass
    if tensor.layout not in _SPARSE:
        return None
    with unobserved(), torch.no_grad():
        values = tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()
        return values.untyped_storage()


def label_of(tensor: torch.Tensor) -> int | None:
    return getattr(storage_of(tensor), _LABEL, None)


def plain_label_of(tensor: torch.Tensor) -> int | None:
    """The same in half the time, where function modes are off."""
    try:
        return getattr(tensor.untyped_storage(), _LABEL, None)
    except RuntimeError:
        return label_of(tensor)


def set_label(tensor: torch.Tensor, label: int) -> torch.Tensor:
    storage = storage_of(tensor)
    if storage is not None:
        label_storage(storage, label)
    return tensor


def storage_label(storage: object) -> int | None:
    return getattr(storage, _LABEL, None)


def label_storage(storage: torch.UntypedStorage, label: int) -> torch.UntypedStorage:
    setattr(storage, _LABEL, label)
    return storage


def index_of(tensor: torch.Tensor) -> int:
    """The index of the tensor's GPU, real or not, or `HOST`."""
    with _no_function_modes():
        label = plain_label_of(tensor)
        if label is not None:
            return max(label, HOST)
        return tensor.get_device() if tensor.is_cuda else HOST


def device_of(tensor: torch.Tensor) -> torch.device:
    index = index_of(tensor)
    with _no_function_modes():
        return tensor.device if index == HOST else _gpu(index)


@functools.cache
def _gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def tensors_in(value: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _collect((value,), found)
    return found


def _collect(values: Iterable[object], found: list[torch.Tensor]) -> None:
    for value in values:
        if type(value) in _SCALARS:
            continue
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            _collect(value, found)
        elif isinstance(value, dict):
            _collect(value.values(), found)
        # Triton's TensorDescriptor and TensorWrapper
        elif isinstance(base := getattr(value, "base", None), torch.Tensor):
            found.append(base)
        # Triton takes any object with a `data_ptr`, and libraries wrap their tensors in such.
        elif hasattr(value, "data_ptr"):
            found += [part for part in _attributes(value) if isinstance(part, torch.Tensor)][:1]


def _attributes(value: object) -> list[object]:
    names = (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ()))
    return [getattr(value, name, None) for name in names]

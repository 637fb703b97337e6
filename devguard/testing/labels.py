"""Which device a tensor appears to be on.

A stand-in device has no memory of its own, so its tensors carry its index as a label. The label
is on the storage, which views share.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from devguard.testing import hooks

HOST = -1
PINNED = -2  # host memory that a kernel may address


@contextmanager
def unobserved() -> Iterator[None]:
    """Let torch calls see tensors as they really are."""
    with hooks.NO_FUNCTION_MODES(), hooks.NO_DISPATCH_MODES():
        yield


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with hooks.NO_FUNCTION_MODES():
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # sparse tensors and functorch's wrappers have none
            return None


def label_of(tensor: torch.Tensor) -> int | None:
    return getattr(storage_of(tensor), "_devguard_label", None)


def set_label(tensor: torch.Tensor, label: int) -> torch.Tensor:
    storage = storage_of(tensor)
    if storage is not None:
        vars(storage)["_devguard_label"] = label
    return tensor


def index_of(tensor: torch.Tensor) -> int:
    """The index of the tensor's GPU, real or not, or `HOST`."""
    label = label_of(tensor)
    if label is not None:
        return max(label, HOST)
    with hooks.NO_FUNCTION_MODES():
        return tensor.get_device() if tensor.is_cuda else HOST


def device_of(tensor: torch.Tensor) -> torch.device:
    index = index_of(tensor)
    with hooks.NO_FUNCTION_MODES():
        return tensor.device if index == HOST else torch.device("cuda", index)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    # Triton's TensorDescriptor and TensorWrapper
    elif isinstance(base := getattr(value, "base", None), torch.Tensor):
        yield base

"""Copies between devices that torch makes in C++: DataParallel's, and those of `torch.load`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.cuda.nccl
from torch import Tensor, UntypedStorage

from devguard.testing import hooks
from devguard.testing.labels import HOST, label_storage, storage_label, unobserved
from devguard.testing.standin import current, placement


def install(patches: hooks.Patches) -> None:
    patches.replace(hooks.SCATTER, _scatter)
    patches.replace(hooks.GATHER, _gather)
    patches.replace(hooks.BROADCAST, lambda tensor, devices: [tensor.to(i) for i in devices])
    patches.replace(hooks.BROADCAST_MANY, _broadcast_many)
    patches.set(torch.cuda.nccl, "is_available", lambda tensors: False)
    locations = hooks.STORAGE_LOCATIONS.value
    locations.insert(0, entry := (0, _location_of, _restore))
    patches.callback(locations.remove, entry)


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: list[int] | None, dim: int, streams: object
) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else torch.split(tensor, sizes, dim)
    return [chunk.to(index) for chunk, index in zip(chunks, devices, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    device = "cpu" if destination == HOST else f"cuda:{current.index_for(destination)}"
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _broadcast_many(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    return [[tensor.to(index) for tensor in tensors] for index in devices]


def _location_of(storage: Any) -> str | None:
    label = storage_label(storage)
    return None if label is None or label < 0 else f"cuda:{label}"


def _restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    if location.partition(":")[0] != "cuda":
        return None
    index = current.index_for(location)
    with unobserved():
        copy = UntypedStorage(storage.nbytes(), device=placement.memory[0])  # type: ignore[no-untyped-call]
        copy.copy_(storage)
    return label_storage(copy, index)

"""Makes `torch.cuda` report two devices, each with a current stream, and switch between them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from devguard.testing import hooks
from devguard.testing.calls import as_device
from devguard.testing.labels import HOST, index_of, tensors_in

COUNT = 2
DEFAULT_STREAM = 0
CUDA_TYPE = 1  # c10::DeviceType::CUDA


def index_for(device: torch.device | str | int | None) -> int:
    """The index of a GPU, where one that names none means the current one."""
    index = None if device is None else as_device(device).index
    return int(hooks.GET_DEVICE()) if index is None else valid(index)


def valid(index: int) -> int:
    if index >= COUNT:
        raise RuntimeError(f"invalid device ordinal: two_devices() has no cuda:{index}")
    return index


class Selection(threading.local):
    """As in CUDA, every thread starts on device 0 and on the default streams."""

    def __init__(self) -> None:
        self.device = 0
        self.streams = [DEFAULT_STREAM] * COUNT

    def exchange(self, index: int) -> int:
        if index < 0:
            return -1
        earlier, self.device = self.device, valid(index)
        return earlier


_selections: list[Selection] = []


@contextmanager
def selected_by_torch(index: int) -> Iterator[None]:
    """A guard such as torch's C++ has, of which Python's hooks hear nothing."""
    selection = _selections[-1]
    earlier = selection.exchange(index)
    try:
        yield
    finally:
        selection.exchange(earlier)


def guard_like_torchs(value: object) -> AbstractContextManager[None]:
    """The same, for the first tensor in `value` that is on a GPU."""
    gpus = (index for index in map(index_of, tensors_in(value)) if index != HOST)
    index = next(gpus, None)
    return nullcontext() if index is None else selected_by_torch(index)


def install(
    patches: hooks.Patches, first_stream: int, on_set_stream: Callable[[int], None]
) -> None:
    _selections.append(selection := Selection())
    patches.callback(_selections.pop)
    selection.streams[0] = first_stream

    def set_stream(stream_id: int, device_index: int, device_type: int) -> None:
        selection.exchange(device_index)
        selection.streams[device_index] = stream_id
        on_set_stream(stream_id)

    replacements: dict[hooks.Hook, Any] = {
        hooks.INITIALIZED: True,
        hooks.CACHED_DEVICE_COUNT: COUNT,
        hooks.DEVICE_COUNT: lambda: COUNT,
        hooks.CAN_ACCESS_PEER: lambda device, peer: device != peer,
        hooks.GET_DEVICE: lambda: selection.device,
        hooks.SET_DEVICE: selection.exchange,
        hooks.ENTER_DEVICE: selection.exchange,
        hooks.LEAVE_DEVICE: selection.exchange,
        hooks.GET_STREAM: lambda index: (selection.streams[valid(index)], index, CUDA_TYPE),
        hooks.GET_DEFAULT_STREAM: lambda index: (DEFAULT_STREAM, valid(index), CUDA_TYPE),
        hooks.GET_RAW_STREAM: lambda index: torch.cuda.current_stream(index).cuda_stream,
        hooks.SET_STREAM: set_stream,
        hooks.ACCELERATOR: lambda: torch.device("cuda"),
        hooks.ACCELERATOR_GET_DEVICE: lambda: selection.device,
        hooks.ACCELERATOR_SET_DEVICE: selection.exchange,
        hooks.ACCELERATOR_ENTER_DEVICE: selection.exchange,
        hooks.ACCELERATOR_LEAVE_DEVICE: selection.exchange,
        hooks.ACCELERATOR_GET_STREAM: torch.cuda.current_stream,
        hooks.ACCELERATOR_SET_STREAM: torch.cuda.set_stream,
        hooks.ACCELERATOR_SYNCHRONIZE: torch.cuda.synchronize,
    }
    for hook, value in replacements.items():
        patches.replace(hook, value)
    # torch implements `with stream:` in C++, out of reach of the hooks above.
    patches.set(torch.cuda.Stream, "__enter__", _enter_stream)
    patches.set(torch.cuda.Stream, "__exit__", _exit_stream)


def _enter_stream(stream: Any) -> Any:
    # Like torch, do not even switch the device if the stream is already current on its own.
    already_current = stream == torch.cuda.current_stream(stream.device)
    context = torch.cuda.stream(None if already_current else stream)
    context.__enter__()  # type: ignore[no-untyped-call]
    vars(stream).setdefault("entered", []).append(context)
    return stream


def _exit_stream(stream: Any, *error: Any) -> None:
    stream.entered.pop().__exit__(*error)

"""One real GPU that answers to both cuda:0 and cuda:1. Kernels are compiled and run for real."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from devguard.testing import hooks
from devguard.testing.standin import current, tensors, transfers

_REAL = 0
_TAKE_AN_INDEX = (
    hooks.DEVICE_PROPERTIES,
    hooks.MEMORY_STATS,
    hooks.RESET_PEAK_MEMORY,
    hooks.RESET_TOTAL_MEMORY,
    hooks.ACCELERATOR_MEMORY_STATS,
    hooks.ACCELERATOR_RESET_PEAK_MEMORY,
)


def install(patches: hooks.Patches) -> None:
    driver = triton.runtime.driver.active  # created on first use, so ask before anything changes
    _share_streams(patches, driver)
    tensors.install(patches, torch.device("cuda", _REAL))
    transfers.install(patches)

    for hook in _TAKE_AN_INDEX:
        patches.wrap(hook, lambda original, index: original(_REAL))
    memory_info = torch.cuda.mem_get_info
    patches.set(torch.cuda, "mem_get_info", lambda device=None: memory_info(_REAL))
    patches.set(torch.cuda, "default_generators", torch.cuda.default_generators * current.COUNT)

    # Triton still sees two indices, so it keeps two caches, as it does on two GPUs.
    properties, load = driver.utils.get_device_properties, driver.utils.load_binary
    patches.set(driver.utils, "get_device_properties", lambda index: properties(_REAL))
    patches.set(driver.utils, "load_binary", lambda *args: load(*args[:-1], _REAL))


def _share_streams(patches: hooks.Patches, driver: Any) -> None:
    """All work goes to the stream that was set last, which first waits for the one before it.

    One GPU has one current stream where two have two. Keeping everything in program order gives
    right numbers all the same.
    """
    stream_class: Any = torch.cuda.Stream
    new_stream, equal = stream_class.__new__, stream_class.__eq__
    get_real, get_real_handle = hooks.GET_STREAM.value, hooks.GET_RAW_STREAM.value
    set_real = hooks.SET_STREAM.value

    def real_stream(stream_id: int) -> Any:
        ids = {"stream_id": stream_id, "device_index": _REAL, "device_type": current.CUDA_TYPE}
        return new_stream(stream_class, **ids)

    def follow(stream_id: int) -> None:
        earlier = get_real(_REAL)[0]
        if stream_id != earlier and not torch.cuda.is_current_stream_capturing():
            real_stream(stream_id).wait_stream(real_stream(earlier))
        set_real(stream_id=stream_id, device_index=_REAL, device_type=current.CUDA_TYPE)

    def new(cls: type, device: Any = None, priority: int = 0, **kwargs: Any) -> Any:
        if "stream_id" in kwargs:
            index, stream = kwargs["device_index"], real_stream(kwargs["stream_id"])
        else:
            index, stream = current.index_for(device), new_stream(cls, priority=priority, **kwargs)
        stream.devguard_index = index
        return stream

    def index_of(stream: Any) -> int:
        return getattr(stream, "devguard_index", _REAL)

    def on_real_stream(launch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda launcher, x, y, z, stream, *rest: launch(
            launcher, x, y, z, get_real_handle(_REAL), *rest
        )

    first = get_real(_REAL)[0]
    patches.callback(follow, first)
    patches.set(stream_class, "__new__", staticmethod(new))
    patches.set(stream_class, "__eq__", lambda a, b: equal(a, b) and index_of(a) == index_of(b))
    patches.set(stream_class, "__ne__", object.__ne__)  # the opposite of `__eq__`
    patches.set(stream_class, "device_index", property(index_of))
    patches.set(stream_class, "device", property(lambda s: torch.device("cuda", index_of(s))))
    current.install(patches, first, follow)
    patches.set(driver, "get_current_stream", hooks.GET_RAW_STREAM)
    patches.set(driver.launcher_cls, "__call__", on_real_stream(driver.launcher_cls.__call__))

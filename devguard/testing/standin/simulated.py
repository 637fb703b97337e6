"""Two H100s on a machine with no GPU. Tensors are in host memory and kernels are interpreted."""

import copy
import warnings
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.testing import do_bench

from devguard.testing import hooks
from devguard.testing.frames import user_site
from devguard.testing.interpreter import floats, launch
from devguard.testing.labels import HOST, PINNED, UNDECIDED, index_of, label_of, tensors_in
from devguard.testing.standin import (
    cuda_only,
    current,
    generators,
    placement,
    streams,
    tensors,
    transfers,
)

_H100 = SimpleNamespace(
    name="NVIDIA H100 (simulated)",
    major=9,
    minor=0,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
    warp_size=32,
)
_TARGET = GPUTarget("cuda", 10 * _H100.major + _H100.minor, _H100.warp_size)
_LIMITS = {
    "max_shared_mem": _H100.shared_memory_per_block_optin,
    "max_num_regs": _H100.regs_per_multiprocessor,
    "multiprocessor_count": _H100.multi_processor_count,
    "warpSize": _H100.warp_size,
}
_DRIVER = SimpleNamespace(
    get_current_device=torch.cuda.current_device,
    set_current_device=torch.cuda.set_device,
    get_current_stream=hooks.GET_RAW_STREAM,
    get_current_target=lambda: _TARGET,
    get_device_capability=torch.cuda.get_device_capability,
    get_device_interface=lambda: torch.cuda,
    get_active_torch_device=lambda: torch.device("cuda", torch.cuda.current_device()),
    get_benchmarker=lambda: do_bench,
    get_empty_cache_for_benchmark=lambda: None,
    clear_cache=lambda cache: None,
    utils=SimpleNamespace(get_device_properties=lambda index: dict(_LIMITS)),
)
_NOTHING_TO_DO = (
    hooks.SYNCHRONIZE,
    hooks.EMPTY_CACHE,
    hooks.RESET_PEAK_MEMORY,
    hooks.RESET_TOTAL_MEMORY,
    hooks.COLLECT_SHARED_MEMORY,
    hooks.ACCELERATOR_RESET_PEAK_MEMORY,
)


def install(patches: hooks.Patches) -> None:
    patches.set(torch.cuda, "Stream", streams.Stream)
    patches.set(torch.cuda, "Event", streams.Event)
    patches.set(torch.Tensor, "record_stream", lambda tensor, stream: None)
    current.install(patches, current.DEFAULT_STREAM, lambda stream_id: None)
    tensors.install(patches, torch.device("cpu"))
    for part in (transfers, cuda_only, generators, floats):
        part.install(patches)

    patches.replace(hooks.DEVICE_PROPERTIES, lambda index: _H100)
    patches.replace(hooks.IS_CAPTURING, lambda: False)
    patches.replace(hooks.MEMORY_STATS, lambda index: {})
    patches.replace(hooks.ACCELERATOR_HAS_MEMORY, lambda: False)
    for hook in _NOTHING_TO_DO:
        patches.replace(hook, lambda *index: None)
    patches.set(torch.cuda, "mem_get_info", lambda device=None: (_H100.total_memory,) * 2)

    # Triton's own launch path, caches and autotuner stay. Only compiling and loading go.
    patches.replace(hooks.ACTIVE_DRIVER, copy.copy(_DRIVER))
    patches.replace(hooks.COMPILE, _skip_compiling)
    patches.replace(hooks.LOAD, _load)
    patches.replace(hooks.INTERPRETED_LAUNCH, launch.as_if_compiled)
    # Timings would mean nothing, so the first configuration wins and is not saved to disk.
    patches.replace(hooks.TIME_CONFIG, lambda *args, **kwargs: [1.0, 1.0, 1.0])
    patches.replace(hooks.TUNING_DISK_CACHE, lambda tuner, key, configs, tune: tune())


class _Uncompiled(CompiledKernel):  # type: ignore[misc]
    """What a launch or a warm-up returns. Like the real thing, it belongs to one device."""

    def __init__(self, source: ASTSource, options: Any) -> None:
        self.src, self.name = source, source.name
        self.metadata = SimpleNamespace(**vars(options), name=self.name, shared=0, target=_TARGET)
        self.__dict__.update(hooks.NOT_LOADED, packed_metadata=None)

    @property
    def hash(self) -> str:
        return str(self.src.hash())


def _skip_compiling(
    function: Any, key: Any, signature: Any, device: int, constants: Any, options: Any, *rest: Any
) -> _Uncompiled:
    kernel = _Uncompiled(ASTSource(function, signature, constants), options)
    function.device_caches[device][0][key] = kernel
    return kernel


def _load(kernel: Any) -> None:
    def launcher(*args: Any) -> None:
        _refuse_host_tensors(kernel.name, args[hooks.KERNEL_ARGUMENTS])
        launch.interpret(kernel.src, args[:3], args[hooks.KERNEL_ARGUMENTS])

    if kernel.module is None:
        kernel.module = kernel.function = id(kernel)
        kernel.n_regs, kernel.n_spills, kernel.n_max_threads = 32, 0, _H100.max_threads_per_block
        kernel._run = launcher


def _refuse_host_tensors(name: str, args: tuple[Any, ...]) -> None:
    if placement.tracing_on() is not None:
        return
    with hooks.NO_FUNCTION_MODES():
        given = [t for t in tensors_in(args) if t.data_ptr()]
    given = [tensor for tensor in given if label_of(tensor) not in (PINNED, UNDECIDED)]
    on_host = [index_of(tensor) == HOST for tensor in given]
    if given and all(on_host):
        message = f"{name} was launched with CPU tensors only, so no device was checked"
        warnings.warn_explicit(message, UserWarning, *user_site()[:2])
    elif any(on_host):
        raise ValueError(f"Pointer argument of {name} cannot be accessed from Triton (cpu tensor?)")

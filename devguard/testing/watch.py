"""Sees every launch and every switch of device. This is the same on real GPUs and stand-ins."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch

from devguard.testing import hooks, scopes
from devguard.testing.errors import DeviceSafetyError
from devguard.testing.frames import user_site
from devguard.testing.labels import HOST, index_of, tensors_in, unobserved

__tracebackhide__ = True  # pytest then ends a traceback at the launch

# With what each adds to the number of guards that are open.
_SWITCHES = {
    hooks.SET_DEVICE: 0,
    hooks.ENTER_DEVICE: 1,
    hooks.LEAVE_DEVICE: -1,
    hooks.SET_STREAM: 0,
    hooks.ACCELERATOR_SET_DEVICE: 0,
    hooks.ACCELERATOR_ENTER_DEVICE: 1,
    hooks.ACCELERATOR_LEAVE_DEVICE: -1,
    hooks.ACCELERATOR_SET_STREAM: 0,
}
_stream_owners: dict[int, int] = {}  # the device of each stream handle that was read


def install(patches: hooks.Patches) -> None:
    launcher_of = hooks.LAUNCHER.value.fget

    def checked_launcher(kernel: Any) -> Callable[..., Any]:
        launcher_of(kernel)  # loads the kernel
        return functools.partial(_launch, kernel, launcher_of)

    handle_of = inspect.getattr_static(torch.cuda.Stream, "cuda_stream").__get__

    def noted_handle(stream: Any) -> Any:
        if handle := handle_of(stream):  # the default streams' handle, 0, names no device
            _stream_owners[handle] = stream.device_index
        return handle

    patches.set(torch.cuda.Stream, "cuda_stream", property(noted_handle))
    patches.callback(_stream_owners.clear)
    patches.replace(hooks.LAUNCHER, property(checked_launcher))
    patches.wrap(hooks.LOAD, _load)
    patches.wrap(hooks.INTERPRETED_LAUNCH, _interpreted_launch)
    # Tuning repeats a launch hundreds of times. The one that follows it speaks for them all.
    patches.replace(hooks.TIME_CONFIG, scopes.unjudged_thread()(hooks.TIME_CONFIG.value))
    patches.wrap(hooks.CAN_ACCESS_PEER, _can_access_peer)
    for hook, depth in _SWITCHES.items():
        patches.wrap(hook, functools.partial(_switch, depth))


def _can_access_peer(hardware: Callable[[int, int], bool], device: int, peer: int) -> bool:
    scope = scopes.innermost()
    return (scope is None or scope.peer_access) and hardware(device, peer)


def _switch(depth: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    thread = threading.get_ident()  # each has a current device of its own
    before = [(scope, scope.selection()) for scope in scopes.judging() if scope.thread == thread]
    result = scopes.call_unjudged(original, args, kwargs)  # one way to switch can call another
    if args != (-1,):  # a guard that does nothing
        for scope, earlier in before:
            scope.switched(earlier, scope.selection(), depth)
    return result


def _load(original: Callable[[Any], None], kernel: Any) -> None:
    if kernel.module is None:
        kernel.devguard_device = hooks.GET_DEVICE()
    original(kernel)


def _loaded_on(kernel: Any, usual: int) -> int:
    if not hasattr(kernel, "devguard_device"):
        # Loaded before the block. Its function's caches say where; else assume the usual place.
        caches = getattr(getattr(kernel.src, "fn", None), "device_caches", {})
        holders = (index for index, cache in caches.items() if kernel in cache[0].values())
        kernel.devguard_device = next(holders, usual)
    return int(kernel.devguard_device)


def _launch(kernel: Any, launcher_of: Callable[[Any], Any], *args: Any) -> Any:
    scope = scopes.innermost()
    if scope is not None:  # a launcher can be kept for longer than the block
        devices = _devices_of(args[hooks.KERNEL_ARGUMENTS])
        problem = _misplaced(kernel.name, devices) or _foreign_handle(
            kernel, _loaded_on(kernel, min(scope.devices)), args[hooks.STREAM_ARGUMENT]
        )
        _judge(kernel.name, devices, problem)
        if problem:
            return _launch_where_it_belongs(kernel, launcher_of, args, devices)
    return launcher_of(kernel)(*args)


def _interpreted_launch(original: Any, kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
    """With TRITON_INTERPRET=1 set, kernels are never compiled and take this way."""
    if not warmup:
        name, devices = kernel.fn.__name__, _devices_of((args, kwargs))
        _judge(name, devices, _misplaced(name, devices))
    with unobserved():
        return original(kernel, *args, warmup=warmup, **kwargs)


def _devices_of(args: object) -> tuple[int, ...]:
    with hooks.NO_FUNCTION_MODES():
        # Triton takes a null pointer, which is what an empty placeholder has, from any device.
        indices = dict.fromkeys(index_of(t) for t in tensors_in(args) if t.data_ptr())
    return tuple(index for index in indices if index != HOST)


def _judge(name: str, devices: tuple[int, ...], problem: str | None) -> None:
    if judges := scopes.judging():
        fault = DeviceSafetyError.at(user_site(), problem) if problem else None
        judges[-1].launched(scopes.Launch(name, devices, fault))


def _misplaced(name: str, devices: tuple[int, ...]) -> str | None:
    current = hooks.GET_DEVICE()
    if devices and current not in devices:
        return (
            f"{name} was launched while cuda:{current} was current, but its tensors are on "
            f"cuda:{devices[0]}. Launch it inside `with device_context(tensor):`."
        )
    for other in devices:
        if other != current and not torch.cuda.can_device_access_peer(current, other):
            return (
                f"{name} was launched on cuda:{current} with tensors on both cuda:{current} and "
                f"cuda:{other}, which needs peer access, and there is none. Allocate on the "
                "input's device and launch inside `with device_context(tensor):`; if the kernel "
                "is meant to reach across, test it with `peer_access=True`."
            )
    return None


def _foreign_handle(kernel: Any, home: int, stream: int) -> str | None:
    current = hooks.GET_DEVICE()
    if home != current:
        return (
            f"the compiled kernel {kernel.name} was loaded on cuda:{home} and reused on "
            f"cuda:{current}. Keep one compiled kernel for each device."
        )
    owner = _stream_owners.get(stream, current)
    if owner != current and stream != hooks.GET_RAW_STREAM(current):
        return (
            f"{kernel.name} was launched on cuda:{current} with a stream of cuda:{owner}. "
            "Read the stream inside the guard."
        )
    return None


def _launch_where_it_belongs(
    kernel: Any, launcher_of: Callable[[Any], Any], args: tuple[Any, ...], devices: tuple[int, ...]
) -> None:
    """Do what a faulty launch meant to do, so that the test can go on to its next fault."""
    index = devices[0] if devices else hooks.GET_DEVICE()
    with scopes.unjudged_thread(), torch.cuda.device(index):
        stream = torch.cuda.current_stream(index)
        others = [torch.cuda.current_stream(other) for other in devices[1:]]
        for other in others:
            # torch enables peer access for a copy, where the hardware has it.
            torch.zeros(1, device=stream.device).to(other.device)
            stream.wait_stream(other)
        twin = _loaded_here(kernel, index)
        launcher = launcher_of(twin)
        launcher(*args[:3], stream.cuda_stream, twin.function, *args[hooks.AFTER_FUNCTION])
        for other in others:
            other.wait_stream(stream)


def _loaded_here(kernel: Any, index: int) -> Any:
    if getattr(kernel, "devguard_device", None) == index:
        return kernel
    twins = vars(kernel).setdefault("devguard_twins", {})
    if index not in twins:
        twins[index] = copy.copy(kernel)
        vars(twins[index]).update(hooks.NOT_LOADED, devguard_twins={})
    return twins[index]

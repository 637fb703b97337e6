"""The checks. They are the same code on real GPUs and on the stand-ins."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from devguard.testing import hooks
from devguard.testing.errors import DeviceSafetyError, Site, user_frames, user_site, was_swallowed
from devguard.testing.labels import HOST, index_of, tensors_in, unobserved

__tracebackhide__ = True  # pytest then ends a traceback at the launch

_SWITCHES = (
    hooks.SET_DEVICE,
    hooks.ENTER_DEVICE,
    hooks.SET_STREAM,
    hooks.ACCELERATOR_SET_DEVICE,
    hooks.ACCELERATOR_ENTER_DEVICE,
    hooks.ACCELERATOR_SET_STREAM,
)


class Scope:
    """A stretch of code that must launch safely and leave the device and streams as they were."""

    def __init__(self, devices: tuple[int, int], peer_access: bool) -> None:
        self.devices, self.peer_access = devices, peer_access
        self.opener, self.opened_at = next(user_frames(), None), user_site()
        self.streams = [torch.cuda.current_stream(index) for index in devices]
        self.start = self.selection()
        self.changed_at: dict[int | None, Site] = {}
        self.raised: list[DeviceSafetyError] = []
        self.last_kernel: str | None = None

    def selection(self) -> dict[int | None, int]:
        """Each device's current stream, and under `None` the current device."""
        return {
            part: hooks.GET_DEVICE() if part is None else hooks.GET_STREAM(part)[0]
            for part in (*self.devices, None)
        }

    def fail(self, problem: str) -> None:
        self.raised.append(DeviceSafetyError(problem, *user_site()))
        raise self.raised[-1]

    def leak(self) -> DeviceSafetyError | None:
        now = self.selection()
        changed = [part for part in now if now[part] != self.start[part]]
        if not changed:
            return None
        before, after = self.start[None], now[None]
        if changed[0] is None:
            problem = f"the current device was changed from cuda:{before} to cuda:{after}"
        else:
            problem = f"the current stream of cuda:{changed[0]} was changed"
        problem += " and not restored"
        if changed[0] is not None and before != changed[0]:
            problem += f"; the caller is on cuda:{before}"
        if self.last_kernel:
            problem += f" (last kernel launched: {self.last_kernel})"
        return DeviceSafetyError(problem, *self.changed_at.get(changed[0], self.opened_at))

    def restore(self) -> None:
        for stream in self.streams:
            torch.cuda.set_stream(stream)
        torch.cuda.set_device(self.start[None])


_scopes: list[Scope] = []
_stream_owners: dict[int, int] = {}  # the device of each stream handle that was read


@contextmanager
def checked(devices: tuple[int, int], peer_access: bool) -> Iterator[None]:
    scope = Scope(devices, peer_access)

    def swallowed() -> DeviceSafetyError | None:
        return next((error for error in scope.raised if was_swallowed(error, scope.opener)), None)

    _scopes.append(scope)
    try:
        yield
    except DeviceSafetyError:
        raise
    except Exception as consequence:
        if fault := swallowed():
            raise fault from consequence
        raise
    else:
        if fault := swallowed() or scope.leak():
            raise fault
    finally:
        _scopes.pop()
        scope.restore()


def install(patches: hooks.Patches) -> None:
    launcher_of = hooks.LAUNCHER.value.fget

    def checked_launcher(kernel: Any) -> Callable[..., Any]:
        return functools.partial(_launch, kernel, launcher_of(kernel))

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
    patches.wrap(hooks.CAN_ACCESS_PEER, _can_access_peer)
    for hook in _SWITCHES:
        patches.wrap(hook, _switch)


def _can_access_peer(hardware: Callable[[int, int], bool], device: int, peer: int) -> bool:
    return (not _scopes or _scopes[-1].peer_access) and hardware(device, peer)


def _switch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = [(scope, scope.selection()) for scope in _scopes]
    result = original(*args, **kwargs)
    for scope, earlier in before:
        for part, value in scope.selection().items():
            if earlier[part] == scope.start[part] != value:
                scope.changed_at[part] = user_site()
    return result


def _load(original: Callable[[Any], None], kernel: Any) -> None:
    if kernel.module is None:
        kernel.devguard_device = torch.cuda.current_device()
    original(kernel)


def _loaded_on(kernel: Any) -> int:
    if not hasattr(kernel, "devguard_device"):
        # Loaded before the block. Its function's caches say where; else assume the usual place.
        caches = getattr(getattr(kernel.src, "fn", None), "device_caches", {})
        holders = (index for index, cache in caches.items() if kernel in cache[0].values())
        kernel.devguard_device = next(holders, _scopes[0].devices[0])
    return int(kernel.devguard_device)


def _launch(kernel: Any, launcher: Callable[..., Any], *args: Any) -> Any:
    if _scopes:  # a launcher can be kept for longer than the block
        _check_tensors(kernel.name, args)
        _check_handles(kernel, args[hooks.STREAM_ARGUMENT])
    return launcher(*args)


def _interpreted_launch(original: Any, kernel: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
    """With TRITON_INTERPRET=1 set, kernels are never compiled and take this way."""
    if not warmup:
        _check_tensors(kernel.fn.__name__, (args, kwargs))
    with unobserved():
        return original(kernel, *args, warmup=warmup, **kwargs)


def _check_tensors(name: str, args: object) -> None:
    for scope in _scopes:
        scope.last_kernel = name
    current = torch.cuda.current_device()
    # Triton takes a null pointer, which is what an empty placeholder has, from any device.
    used = {index_of(tensor) for tensor in tensors_in(args) if tensor.data_ptr()} - {HOST}
    for other in sorted(used - {current}):
        if current not in used:
            _scopes[-1].fail(
                f"{name} was launched while cuda:{current} was current, but its tensors are on "
                f"cuda:{other}. Launch it inside `with device_context(tensor):`."
            )
        if not torch.cuda.can_device_access_peer(current, other):
            _scopes[-1].fail(
                f"{name} was launched on cuda:{current} with tensors on both cuda:{current} and "
                f"cuda:{other}, which needs peer access, and there is none. Allocate on the "
                "input's device and launch inside `with device_context(tensor):`; if the kernel "
                "is meant to reach across, test it under `two_devices(peer_access=True)`."
            )


def _check_handles(kernel: Any, stream: int) -> None:
    current = torch.cuda.current_device()
    if (home := _loaded_on(kernel)) != current:
        _scopes[-1].fail(
            f"the compiled kernel {kernel.name} was loaded on cuda:{home} and reused on "
            f"cuda:{current}. Keep one compiled kernel for each device."
        )
    owner = _stream_owners.get(stream, current)
    if owner != current and stream != hooks.GET_RAW_STREAM(current):
        _scopes[-1].fail(
            f"{kernel.name} was launched on cuda:{current} with a stream of cuda:{owner}. "
            "Read the stream inside the guard."
        )

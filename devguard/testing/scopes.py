"""A scope is a stretch of code that must launch safely and leave the device as it found it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from devguard.testing import hooks
from devguard.testing.errors import DeviceSafetyError
from devguard.testing.frames import Site, user_frames, user_site

__tracebackhide__ = True  # pytest then ends a traceback at the launch

# Each device's current stream, and under `None` the current device.
Selection = dict[int | None, int]


class Launch(NamedTuple):
    kernel: str
    devices: tuple[int, ...]  # of its tensors, in the order of its arguments
    fault: DeviceSafetyError | None


class Scope:
    def __init__(self, devices: tuple[int, int], peer_access: bool) -> None:
        self.devices, self.peer_access = devices, peer_access
        self.opener, self.opened_at = next(user_frames(), None), user_site()
        self.thread = threading.get_ident()
        self.faults: list[DeviceSafetyError] = []
        self.launches = self.tested = 0
        self.begin()

    def begin(self) -> None:
        """Take the present device and streams as those that must be left."""
        self.streams = [torch.cuda.current_stream(index) for index in self.devices]
        self.start = self.selection()
        self.changed_at: dict[int | None, Site] = {}
        self.last_kernel: str | None = None

    def selection(self) -> Selection:
        streams: Selection = {index: hooks.GET_STREAM(index)[0] for index in self.devices}
        return {**streams, None: hooks.GET_DEVICE()}

    def is_away(self, launch: Launch) -> bool:
        """Whether the launch is put to the test: it could not be right by luck."""
        return any(index != self.start[None] for index in launch.devices)

    def launched(self, launch: Launch) -> None:
        """Judge a launch in the innermost scope. If this returns, a faulty one is put right."""
        for scope in _open:
            scope.saw(launch, self)
        if launch.fault:
            self.faults.append(launch.fault)
            raise launch.fault

    def saw(self, launch: Launch, judge: "Scope") -> None:
        self.last_kernel = launch.kernel
        self.launches += 1
        self.tested += judge.is_away(launch)

    def switched(self, earlier: Selection, now: Selection, depth: int) -> None:
        """`depth` is 1 for entering `torch.cuda.device`, -1 for leaving it, and otherwise 0."""
        for part, value in now.items():
            if earlier[part] == self.start[part] != value:
                self.changed_at[part] = user_site()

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
        return DeviceSafetyError.at(self.changed_at.get(changed[0], self.opened_at), problem)

    def restore(self) -> None:
        with unjudged_thread():
            for stream in self.streams:
                torch.cuda.set_stream(stream)
            torch.cuda.set_device(self.start[None])

    def swallowed(self) -> DeviceSafetyError | None:
        """A fault that ended in a library's `except Exception`, not in a test that expected it."""
        for fault in self.faults:
            if fault.expected or fault.__traceback__ is None:
                continue
            catcher = fault.__traceback__.tb_frame
            package = catcher.f_globals.get("__name__", "").partition(".")[0]
            if not (
                catcher is self.opener
                or DeviceSafetyError.__name__ in catcher.f_code.co_names
                or package in ("_pytest", "pluggy", "unittest")
            ):
                return fault
        return None


class Unchecked(Scope):
    """Code whose launches nobody is to hear of."""

    def launched(self, launch: Launch) -> None:
        pass

    def leak(self) -> None:
        return None


class _ThisThread(threading.local):
    is_judged = True


_open: list[Scope] = []
_this_thread = _ThisThread()


def innermost() -> Scope | None:
    return _open[-1] if _open else None


def judging() -> list[Scope]:
    """The scopes that are to hear of what this thread does, the innermost last."""
    return _open if _this_thread.is_judged else []


@contextmanager
def unjudged_thread() -> Iterator[None]:
    earlier, _this_thread.is_judged = _this_thread.is_judged, False
    try:
        yield
    finally:
        _this_thread.is_judged = earlier


def call_unjudged(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The same for one call, in a fifth of the time."""
    earlier, _this_thread.is_judged = _this_thread.is_judged, False
    try:
        return function(*args, **kwargs)
    finally:
        _this_thread.is_judged = earlier


@contextmanager
def entered(scope: Scope) -> Iterator[None]:
    """Run code in `scope`, and then restore the device and streams."""
    _open.append(scope)
    try:
        yield
    finally:
        scope.restore()
        _open.pop()


@contextmanager
def checked(scope: Scope) -> Iterator[None]:
    """The same, and raise for a fault that was swallowed or a device that was left changed."""
    with entered(scope):
        try:
            yield
        except DeviceSafetyError:
            raise
        except Exception as consequence:
            if fault := scope.swallowed():
                raise fault from consequence
            raise
        if fault := scope.swallowed() or scope.leak():
            raise fault


@contextmanager
def unchecked_on(index: int) -> Iterator[None]:
    """Run code with a device current, and judge nothing that it does."""
    with entered(Unchecked(_open[-1].devices, peer_access=True)):
        hooks.SET_DEVICE(index)
        yield

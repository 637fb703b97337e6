"""The scope of a whole run. It records faults where other scopes raise them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from devguard.testing import hooks, scopes
from devguard.testing.errors import DeviceSafetyError, NothingCheckedError
from devguard.testing.frames import Site, user_frames, user_site
from devguard.testing.sanitizer import callers
from devguard.testing.sanitizer.table import Row


class Recorder(scopes.Scope):
    """The tests' tensors go on one device, `tests_index`, and the other is kept current."""

    def __init__(self, devices: tuple[int, int], test_code: callers.TestCode) -> None:
        super().__init__(devices, peer_access=False)
        self.test_code = test_code
        self.tests_index = devices[0]
        self.tests_guards = 0  # how many `with torch.cuda.device(...)` the test is inside
        self.is_two_gpu_test = False
        # The library call that is making tensors of its own, on the test's device.
        self.own_tensors: FrameType | None = None
        self._lock = threading.RLock()
        self._rows: dict[Site, Row] = {}
        self._examples: dict[int, Row] = {}  # each fault as a row, by the fault's identity
        self._raised: list[DeviceSafetyError] = []  # by blocks that a test opened itself

    @property
    def idle_index(self) -> int:
        return sum(self.devices) - self.tests_index

    def test_has_chosen(self) -> bool:
        """Whether the test itself has made a device current, with a guard or a stream."""
        is_main = threading.get_ident() == self.thread
        return is_main and (self.tests_guards > 0 or self.start[None] != self.idle_index)

    def choose(self, index: int) -> None:
        """A test's `set_device`: that device becomes the test's, and the other one current."""
        self.tests_index, self.is_two_gpu_test = index, False
        self._make_current(self.idle_index)

    def stand_aside(self) -> None:
        """A test that names the second GPU runs from there on as it would with no flag."""
        if threading.get_ident() == self.thread and hooks.GET_DEVICE() == self.start[None]:
            self.is_two_gpu_test = True
            self._make_current(self.tests_index)

    def _make_current(self, index: int) -> None:
        with scopes.unjudged_thread():
            hooks.SET_DEVICE(index)
        if threading.get_ident() == self.thread:
            self.start[None] = index

    @contextmanager
    def test_body(self) -> Iterator[None]:
        """Check for leaks, and leave the next test what this one found."""
        if scopes.innermost() is not self:
            yield
            return
        tests_index = self.tests_index
        if not self.test_has_chosen():
            self.choose(tests_index)  # whatever a fixture's library call has left current
        self.begin()
        start, guards = dict(self.start), self.tests_guards
        try:
            yield
            if fault := self.leak():
                self.faults.append(fault)
        finally:
            self.tests_index, self.start, self.tests_guards = tests_index, start, guards
            self.restore()

    def switched(self, earlier: scopes.Selection, now: scopes.Selection, depth: int) -> None:
        caller = next(user_frames(), None)
        if scopes.innermost() is not self:
            return
        if caller is None or caller.f_code.co_filename not in self.test_code:
            super().switched(earlier, now, depth)
            return
        self.tests_guards += depth
        for part, value in now.items():
            if earlier[part] == self.start[part]:  # else a leak would be forgotten
                self.start[part] = value

    def launched(self, launch: scopes.Launch) -> None:
        self.saw(launch, self)

    def saw(self, launch: scopes.Launch, judge: scopes.Scope) -> None:
        self.last_kernel = launch.kernel
        site, frames = user_site(), self.test_code.library_frames() or []
        excuse = self._excuse(site, frames) if judge is self else ""
        fault = None if excuse else launch.fault
        with self._lock:
            row = self._row(site)
            row.kernel = launch.kernel
            row.launches += 1
            if fault:
                (self.faults if judge is self else self._raised).append(fault)
                self._examples[id(fault)] = self._example(fault, frames)
                row.tested += 1
            elif note := excuse or self._why_untested(launch, judge):
                row.note = note
            else:
                row.tested += 1
                row.in_backward += hooks.CURRENT_NODE() is not None
                called = {_name_of(frame) for frame in frames[:-1]} - {_entry_name(frames)}
                row.guarded_through.extend(called.difference(row.guarded_through))

    def _excuse(self, site: Site, frames: Sequence[FrameType]) -> str:
        """Why this launch would be right on any machine, though its device is not current."""
        if site.filename in self.test_code:
            return "the launch is written in test code"
        if callers.is_import(frames):
            return "the launch ran during an import"
        if self.own_tensors in frames:
            return "the library made the tensors itself, on the current device"
        return ""

    def _why_untested(self, launch: scopes.Launch, judge: scopes.Scope) -> str:
        if not launch.devices:
            return "the launch had no tensor on a GPU"
        if judge.is_away(launch):
            return ""
        if judge is self and self.test_has_chosen():
            return "the test itself chose the devices, and the tensors' was current"
        return f"the tensors were on cuda:{launch.devices[0]}, where the test began"

    def _row(self, site: Site) -> Row:
        if site not in self._rows:
            self._rows[site] = Row.at(site)
        return self._rows[site]

    def _example(self, fault: DeviceSafetyError, frames: Sequence[FrameType] = ()) -> Row:
        row = Row(self._row(fault.site).filename, "", fault.lineno, "", problem=fault.problem)
        if frames:
            row.entry = _entry_name(frames)
            row.is_internal = callers.is_internal(callers.entry_of(frames))
        return row

    def unexpected(self) -> list[DeviceSafetyError]:
        return [fault for fault in self.faults if not fault.expected]

    def take_rows(self, test: str, raised: BaseException | None, is_xfail: bool) -> list[Row]:
        """What was seen since the last call. `raised` is what the test itself ended with."""
        with self._lock:
            faults = self.unexpected()
            if isinstance(raised, DeviceSafetyError) and not isinstance(
                raised, NothingCheckedError
            ):
                faults.append(raised)
            counted = {id(fault) for fault in faults}
            for fault in (*self.faults, *self._raised):
                self._row(fault.site).expected += id(fault) not in counted
            for fault in faults:
                example = self._examples.get(id(fault)) or self._example(fault)
                example.faults, example.test = 1, test + " (xfail)" * is_xfail
                self._row(fault.site).add(example)
            rows = list(self._rows.values())
            self._rows, self._examples, self.faults, self._raised = {}, {}, [], []
            self.own_tensors = None
        return rows


def _name_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def _entry_name(frames: Sequence[FrameType]) -> str:
    return _name_of(callers.entry_of(frames)) if frames else ""

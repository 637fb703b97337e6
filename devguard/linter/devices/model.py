"""The plain records of the model. They pass between processes and into the cache."""

from typing import NamedTuple

from devguard.linter.findings import FunctionId


class Of(NamedTuple):
    """The device of a parameter, or of anything reached from it."""

    owner: FunctionId
    root: str
    is_optional: bool = False  # a device parameter whose default stands for the current device


class Ambient(NamedTuple):
    """Whatever was current when the function was entered."""

    owner: FunctionId


class Fixed(NamedTuple):
    number: int


class Unknown(NamedTuple):
    reason: str


Device = Of | Ambient | Fixed | Unknown
Devices = frozenset[Device]
HOST = Fixed(-1)
FIRST_CAPTURE = Fixed(-2)  # `torch.cuda.graph` keeps one stream for the whole process
CURRENT = Fixed(-3)  # "cuda" without an index, until something is made on it
# In place of a need's tensors: the caller's work must be on the default stream.
ON_DEFAULT_STREAM = frozenset([frozenset([Fixed(-4)])])
ELSEWHERE = Unknown("it comes from code that is not read")
OVER_BUDGET = Unknown("the analysis ran out of budget")


class Launcher(NamedTuple):
    """What a call is known to launch."""

    kernel: str  # as it is written
    maker: str  # the dotted name of what made it, or of the launching function; "?" if not known
    is_on_grid: bool = True
    is_forwarded: bool = False  # by a kernel's wrapper, so the launch is where that is indexed
    switches: bool = False  # it selects its first tensor's device by itself
    is_deferred: bool = False  # handed to code that may run it in another thread


class Helper(NamedTuple):
    """A guard of the project's own, as one file names it. A fix could use it too."""

    path: str
    name: str
    argument: str | None  # what it is given of the tensor, such as ".device"; None for a decorator


class Cause(NamedTuple):
    """The context or call that last set the device, or that only looks as if it did."""

    written: str
    flaw: str = ""  # why it is no guard
    is_wrong: bool = False  # it is meant as a guard and can never be one
    helper: Helper | None = None


class Need(NamedTuple):
    """`current` must be the device of the tensors. Each argument may be on one of several."""

    tensors: frozenset[Devices]
    current: Device
    cause: Cause | None = None

    @property
    def is_wrong_guard(self) -> bool:
        is_unset = isinstance(self.current, Ambient) or _is_optional(self.current)
        return bool(self.cause and (self.cause.is_wrong or not is_unset))


Apart = frozenset[frozenset[Device]]  # pairs of parameters between which a tensor is moved


def is_given(device: Device) -> bool:
    return isinstance(device, Of | Unknown)


def is_own(devices: Devices) -> bool:
    """Whether it is on a GPU that the code itself has picked."""
    return bool(devices - {HOST, CURRENT}) and not any(map(is_given, devices))


def _is_optional(device: Device) -> bool:
    return isinstance(device, Of) and device.is_optional


def _agree(tensor: Device, current: Device, apart: Apart) -> bool:
    if tensor in (current, HOST) or isinstance(current, Unknown):
        return current != OVER_BUDGET
    if isinstance(current, Of):
        is_shared = is_given(tensor) and frozenset((tensor, current)) not in apart
        return is_shared and not current.is_optional
    if isinstance(current, Ambient) and isinstance(tensor, Ambient):
        return tensor.owner.name == "<module>"  # made on import, on the process's own GPU
    return current == FIRST_CAPTURE and not is_given(tensor)


def is_met(need: Need, apart: Apart = frozenset()) -> bool:
    """One tensor of the caller's decides, since a function's parameters share a device."""
    agreeing = [[d for d in each if _agree(d, need.current, apart)] for each in need.tensors]
    whole = [
        found for found, each in zip(agreeing, need.tensors, strict=True) if len(found) == len(each)
    ]
    return len(whole) == len(agreeing) or any(all(map(is_given, each)) for each in whole)


def tensors_of(arguments: list[Devices]) -> frozenset[Devices]:
    """Without numbers, and host tensors unless there are no others. Else it is not known."""
    on_gpus = frozenset(filter(None, (each - {HOST} for each in arguments)))
    return on_gpus or frozenset([frozenset([HOST if any(arguments) else ELSEWHERE])])


class Hop(NamedTuple):
    """One call, in the caller's terms."""

    callee: FunctionId
    states: tuple[tuple[Device, Cause | None], ...]
    arguments: dict[str, Devices]  # by parameter; one that is missing is not known
    apart: Apart = frozenset()
    is_decorator: bool = False
    may_enter_stream: bool = False

    def apply(self, need: Need) -> list[Need]:
        """What is left of the callee's need, for the caller to meet."""
        if need.tensors == ON_DEFAULT_STREAM:
            return [need._replace(cause=Cause("a stream")) if self.may_enter_stream else need]
        left = []
        for state, cause in self.states:
            places = self._places(need, state)
            currents = self._put(need.current, state)
            if not currents:  # a number, or None
                currents = frozenset([state if _is_optional(need.current) else ELSEWHERE])
            for current in sorted(currents, key=repr) if len(currents) > 1 else currents:
                is_ours = need.current == Ambient(self.callee) and not need.is_wrong_guard
                passed = Need(tensors_of(places), current, (is_ours and cause) or need.cause)
                if not is_met(passed, self.apart):
                    left.append(passed)
        return left

    def _places(self, need: Need, state: Device) -> list[Devices]:
        """A tensor that the caller has made settles the matter, just as a guard on it would.

        That goes for what the callee could not trace, and for nothing that the caller passes.
        """
        found = {t: frozenset().union(*(self._put(d, state) for d in t)) for t in need.tensors}
        passed = (place for t, place in found.items() if all(type(d) is Of for d in t))
        if not is_given(state) and any(map(is_own, passed)):
            found.pop(frozenset([ELSEWHERE]), None)
        return list(found.values())

    def _put(self, device: Device, state: Device) -> Devices:
        if isinstance(device, Of) and device.owner == self.callee:
            known: dict[Device, Device] = {
                CURRENT: state,
                ELSEWHERE: device._replace(is_optional=False),
            }
            return frozenset(known.get(d, d) for d in self.arguments.get(device.root, [ELSEWHERE]))
        return frozenset([state if device == Ambient(self.callee) else device])


class Edge(NamedTuple):
    """A way into a function, through any wrappers. With no `caller`, `entry` says who gets in."""

    path: str
    row: int
    hops: tuple[Hop, ...] = ()  # the innermost first
    caller: FunctionId | None = None
    entry: str = ""
    helper_files: frozenset[str] = frozenset()  # where its would-be guards are defined
    is_start: bool = False  # of a script or a test, which is given no tensor and no device
    is_thread: bool = False  # a thread starts here: a new one, or the main one of a script

    def apply(self, need: Need) -> list[Need]:
        needs = [need]
        for hop in self.hops:
            needs = [left for each in needs for left in hop.apply(each)]
        return [each for each in needs if not self._meets(each)]

    def _meets(self, need: Need) -> bool:
        """A program starts on GPU 0 and on the default stream, and so does a thread."""
        if need.tensors == ON_DEFAULT_STREAM:
            return self.is_thread and not need.cause
        is_untouched = isinstance(need.current, Ambient) and need.current.owner.name != THREAD
        is_on_first = all(each <= {Fixed(0), need.current} for each in need.tensors)
        return self.is_start and is_untouched and is_on_first


ENGINE = "is run by the autograd engine"
THREAD = "<thread>"  # the owner of a new thread's device
UNCALLED = "has no caller in the package"

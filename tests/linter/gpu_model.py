"""A small model of a machine with several GPUs, on which generated programs really run.

A program imports the fakes below in place of torch, Triton, devguard and the threading modules.
It also imports `outside`, which no linter can read: that module decides every branch and loop,
and may raise, as a launch may. `outcomes` runs a function under all of those decisions.
"""

import builtins
import contextlib
import functools
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

GPUS = 5
ROUNDS = 2  # of one loop, at most
RUNS = 400  # of one function in one placement, at most


class Site(NamedTuple):
    path: str
    row: int


class Placement(NamedTuple):
    tensors: int  # the GPU of the arguments
    current: int  # the current GPU on entry


# Programs name GPUs 0 and 1, so 2 and 3 stand for any others.
PLACEMENTS = [Placement(2, 3), Placement(2, 2), Placement(0, 0)]
ELSEWHERE = 4  # for an argument that is known to be apart from the rest


class Launch(NamedTuple):
    site: Site
    number: int  # its grid, which still names it when a fix has moved it to another row
    is_wrong: bool
    strays: frozenset  # where its tensors were made, if they are not all on one device


class Outcome(NamedTuple):
    decisions: tuple
    launches: tuple
    result: str  # or the exception
    current: int  # the current GPU afterwards


class TooManyRuns(Exception):
    pass


class Interrupt(BaseException):
    """What `except Exception` lets through."""


class Run:
    """The state of the machine. Decisions follow a script, and after it take the first option."""

    def start(self, current, script):
        self.current, self.script = current, script
        self.decisions, self.options, self.launches, self.backwards = [], [], [], []

    def decide(self, options):
        step = len(self.decisions)
        self.decisions.append(self.script[step] if step < len(self.script) else 0)
        self.options.append(options)
        return self.decisions[-1]

    def next_script(self):
        for step in reversed(range(len(self.decisions))):
            if self.decisions[step] + 1 < self.options[step]:
                return [*self.decisions[:step], self.decisions[step] + 1]
        return None


run = Run()


def caller():
    frame = sys._getframe(1)
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def ask():
    return bool(run.decide(2))


def items():
    for number in range(ROUNDS):
        if not ask():
            return
        yield number


def work():
    if fault := run.decide(3):
        raise (RuntimeError, Interrupt)[fault - 1]


class Device:
    """`torch.device`. Entering one switches nothing."""

    def __init__(self, name, index=None):
        if isinstance(name, Device):
            name, index = name.type, name.index
        self.type, _, digits = name.partition(":")
        self.index = int(digits) if digits else index

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


def index_of(where):
    """The GPU that torch takes `where` to mean."""
    if isinstance(where, int):
        return where
    device = Device("cuda" if where is None else where)
    if device.type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device.type}")
    return run.current if device.index is None else device.index


class Tensor:
    shape = (8,)

    def __init__(self, index, origin=None):
        """A tensor on a GPU, or on the host if `index` is -1."""
        self.index, self.origin, self.is_cuda = index, origin, index >= 0

    @property
    def device(self):
        return Device("cuda", self.index) if self.is_cuda else Device("cpu")

    def get_device(self):
        return self.index

    def stride(self, dimension):
        return 1

    def clone(self, *ignored):
        return Tensor(self.index, self.origin)

    contiguous = view = new_empty = __add__ = __getitem__ = clone

    def to(self, where):
        return self.clone() if where is FLOAT16 else empty(device=where)

    def cuda(self, where="cuda"):
        return empty(device=where)

    def cpu(self):
        return empty()

    def __repr__(self):
        return f"Tensor({self.index})"


FLOAT16 = object()


def empty(*shape, device="cpu"):
    is_host = not isinstance(device, int) and Device(device).type == "cpu"
    return Tensor(-1 if is_host else index_of(device), caller())


def set_device(where):
    if (index := index_of(where)) >= 0:
        run.current = index


class Switch:
    """`torch.cuda.device`. With a negative index it neither switches nor restores."""

    def __init__(self, where):
        self.index = -1 if where is None else index_of(where)

    def __enter__(self):
        self.earlier = run.current if self.index >= 0 else -1
        set_device(self.index)

    def __exit__(self, *error):
        set_device(self.earlier)


class Stream(Device):
    """Only ever entered when it is the current one of its GPU, which switches nothing."""

    def __init__(self, device=None):
        super().__init__("cuda", index_of(device))


class NoGrad(contextlib.nullcontext, contextlib.ContextDecorator):
    pass


class Function:
    @classmethod
    def apply(cls, *args):
        context = SimpleNamespace()
        result = cls.forward(context, *args)
        if isinstance(result, Tensor) and hasattr(cls, "backward"):
            run.backwards.append((cls.backward, context, result.clone()))
        return result


class Kernel:
    def __init__(self, function):
        pass

    def __getitem__(self, grid):
        return functools.partial(self.run, grid=grid)

    def run(self, *args, grid, **kwargs):
        values = [getattr(each, "base", each) for each in (*args, *kwargs.values())]
        tensors = [each for each in values if isinstance(each, Tensor)]
        gpus = {each.index for each in tensors if each.is_cuda}
        is_split = len({each.index for each in tensors}) > 1
        strays = frozenset(each.origin for each in tensors if each.origin and is_split)
        run.launches.append(Launch(caller(), grid[0], bool(gpus - {run.current}), strays))
        work()


def in_thread(function, *args):
    """Runs to its end at once, on GPU 0, and keeps its exception to itself."""
    with Switch(0), contextlib.suppress(RuntimeError, Interrupt):
        function(*args)


class Thread:
    def __init__(self, target, args=()):
        self.start = functools.partial(in_thread, target, *args)

    def join(self):
        pass


class Pool(contextlib.AbstractContextManager):
    submit = staticmethod(in_thread)

    def __exit__(self, *error):
        pass


def device_context(where):
    index = where.index if isinstance(where, Tensor | Device) else where
    return Switch(None if index == run.current else index)


def guarded(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        values = [*args, *kwargs.values()]
        flat = [x for each in values for x in (each if isinstance(each, list | tuple) else [each])]
        tensors = [each for each in flat if isinstance(each, Tensor)]
        devices = [getattr(each, "device", each) for each in (*tensors, *flat)]
        gpus = [each for each in devices if isinstance(each, Device) and each.type == "cuda"]
        with device_context(gpus[0] if gpus else None):
            return function(*args, **kwargs)

    return wrapper


cuda = SimpleNamespace(
    device=Switch,
    device_of=lambda tensor: Switch(tensor.index),
    set_device=set_device,
    current_device=lambda: run.current,
    device_count=lambda: GPUS,
    Stream=Stream,
    current_stream=Stream,
    stream=lambda stream: Switch(stream.index),
)
FAKES = {
    "torch": SimpleNamespace(
        Tensor=Tensor,
        device=Device,
        float16=FLOAT16,
        empty=empty,
        zeros=empty,
        empty_like=Tensor.clone,
        no_grad=NoGrad,
        cuda=cuda,
        get_device_module=lambda device: cuda,
        accelerator=SimpleNamespace(device_index=Switch, set_device_index=set_device),
        autograd=SimpleNamespace(Function=Function),
        compiler=SimpleNamespace(is_compiling=lambda: False),
    ),
    "triton": SimpleNamespace(jit=Kernel),
    "devguard": SimpleNamespace(device_context=device_context, guarded=guarded),
    "threading": SimpleNamespace(Thread=Thread),
    "concurrent.futures": SimpleNamespace(ThreadPoolExecutor=Pool),
    "outside": SimpleNamespace(ask=ask, items=items, work=work),
}


def load(files):
    """The modules of a program, given as {path: source}, by their dotted names."""
    paths = {p.removesuffix(".py").removesuffix("/__init__").replace("/", "."): p for p in files}
    modules = {}

    def module(name):
        if name not in modules:
            path = paths[name]
            modules[name] = new = ModuleType(name)
            new.__package__ = path.rpartition("/")[0].replace("/", ".")
            new.__builtins__ = {**vars(builtins), "__import__": find}
            exec(compile(files[path], path, "exec"), vars(new))
        return modules[name]

    def find(name, scope, _, members, level):
        name = importlib.util.resolve_name("." * level + name, scope["__package__"])
        if name not in paths:
            return FAKES.get(name) or __import__(name)
        for member in members or ():
            if f"{name}.{member}" in paths:
                setattr(module(name), member, module(f"{name}.{member}"))
        return module(name)

    return {name: module(name) for name in paths}


def call(function, arguments):
    """Calls it as a user would, who also runs what it returns, and then the backward pass."""
    on_entry = run.current
    try:
        result = function(*arguments)
        if callable(result):
            run.current = on_entry
            result = result()
        while run.backwards:
            backward, context, gradient = run.backwards.pop()
            with Switch(gradient.index):
                backward(context, gradient)
    except (Exception, Interrupt) as error:
        return f"raised {error!r}"
    return repr(result)


def outcomes(function, arguments, current):
    """What the call does under every sequence of decisions."""
    script = []
    for _ in range(RUNS):
        run.start(current, script)
        result = call(function, arguments)
        yield Outcome(tuple(run.decisions), tuple(run.launches), result, run.current)
        if (script := run.next_script()) is None:
            return
    raise TooManyRuns

"""Writes random programs that launch kernels, for `gpu_model` to run.

The programs keep to what the linter's policy assumes, so that running them gives its answer:
- A function's tensor arguments share a GPU, unless it moves one. So do a collection's items.
- Conditions are independent, and every function has a caller or is an entry point.
- Nothing leaves the device switched inside a guard that may do nothing, which would not restore it.

To add a construct, write a method of `Writer` that returns its lines, and give it a `@weight`.
"""

import ast
import itertools
import random
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# Helpers that a program is given if it names them, in its own file or in another.
LIBRARY = """
@triton.jit
def kernel(source, destination=None):
    pass

def scope_of(t):
    return torch.cuda.device(t.device)

def scope_at(where):
    return torch.cuda.device(where)

def scope_if_many(t):
    if torch.cuda.device_count() > 1:
        return torch.cuda.device(t.device)
    return contextlib.nullcontext()

def scope_if_elsewhere(t):
    if t.device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return scope_of(t)

def scope_if_asked(t):
    return torch.cuda.device(t.device) if outside.ask() else contextlib.nullcontext()

def scope_on_stack(t):
    stack = contextlib.ExitStack()
    stack.enter_context(torch.cuda.device(t.device))
    return stack

def choose(where):
    torch.cuda.set_device(where)

def follow(t):
    choose(t.device)

@contextlib.contextmanager
def entered(t):
    with torch.cuda.device(t.device):
        yield

@contextlib.contextmanager
def switched(where):
    earlier = torch.cuda.current_device()
    choose(where)
    try:
        yield
    finally:
        choose(earlier)

@contextlib.contextmanager
def switched_until_it_raises(t):
    earlier = torch.cuda.current_device()
    torch.cuda.set_device(t.device)
    yield
    torch.cuda.set_device(earlier)

@contextlib.contextmanager
def device_guard(t):
    with torch.cuda.device(t.device):
        pass
    yield

class Scope:
    def __init__(self, t):
        self.index = t.device.index

    def __enter__(self):
        self.earlier = torch.cuda.current_device()
        torch.cuda.set_device(self.index)

    def __exit__(self, *error):
        torch.cuda.set_device(self.earlier)

class ScopeThatEndsOnZero(Scope):
    def __exit__(self, *error):
        torch.cuda.set_device(0)

class Delegate:
    def __init__(self, t):
        self.inner = torch.cuda.device(t.device)

    def __enter__(self):
        self.inner.__enter__()

    def __exit__(self, *error):
        self.inner.__exit__(*error)

def holding(t):
    with torch.cuda.device(t.device):
        yield

def holding_zero():
    with torch.cuda.device(0):
        yield

def on_input(function):
    @functools.wraps(function)
    def wrapper(x, *args, **kwargs):
        with torch.cuda.device(x.device):
            return function(x, *args, **kwargs)
    return wrapper

def on_input_by_setter(function):
    def wrapper(x, w):
        earlier = torch.cuda.current_device()
        follow(x)
        try:
            return function(x, w)
        finally:
            choose(earlier)
    return wrapper

def on_gpu(index):
    def decorate(function):
        def wrapper(*args, **kwargs):
            with torch.cuda.device(index):
                return function(*args, **kwargs)
        return wrapper
    return decorate

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def invoke(function, *args):
    return function(*args)

def invoke_inside(function, x, w):
    with torch.cuda.device(x.device):
        return function(x, w)

def invoke_with_retry(function, x, w):
    try:
        with torch.cuda.device(x.device):
            return function(x, w)
    except RuntimeError:
        return function(x, w)

def invoke_beside(t, action):
    with torch.cuda.device(t.device):
        action()

class Runner:
    def __init__(self, function):
        self.function = function

    def __call__(self, x, w):
        return self.function(x, w)

    def inside(self, x, w):
        with torch.cuda.device(x.device):
            return self.function(x, w)

class Box:
    def __init__(self, tensor):
        self.tensor = tensor

    def unwrap(self):
        return self.tensor

class Strided:
    def __init__(self, base):
        self.base, self.shape = base, (8,)

    def stride(self, dimension):
        return 1

def same(t):
    return t

def fresh():
    return torch.empty(8, device="cuda")

def fresh_beside(t):
    with torch.cuda.device(t.device):
        return torch.empty(8, device="cuda")
"""
HELPERS = {ast.parse(text).body[0].name: text for text in re.split(r"\n\n(?=\S)", LIBRARY.strip())}
IMPORTS = {
    **{name: f"import {name}" for name in ("contextlib", "functools", "threading")},
    "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
    **{name: f"import {name}" for name in ("outside", "torch", "triton")},
    "device_context": "from devguard import device_context",
    "guarded": "from devguard import guarded",
}

# In these, {t} and {u} are tensors, and {f} is a function.
GUARDS = [
    "torch.cuda.device({t}.device)",
    "torch.cuda.device({t}.device)",
    "torch.cuda.device({t}.device.index)",
    "torch.cuda.device({t}.get_device())",
    'torch.cuda.device(f"cuda:{{{t}.device.index}}")',
    "torch.cuda.device_of({t})",
    "torch.accelerator.device_index({t}.device.index)",
    "torch.get_device_module({t}.device).device({t}.device)",
    "torch.cuda.stream(torch.cuda.Stream({t}.device))",
    "scope_of({t})",
    "scope_at({t}.device)",
    "entered({t})",
    "switched({t}.device)",
    "Scope({t})",
    "Delegate({t})",
]
GUARDS_THAT_MAY_DO_NOTHING = [
    "device_context({t})",
    "torch.cuda.device({t}.device if {t}.is_cuda else -1)",
    "torch.cuda.device({t}.device) if {t}.is_cuda else contextlib.nullcontext()",
    "contextlib.nullcontext() if torch.compiler.is_compiling() else scope_of({t})",
    "scope_if_many({t})",
    "scope_if_elsewhere({t})",
]
FIXED_GUARDS = ["torch.cuda.device(0)", 'torch.cuda.device("cuda:1")', "scope_at(1)", "switched(0)"]
FALSE_GUARDS = [
    "torch.device({t}.device)",
    'torch.cuda.device("cuda")',
    "torch.cuda.device({t}.device.type)",
    "torch.cuda.device(torch.cuda.current_device())",
    "torch.cuda.device({t}.device if outside.ask() else -1)",
    "torch.cuda.current_stream({t}.device)",
    "torch.no_grad()",
    "contextlib.nullcontext()",
    "scope_if_asked({t})",
    "device_guard({t})",
]
LEAKY_GUARDS = ["switched_until_it_raises({t})", "ScopeThatEndsOnZero({t})"]
SETTERS = [
    "torch.cuda.set_device({t}.device)",
    "torch.cuda.set_device({t}.device.index)",
    "torch.accelerator.set_device_index({t}.device.index)",
    "choose({t}.device)",
    "follow({t})",
    "torch.cuda.set_device(0)",
    "choose(1)",
]
BESIDE = [
    "{t}",
    "{t}.contiguous()",
    "{t}.view(-1)",
    "{t}[1:]",
    "{t} + 1",
    "{t}.to(torch.float16)",
    "{t}.new_empty(8)",
    "torch.empty_like({t})",
    "torch.zeros(8, device={t}.device)",
    "[{t}, {t}.clone()][1]",
    '{{"input": {t}}}["input"]',
    "Box({t}).tensor",
    "Box({t}).unwrap()",
    "same({t})",
    "fresh_beside({t})",
    "{t} if outside.ask() else {u}",
]
MADE = ['torch.empty(8, device="cuda")', 'torch.zeros(8, device="cuda:0")', "torch.zeros(8).cuda()"]
MOVED = [
    *MADE,
    '{t}.to("cuda:1")',
    '{t}.to(torch.device("cuda", 0))',
    "{t}.cuda()",
    "{t}.cuda(1)",
    "torch.empty(8, device=torch.cuda.current_device())",
    "fresh()",
]
CALLS = [
    *["{f}({t}, {t}.clone())"] * 5,
    "{f}(x={t}, w={t})",
    "{f}(*[{t}, {t}])",
    "functools.partial({f}, {t})({t})",
    "functools.partial({f}, w={t})({t})",
    '{{"go": {f}}}["go"]({t}, {t})',
    "[{f}(part, part) for part in ({t}, {t}.clone())]",
    "invoke({f}, {t}, {t})",
    "invoke_inside({f}, {t}, {t})",
    "invoke_with_retry({f}, {t}, {t})",
    "invoke_beside({t}, lambda: {f}({t}, {t}))",
    "on_input({f})({t}, {t})",
    "Runner({f})({t}, {t})",
    "Runner({f}).inside({t}, {t})",
]
# What a caller may pass for `extra`, what may be done with it, and what a kernel may be given.
ODD_VALUES = ["None", "None", "torch.zeros(8)", "{t}.cpu()", "Strided({t})", "3", "{t}", "{t}"]
ODD_TYPES = ["", "", ": torch.Tensor", ": torch.Tensor", ": torch.Tensor | None"]
ODD_STEPS = [
    "extra.stride(0)",
    "size = extra.shape[0]",
    "if extra is not None: extra.stride(0)",
    "size = 0 if extra is None else extra.stride(0)",
    "if isinstance(extra, torch.Tensor): extra = extra.contiguous()",
    "if isinstance(extra, Strided): extra = extra.base",
    "if outside.ask(): extra = extra.contiguous()",
    "if extra is None: extra = x",
    "if extra is None: return x",
    "if outside.ask(): extra = {value}",
    "extra = {value}",
    "extra = same(extra)",
    "x, extra = extra, x",
    "x = x.contiguous()",
    "x = Strided(x)",
]
ODD_ARGUMENTS = ["extra, x", "extra, x", "x, extra", "extra", "extra, extra.stride(0), x"]
DECORATORS = ["on_input", "on_input_by_setter", "guarded", "logged", "torch.no_grad()", "on_gpu(0)"]


class Entry(NamedTuple):
    module: str
    function: str
    arguments: tuple  # of kinds, which the test turns into values: "tensor" or "elsewhere"


class Program(NamedTuple):
    files: dict  # {path: source}
    entries: list


@dataclass(frozen=True)
class Place:
    """What may be written at a point of a program."""

    module: str
    depth: int = 3  # how much deeper blocks and calls may go
    tensors: tuple = ("x", "x", "x", "w", "y", "y")
    variables: tuple = ("y", "y", "y", "x")  # the tensors that may be rebound
    jumps: tuple = ("return x", "raise RuntimeError")
    may_leak: bool = True  # whether the device may be left switched


@dataclass
class Module:
    definitions: list = field(default_factory=list)
    exported: list = field(default_factory=list)


class Helper(NamedTuple):
    name: str
    place: Place


STATEMENTS = {}


def weight(number, nests=True):
    def register(method):
        STATEMENTS[method] = number, nests
        return method

    return register


def under(head, lines):
    return [f"{head}:", *(f"    {line}" for line in lines)]


def words(text):
    return set(re.findall(r"(?<![.\w])\w+", text))


class Writer:
    def __init__(self, name, seed, is_odd):
        self.name, self.random, self.is_odd = name, random.Random(seed), is_odd
        self.numbers = itertools.count(1)
        self.fuel = self.random.randint(3, 9)  # how many more statements may hold others
        # A module uses only itself and those after it.
        self.modules = {each: Module() for each in ("api", "ops", "common")}
        self.helpers, self.entries = [], []

    def pick(self, options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def new(self, stem):
        return f"{stem}{next(self.numbers)}"

    def fill(self, templates, at, **given):
        tensors = {"t": self.pick(at.tensors), "u": self.pick(at.tensors)}
        return self.pick(templates).format(**tensors | given)

    def block(self, at):
        """One to three statements, a level deeper."""
        at, lines = replace(at, depth=at.depth - 1), []
        for _ in range(self.pick([1, 1, 2, 2, 3])):
            may_nest = at.depth >= 0 and self.fuel > 0
            options = {m: n for m, (n, nests) in STATEMENTS.items() if may_nest or not nests}
            (method,) = self.random.choices(list(options), list(options.values()))
            self.fuel -= STATEMENTS[method][1]
            lines += method(self, at) or self.launch(at)
        return lines

    def maybe(self, at, probability=0.4):
        return self.block(at) if self.chance(probability) else []

    def guard(self, at, **given):
        """A context's expression, and the place inside it."""
        kinds = [GUARDS, GUARDS_THAT_MAY_DO_NOTHING, FIXED_GUARDS, FALSE_GUARDS, LEAKY_GUARDS]
        (kind,) = self.random.choices(kinds, [12, 4, 1, 2, at.may_leak])
        inside = replace(at, may_leak=False) if kind is GUARDS_THAT_MAY_DO_NOTHING else at
        return self.fill(kind, at, **given), inside

    def within(self, at, lines):
        """`lines`, which leave the device as they found it, perhaps under a guard."""
        return under(f"with {self.guard(at)[0]}", lines) if self.chance(0.5) else lines

    def launch_of(self, *arguments):
        return f"kernel[({next(self.numbers)},)]({', '.join(arguments)})"

    # Simple statements.

    @weight(24, nests=False)
    def launch(self, at):
        t = self.pick(at.tensors)
        if self.is_odd and self.chance(0.4):
            return self.odd_calls(at, t)
        if self.chance(0.05):
            return [f"kernel.run({t}, grid=({next(self.numbers)},), warmup=False)"]
        if self.chance(0.05):
            bound = self.new("bound")
            return [f"{bound} = kernel[({next(self.numbers)},)]", f"{bound}({t})"]
        if self.chance(0.2):
            return [self.launch_of(t, self.fill(BESIDE, at, t=t, u=t))]
        return [self.launch_of(t)]

    @weight(4, nests=False)
    def rebind(self, at):
        value = self.fill(MOVED if self.chance(0.4) else BESIDE, at)
        form = self.pick(["{} = {}", "{} = {}", "{}, _ = ({}), 1", "{}: torch.Tensor = {}"])
        return at.variables and [form.format(self.pick(at.variables), value), "outside.work()"]

    @weight(4, nests=False)
    def jump(self, at):
        return at.jumps and [*under("if outside.ask()", [self.pick(at.jumps)]), *self.launch(at)]

    @weight(3, nests=False)
    def set_for_good(self, at):
        return at.may_leak and [self.fill(SETTERS, at), "outside.work()"]

    @weight(1, nests=False)
    def own_output(self, at):
        out = self.new("out")
        launch = self.launch_of(*self.pick([["w", out], [out]]))
        return self.within(at, [f"{out} = {self.pick(MADE)}"]) + self.within(at, [launch])

    @weight(1, nests=False)
    def each_part(self, at):
        t, parts, part = self.pick(at.tensors), self.new("parts"), self.new("part")
        launch = [self.launch_of(part)]
        if self.chance(0.5):
            launch = under(f"with {self.guard(at, t=part)[0]}", launch)
        made = [f"{parts} = []", f"{parts}.append({t})"]
        return self.pick([made, [f"{parts} = ({t}, {t} + 1)"]]) + under(
            f"for {part} in {parts}", launch
        )

    # Control flow.

    @weight(5)
    def branch(self, at):
        lines = under("if outside.ask()", self.block(at))
        if self.chance(0.15):
            lines += under("elif outside.ask()", self.block(at))
        return lines + (under("else", self.block(at)) if self.chance(0.5) else [])

    @weight(1)
    def match(self, at):
        cases = under("case True", self.block(at)) + under("case _", self.block(at))
        return under("match outside.ask()", cases)

    @weight(6)
    def loop(self, at):
        inside = replace(at, jumps=(*at.jumps, "break", "break", "continue", "continue"))
        lines, rounds = under("for _ in outside.items()", self.block(inside)), self.new("rounds")
        if self.chance(0.3):
            lines[:1] = [f"{rounds} = outside.items()", f"while next({rounds}, -1) >= 0:"]
        return lines + (under("else", self.block(at)) if self.chance(0.3) else [])

    @weight(8)
    def attempt(self, at):
        lines = under("try", ["outside.work()", *self.block(at)])
        if has_handler := self.chance(0.75):
            head = self.pick(["except RuntimeError", "except Exception as error", "except"])
            again = under("if outside.ask()", ["raise"]) if self.chance(0.15) else []
            lines += under(head, self.block(at) + again)
            if self.chance(0.25):
                lines += under("else", self.block(at))
        if not has_handler or self.chance(0.25):
            lines += under("finally", self.block(replace(at, jumps=())))
        return lines

    @weight(1)
    def suppress(self, at):
        head = "with contextlib.suppress(RuntimeError)"
        return under(head, ["outside.work()", *self.block(at)]) + self.launch(at)

    # Switching.

    @weight(20)
    def enter(self, at):
        guard, at = self.guard(at)
        if self.chance(0.1):
            second, at = self.guard(at)
            guard += f", {second}"
        return under(f"with {guard}", self.block(at))

    @weight(2)
    def enter_later(self, at):
        name, t = self.new("kept"), self.pick(at.tensors)
        value, guard = self.pick(
            [
                (self.fill(GUARDS + FIXED_GUARDS, at), name),
                (f"{t}.device", f"torch.cuda.device({name})"),
                ("torch.cuda.current_device()", f"torch.cuda.device({name})"),
            ]
        )
        later = self.within(at, under(f"with {guard}", self.block(at)))
        return [f"{name} = {value}", *self.maybe(at), *later]

    @weight(1)
    def enter_by_hand(self, at):
        name = self.new("scope")
        return [
            f"{name} = {self.fill(GUARDS, at)}",
            f"{name}.__enter__()",
            *under("try", self.block(at)),
            *under("finally", [f"{name}.__exit__(None, None, None)"]),
        ]

    @weight(5)
    def set_and_restore(self, at):
        earlier = self.new("earlier")
        lines = [f"{earlier} = torch.cuda.current_device()", self.fill(SETTERS, at)]
        body, back = ["outside.work()", *self.block(at)], f"torch.cuda.set_device({earlier})"
        if at.may_leak and self.chance(0.15):
            back = "torch.cuda.set_device(0)"
        if at.may_leak and self.chance(0.3):
            return [*lines, *body, back]
        return lines + under("try", body) + under("finally", [back])

    @weight(1)
    def set_if_elsewhere(self, at):
        t = self.pick(at.tensors)
        test = f"if {t}.device.index != torch.cuda.current_device()"
        return at.may_leak and under(test, [f"torch.cuda.set_device({t}.device)"]) + self.launch(at)

    @weight(4)
    def exit_stack(self, at):
        stack, (guard, inside) = self.new("stack"), self.guard(at)
        push, lines = [f"{stack}.enter_context({guard})"], self.maybe(at, 0.2)
        if self.chance(0.15):
            back = f"{stack}.callback(torch.cuda.set_device, torch.cuda.current_device())"
            push = [back, self.fill(SETTERS, at)]
        lines += under("if outside.ask()", push) if self.chance(0.25) else push
        lines += self.block(inside)
        if self.chance(0.2):
            lines += [f"{stack}.close()", *self.launch(at)]
        return under(f"with contextlib.ExitStack() as {stack}", lines)

    @weight(1)
    def enter_returned_stack(self, at):
        return under(f"with {self.fill(['scope_on_stack({t})'], at)}", self.block(at))

    # Code that runs later, or elsewhere.

    def closure(self, at):
        """The lines that make something to call with no arguments, and its name."""
        name, t = self.new("later"), self.pick(at.tensors)
        inside = replace(at, variables=(), jumps=("return",), may_leak=False)
        if self.chance(0.5):
            return under(f"def {name}()", self.block(inside)), name
        if self.chance(0.3):
            return [f"{name} = functools.partial({self.helper(inside)}, {t}, {t})"], name
        if self.chance(0.3):
            return [f"{name} = lambda held={t}: {self.launch_of('held')}"], name
        return [f"{name} = lambda: {self.launch_of(t)}"], name

    @weight(7)
    def call_closure(self, at):
        made, name = self.closure(at)
        calls = ["{f}()", "{f}()", "invoke({f})", "invoke_beside({t}, {f})", "[{f}][0]()"]
        call = [self.fill(calls, at, f=name)]
        if self.chance(0.15):
            queue = self.new("queue")
            made += [f"{queue} = []", f"{queue}.append({name})"]
            call = under(f"for action in {queue}", ["action()"])
        return self.within(at, made) + self.maybe(at) + self.within(at, call)

    @weight(3)
    def thread(self, at):
        if self.chance(0.5):
            (made, target), arguments = self.closure(at), ""
        else:
            made, target, arguments = [], self.helper(at), "w, w"
        if self.chance(0.5):
            submit = f"pool.submit({target}{arguments and ', '}{arguments})"
            return made + under("with ThreadPoolExecutor() as pool", [submit])
        name, arguments = self.new("thread"), arguments and f", args=({arguments})"
        made += [f"{name} = threading.Thread(target={target}{arguments})"]
        return [*made, f"{name}.start()", f"{name}.join()"]

    @weight(4)
    def generator(self, at):
        t, steps = self.pick(at.tensors), self.new("steps")
        if self.chance(0.25):
            made = f"({self.launch_of('part')} for part in [{t}])"
        else:
            name, inside = self.new("_steps"), self.callee(replace(at, may_leak=False))
            lines = [*self.body(inside), "yield x", *self.maybe(inside, 0.6)]
            self.define(inside, under(f"def {name}(x, w)", lines))
            made = f"{name}({t}, {t})"
        use = (
            [f"list({steps})"] if self.chance(0.6) else under(f"for _ in {steps}", self.launch(at))
        )
        return self.within(at, [f"{steps} = {made}"]) + self.within(at, use)

    @weight(1)
    def generator_that_holds_a_guard(self, at):
        return under(
            self.fill(["for _ in holding({t})", "for _ in holding_zero()"], at), self.launch(at)
        )

    # Functions and classes.

    def callee(self, at):
        """The place at the top of a new function that is called from `at`."""
        module = self.pick(["api", "ops"]) if at.module == "api" else at.module
        return Place(module, max(at.depth, 1), may_leak=at.may_leak)

    def body(self, at):
        return [f"y = {self.pick(['x', 'w', 'torch.empty_like(x)'])}", *self.block(at)]

    def define(self, at, lines):
        self.modules[at.module].definitions.append("\n".join(lines))

    def function(self, name, at, first="", start=(), end="return y"):
        parameters = self.pick(["x, w", "x: torch.Tensor, w: torch.Tensor"])
        return under(f"def {name}({first}{parameters})", [*start, *self.body(at), end])

    def helper(self, at):
        """The name of a function of two tensors: a new one, or one that has a caller already."""
        known = [
            each.name
            for each in self.helpers
            if at.module in ("api", each.place.module) and at.may_leak >= each.place.may_leak
        ]
        if known and self.chance(0.4):
            return self.pick(known)
        name, inside = self.new(self.pick(["_step", "step"])), self.callee(at)
        decorators = self.random.sample(DECORATORS, self.pick([0, 0, 0, 0, 1, 1, 2]))
        inside = replace(inside, may_leak=at.may_leak and "guarded" not in decorators)
        self.define(inside, [f"@{each}" for each in decorators] + self.function(name, inside))
        self.helpers.append(Helper(name, inside))
        if self.chance(0.08):
            self.modules[inside.module].exported.append(name)
            self.entries.append(Entry(inside.module, name, ("tensor", "tensor")))
        return name

    @weight(14)
    def call(self, at):
        function, lines = self.helper(at), []
        if self.chance(0.1):
            lines = [f"chosen = {function} if outside.ask() else {self.helper(at)}"]
            function = "chosen"
        if at.variables and self.chance(0.2):
            return [*lines, self.fill(["y = {f}({t}, {t})"], at, f=function), *self.launch(at)]
        return [*lines, self.fill(CALLS, at, f=function)]

    def odd_calls(self, at, t):
        """Of a new function, one of whose arguments may be anything but a tensor on the GPU."""
        name, lines = self.new("_odd"), []
        for _ in range(self.pick([1, 1, 2])):
            for step in self.random.sample(ODD_STEPS, self.pick([0, 1, 1, 2])):
                lines.append(step.format(value=self.fill(ODD_VALUES, at, t="x")))
            lines.append(self.launch_of(self.pick(ODD_ARGUMENTS)))
        if self.chance(0.2):
            lines = under("for _ in range(2)", lines[::-1])
        head = f"def {name}(extra{self.pick(ODD_TYPES)}, x{self.pick(ODD_TYPES[1:3])})"
        self.define(self.callee(at), under(head, lines))
        values = [self.fill(ODD_VALUES, at, t=t) for _ in range(2)]
        if self.chance(0.5):
            return [f"{name}({values[0]} if outside.ask() else {values[1]}, {t})"]
        return [f"{name}({each}, {t})" for each in values]

    @weight(5)
    def method(self, at):
        name, inside, t = self.new("Layer"), self.callee(at), self.pick(at.tensors)
        base, start = "", ["x = w = self.weight"]
        members = under("def __init__(self, weight)", ["self.weight = weight"])
        style = self.pick(["state", "arguments", "static", "inherited", "callable"])
        if style == "state":
            members += under("def run(self)", start + self.body(inside))
            call = ".run()"
        elif style == "static":
            members += ["@staticmethod", *self.function("run", inside)]
            call = f".run({t}, {t})"
        elif style == "callable":
            members += self.function("__call__", inside, "self, ")
            call = f"({t}, {t})"
        else:
            on = replace(inside, tensors=("x", "self.weight"), may_leak=False)
            members += under("def run(self, x)", self.within(on, ["self.step(x, x)"]))
            if style == "inherited":
                self.define(inside, under(f"class Base{name}", members))
                base, members = f"(Base{name})", []
            members += self.function("step", replace(inside, may_leak=False), "self, ")
            call = f".run({t})"
        self.define(inside, under(f"class {name}{base}", members))
        layer = self.new("layer")
        return [f"{layer} = {name}({t})", f"{layer}{call}"]

    @weight(2)
    def autograd_function(self, at):
        name, inside = self.new("Op"), self.callee(at)
        backward = ["w = x", *self.body(inside), "return x, None"]
        members = ["@staticmethod", *self.function("forward", inside, "ctx, ", end="return w")]
        members += ["@staticmethod", *under("def backward(ctx, x)", backward)]
        self.define(inside, under(f"class {name}(torch.autograd.Function)", members))
        return [self.fill(["{f}.apply({t}, {t})"], at, f=name)]

    # The whole program.

    def entry(self):
        name, at = self.new("entry"), Place("api")
        if self.chance(0.05):
            # The move shows that `other` may be on another GPU.
            guard = self.fill(GUARDS, at, t=self.pick(["x", "other", "moved"]))
            lines = [
                "moved = x.to(other.device)",
                *under(f"with {guard}", [self.launch_of("moved")]),
            ]
            self.define(at, under(f"def {name}(x, other)", lines))
            return self.entries.append(Entry("api", name, ("tensor", "elsewhere")))
        lines = self.function(name, at)
        if self.chance(0.1):
            made, closure = self.closure(replace(at, depth=1))
            lines[-1:] = [f"    {line}" for line in self.within(at, [*made, f"return {closure}"])]
        self.define(at, lines)
        return self.entries.append(Entry("api", name, ("tensor", "tensor")))

    def add_library(self):
        texts = [text for module in self.modules.values() for text in module.definitions]
        wanted = set()
        while more := words("\n".join(texts)) & HELPERS.keys() - wanted:
            wanted |= more
            texts += [HELPERS[name] for name in more]
        self.modules["common"].definitions = [HELPERS[name] for name in HELPERS if name in wanted]

    def source(self, module, others=()):
        text = "\n\n\n".join(module.definitions)
        head = [line for name, line in IMPORTS.items() if name in words(text)]
        for other in others:
            defined = [ast.parse(each).body[0].name for each in self.modules[other].definitions]
            if not (names := [name for name in defined if name in words(text)]):
                continue
            if self.chance(0.3):
                head.append(f"from . import {other}")
                text = re.sub(rf"(?<![.\w])({'|'.join(names)})\b", rf"{other}.\1", text)
            else:
                package = self.pick(["", self.name])
                head.append(f"from {package}.{other} import {', '.join(names)}")
        if module.exported:
            head += ["", f"__all__ = {module.exported}"]
        return "\n".join([*head, "", "", text]).strip() + "\n"

    def program(self):
        for _ in range(self.pick([1, 1, 2])):
            self.entry()
        self.add_library()
        if self.chance(0.6):
            parts = list(self.modules.values())[::-1]
            whole = Module(
                [text for part in parts for text in part.definitions],
                [name for part in parts for name in part.exported],
            )
            entries = [each._replace(module=self.name) for each in self.entries]
            return Program({f"{self.name}.py": self.source(whole)}, entries)
        names, files = list(self.modules), {f"{self.name}/__init__.py": ""}
        for position, name in enumerate(names):
            files[f"{self.name}/{name}.py"] = self.source(self.modules[name], names[position + 1 :])
        entries = [each._replace(module=f"{self.name}.{each.module}") for each in self.entries]
        return Program(files, entries)


def programs(seed, is_odd=False):
    """An endless series, which can share a folder. Odd ones also pass None, host data and so on."""
    for number in itertools.count():
        yield Writer(f"program{number}", f"{seed}/{number}", is_odd).program()

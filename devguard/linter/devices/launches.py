"""Tells kernel launches from the calls that only look like them."""

from collections.abc import Iterable, Iterator

from devguard.linter.devices import evidence
from devguard.linter.devices.model import Launcher
from devguard.linter.semantic.classes import annotation_values
from devguard.linter.semantic.evaluator import KERNEL_MAKERS, Evaluator
from devguard.linter.semantic.values import (
    Derived,
    External,
    Frame,
    Function,
    Instance,
    Value,
    Written,
    maker_of,
    name_of,
)
from devguard.linter.syntax import terms, units
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Choice,
    Const,
    Define,
    Index,
    Items,
    Name,
    Op,
    Param,
    Scope,
    Term,
    bare,
    is_starred,
    last_name,
    spelling,
)

_ON_GRIDS = frozenset(("grid-kernels", "compiled-kernels"))
_LAUNCH_OPTIONS = frozenset(("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu"))


def alternatives(term: Term) -> Iterator[Term]:
    seen, stack = set(), [term]
    while stack:
        if (each := bare(stack.pop())) not in seen:
            seen.add(each)
            stack += each.parts() if isinstance(each, Choice) else ()
            yield from () if isinstance(each, Choice) else [each]


class Launches:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._roles = evaluator, evaluator.frameworks.roles
        self._words = evaluator.frameworks.gated_words("launchers")

    def is_suspect(self, call: Call, frame: Frame) -> bool:
        """Whether the call is worth resolving, though no kernel has been followed to it."""
        if isinstance(call.func, Name | Attr):
            gates, text = self._words.get(call.func.name, ()), frame.definition.module.source.text
            return call.func.name == "run" or any(package in text for package, _ in gates)
        return any(
            isinstance(each, Index)
            and not isinstance(bare(each.key), Const)
            and (
                _is_dropped(call, frame)
                or isinstance(bare(each.key), Items | Define)
                or _is_named(each.base)
                or isinstance(bare(each.base), Param | Call)
            )
            for each in alternatives(call.func)
        )

    def launcher(self, call: Call, frame: Frame) -> Launcher | None:
        func = call.func
        if call.is_decorator:
            return None
        if (
            isinstance(func, Attr)
            and func.name == "run"
            and (found := self._run(func, call, frame))
        ):
            return found
        for each in alternatives(func):
            if isinstance(each, Index) and self.wrappers(each, frame):
                return Launcher(spelling(each.base), "?")
        callees = self._evaluator.values(func, frame)
        if kernels := [each for each in callees if self._launches_when_called(each)]:
            maker = maker_of(kernels[0]) or name_of(kernels[0])
            if "host-functions" in self._roles(maker) and self._is_traced(frame):
                return None
            position = self._evaluator.frameworks.look_up("kernel-argument", maker)
            named = (
                [*call.args[position:], call.keywords.get("kernel", func)] if position else [func]
            )
            switches = all(map(self._switches, kernels))
            return Launcher(spelling(named[0]), maker, False, switches=switches)
        on_grids = (self.on_grid(each, call, frame) for each in callees if type(each) is Derived)
        return next(filter(None, on_grids), None)

    def _is_traced(self, frame: Frame) -> bool:
        """It takes the framework's own values, so it runs as a part of compiled code."""
        types = (
            v for p in frame.scope.params for v in annotation_values(self._evaluator, p, frame)
        )
        return any("traced-types" in self._roles(name_of(each)) for each in types)

    def _switches(self, kernel: Value) -> bool:
        """Whether it was made with an option such as TVM-FFI, or with options of its caller's."""
        words = self._evaluator.frameworks.look_up("switching-options", maker_of(kernel))
        if not words or not isinstance(kernel, Derived) or not isinstance(kernel.term, Call):
            return False
        call, values = kernel.term, self._evaluator.values
        keys = [v for v in values(call.func, kernel.frame) if isinstance(v, Derived)]
        queue = [Written(v.term.key, v.frame) for v in keys if isinstance(v.term, Index)]
        queue += filter(None, [self.keywords(call, kernel.frame).get("options")])
        spread = [v for each in call.spread for v in values(each, kernel.frame)]
        queue += [v for v in spread if isinstance(v, Written) and isinstance(v.term, Param)]
        seen = set(queue)
        for value in (each for written in queue for each in values(*written)):
            term = value.term if isinstance(value, Written | Derived) else terms.OPAQUE
            text = str(term.value) if isinstance(term, Const) else name_of(value)
            if isinstance(term, Param) or any(word in text for word in words):
                return True
            if isinstance(value, Written | Derived) and not isinstance(term, Attr):
                parts = _inputs(term)
                queue += (more := {Written(each, value.frame) for each in parts} - seen)
                seen |= more
        return False

    def wrappers(self, index: Index, frame: Frame) -> list[Instance]:
        """The objects of the project's own, among what is indexed, that stand for a kernel."""
        values = self._evaluator.values(index.base, frame)
        return [each for each in values if isinstance(each, Instance) and self._wraps(each, 3)]

    def _wraps(self, instance: Instance, depth: int) -> bool:
        evaluator, classes = self._evaluator, self._evaluator.classes
        if classes.inherits(instance.of, "kernel-classes"):
            return True
        if not instance.made or not depth or not classes.members(instance.of, "__getitem__"):
            return False
        inner = [
            value
            for frame in classes.initialisers(instance)
            for store in frame.scope.stores
            for value in evaluator.values(store.value, frame)
        ]
        return any(
            self._is_grid_kernel(each)
            or (isinstance(each, Instance) and self._wraps(each, depth - 1))
            for each in inner
        )

    def _is_grid_kernel(self, value: Value) -> bool:
        return isinstance(value, Derived) and self._takes_grid(value.name)

    def _takes_grid(self, name: str) -> bool:
        """A launch returns the compiled kernel, and `.fn` is the kernel inside an autotuner."""
        while name.endswith((".fn", "[]")):
            name = name.removesuffix(".fn").removesuffix("[]")
        return not _ON_GRIDS.isdisjoint(self._roles(name))

    def on_grid(self, bound: Derived, call: Call | None, frame: Frame) -> Launcher | None:
        if not isinstance(index := bound.term, Index):
            return None
        is_unread = not self._roles(bound.name) and self._is_unread(index.base, bound.frame)
        if self._takes_grid(bound.name) or (
            call
            and is_unread
            and (self._has_shape(index, bound.frame, call, frame) or self._is_from_a_kernel(bound))
        ):
            is_forwarded = self._is_own_grid(index.key, bound.frame)
            return Launcher(spelling(index.base), bound.name, True, is_forwarded)
        return None

    def _is_from_a_kernel(self, bound: Derived) -> bool:
        """Whether what is indexed came from a launch, or from a call that was given a kernel."""
        assert isinstance(bound.term, Index)
        values = self._evaluator.values
        for each in values(bound.term.base, bound.frame):
            if isinstance(each, Derived) and isinstance(call := each.term, Call):
                index, frame = bare(call.func), each.frame
                if isinstance(index, Index) and self._has_shape(index, frame, call, frame):
                    return True
                if call.args and any(map(self._is_grid_kernel, values(call.args[0], frame))):
                    return True
        return False

    def _is_unread(self, term: Term, frame: Frame) -> bool:
        values = self._evaluator.values(term, frame)
        is_table = (
            isinstance(v, Instance) or isinstance(getattr(v, "term", 0), Items) for v in values
        )
        return not any(is_table)

    def _has_shape(self, index: Index, home: Frame, call: Call, frame: Frame) -> bool:
        """Whether `unknown[key](...)` is a launch. Tables are keyed by names, types and numbers."""
        if all(isinstance(each, Const) for each in call.arguments):
            return False
        if not _LAUNCH_OPTIONS.isdisjoint(call.keywords):
            return True
        shapes = {self._shape(each) for each in self._evaluator.values(index.key, home)}
        is_forwarded = (
            isinstance(bare(index.base), Param) and call.spread and any(map(is_starred, call.args))
        )
        if "grid" in shapes or "key" in shapes or not (is_forwarded or _is_dropped(call, frame)):
            return "grid" in shapes
        is_field = isinstance(bare(index.base), Attr) and not any(
            isinstance(each, External) for each in self._evaluator.values(index.base, home)
        )
        if "sizes" in shapes:
            return len(call.arguments) > 1 or any(map(is_starred, call.args)) or bool(call.spread)
        module = frame.definition.module
        return not is_field and bool(module.mentions("triton") or module.mentions("numba"))

    def _shape(self, value: Value) -> str:
        """One of "grid", "sizes" for a tuple that may be one, "key", and "" if it is not known."""
        if isinstance(value, Function):
            return "grid"
        if isinstance(value, Derived):
            is_slice = isinstance(value.term, Index) and _is_op(value.term.key, terms.SLICE)
            return (
                "grid"
                if is_slice
                else "key"
                if isinstance(value.term, Op) or value.name.endswith((".dtype", ".type"))
                else ""
            )
        if not isinstance(value, Written):
            return "key"
        term, frame = value
        if isinstance(term, Param):
            words = evidence.annotation_words(term) - {"None", "Optional"}
            return (
                "grid" if words & {"tuple", "Tuple"} and "int" in words else "key" if words else ""
            )
        if not isinstance(term, Items) or len(term.items) > 4:
            return "key"
        parts = [v for each in term.items for v in self._evaluator.values(each, frame)]
        if any(self._is_no_size(each) for each in parts):
            return "key"
        is_computed = any(_is_computed(each) for each in parts)
        return "grid" if len(term.items) == 1 or is_computed else "sizes"

    def _is_no_size(self, value: Value) -> bool:
        if isinstance(value, Written):
            return isinstance(value.term, Const) and type(value.term.value) is not int
        name = name_of(value).removesuffix("()")
        is_outside = not name.startswith(("?", "builtins.", "math.")) and "cdiv" not in name
        return (
            not isinstance(value, Derived)
            or name.endswith((".dtype", ".type"))
            or (is_outside and not name.startswith(("triton.", "torch.")))
        )

    def _is_own_grid(self, grid: Term, frame: Frame) -> bool:
        """Whether it is given to a kernel's `[]` or `run`, which this code implements."""
        every = [grid, *terms.walk(grid)] if not isinstance(bare(grid), Name) else [grid]
        for term in every:
            home: Frame | None = frame
            while home and isinstance(term, Param | Name):
                is_protocol = home.scope.name in ("__getitem__", "run") and home.definition.owner
                own = [p for p in home.scope.params[1:] if p.name == term.name]
                if is_protocol and own and (home.scope.name == "__getitem__" or _has_grid(home)):
                    return (
                        term is grid or isinstance(bare(grid), Param | Name) or own[0].kind == "**"
                    )
                home = home.closure
        return False

    def _run(self, func: Attr, call: Call, frame: Frame) -> Launcher | None:
        """`kernel.run(..., grid=, warmup=False)`, and a compiled kernel's `run`."""
        keywords = self.keywords(call, frame)
        warmup, kernel = keywords.get("warmup"), spelling(func.base)
        if warmup and isinstance(known := bare(warmup.term), Const) and known.value:
            return None
        bases = self._evaluator.values(func.base, frame)
        maker = next((each.name for each in bases if self._is_grid_kernel(each)), "")  # type: ignore[union-attr]
        is_forwarded = (
            frame.scope.name == "run"
            and _has_grid(frame)
            and bool(call.spread or "grid" in keywords)
        )
        if ("grid" in keywords and (warmup or maker or call.spread)) or (
            is_forwarded and call.spread
        ):
            is_forwarded &= not maker or frame.call is not None
            return Launcher(kernel, maker or "triton.jit", True, is_forwarded)
        is_compiled = maker.endswith("[]") or "compiled-kernels" in self._roles(maker)
        if is_compiled or "packed_metadata" in map(last_name, terms.walk(*call.args)):
            return Launcher(kernel, "triton.CompiledKernel.run", False)
        return None

    def keywords(self, call: Call, frame: Frame) -> dict[str, Written]:
        """With those that are spread from a dict that is written out."""
        found = {name: Written(term, frame) for name, term in call.keywords.items()}
        for value in (v for term in call.spread for v in self._evaluator.values(term, frame)):
            if isinstance(value, Written) and isinstance(value.term, Items):
                for key, term in zip(value.term.keys, value.term.items, strict=False):
                    if isinstance(key, Const):
                        found[str(key.value)] = Written(term, value.frame)
        return found

    def _launches_when_called(self, value: Value) -> bool:
        if "launchers" in self._roles(name_of(value)):
            return True
        if not isinstance(value, Derived) or not isinstance(value.term, Call):
            return False
        if "kernel-builders" in self._roles(value.name):
            return bool(value.term.args) and not self._builds(value)
        if value.name.endswith("()") and "kernel-builders" in self._roles(value.name[:-2]):
            makers = self._evaluator.values(value.term.func, value.frame)
            return any(isinstance(each, Derived) and self._builds(each) for each in makers)
        roles = self._roles(value.name)
        if "host-functions" in roles:
            calls = [call for body in self.bodies(*value[1:]) for call in body.calls]
            return any(last_name(call.func) == "launch" for call in calls)
        given = value.term.args if "device-code" in roles else value.term.arguments
        return "callable-kernels" in roles and bool(given)

    def bodies(self, term: Term, frame: Frame, depth: int = 6) -> Iterator[Scope]:
        """The device code behind a kernel. It is left unparsed until it is asked for here."""
        for value in self._evaluator.values(term, frame) if depth else ():
            if isinstance(value, Function):
                module, unit = value.definition.module, value.definition.unit
                whole = units.read_unit(module.source, module.units[unit], lambda _: False)
                yield from (each for each in whole if each.start == value.definition.scope.start)
            elif isinstance(value, Derived) and isinstance(value.term, Index):
                yield from self.bodies(value.term.base, value.frame, depth - 1)
            elif isinstance(value, Derived) and isinstance(value.term, Call) and value.term.args:
                yield from self.bodies(value.term.args[0], value.frame, depth - 1)

    def _builds(self, builder: Derived) -> bool:
        """TileLang's function returns a program. In the eager form it takes the tensors itself."""
        assert isinstance(builder.term, Call)
        for each in (
            self._evaluator.values(builder.term.args[0], builder.frame) if builder.term.args else ()
        ):
            if isinstance(each, Function):
                scope = each.definition.scope
                return not any(last_name(call.func) == "Kernel" for call in scope.calls)
        return True

    def is_device_code(self, frame: Frame | None) -> bool:
        while frame and (outer := frame.closure):
            for call in frame.scope.decorators:
                head = call.func.func if isinstance(call.func, Call) else call.func
                is_known = isinstance(head, Name) or last_name(head) in self._device_words
                if is_known and self._evaluator.roles(head, outer) & KERNEL_MAKERS:
                    return True
            frame = outer
        return False

    @property
    def _device_words(self) -> frozenset[str]:
        return self._evaluator.frameworks.words(*sorted(KERNEL_MAKERS))


def _inputs(term: Term) -> Iterable[Term]:
    """Of a call, its receiver and its arguments."""
    if not isinstance(term, Call):
        return term.parts()
    return [term.func.base, *term.arguments] if isinstance(term.func, Attr) else term.arguments


def _has_grid(frame: Frame) -> bool:
    """Triton calls a kernel's `run` with `grid=`."""
    takes = any(each.name == "grid" or each.kind == "**" for each in frame.scope.params)
    return takes and frame.definition.owner is not None


def _is_op(term: Term, name: str) -> bool:
    return isinstance(term, Op) and term.name == name


def _is_computed(value: Value) -> bool:
    if isinstance(value, Written):
        return isinstance(value.term, Const | Op) and value.term is not terms.OPAQUE
    return name_of(value).endswith(("cdiv()", ".numel()"))


def _is_named(term: Term) -> bool:
    """`name` or `module.name`."""
    term = bare(term)
    return _is_named(term.base) if isinstance(term, Attr) else isinstance(term, Name | terms.Import)


def _is_dropped(call: Call, frame: Frame) -> bool:
    """A launch writes to its arguments, so its result is seldom wanted."""
    return not frame.scope.users.get(call)

"""Tells kernel launches from the calls that only look like them."""

from collections.abc import Iterator
from dataclasses import dataclass

from devguard.analysis.module import Module
from devguard.analysis.parsing import references_in
from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Choice,
    Const,
    Def,
    Free,
    Index,
    Items,
    Local,
    Op,
    Param,
    Term,
    alternatives,
    bare,
    is_starred,
    last_name,
    spelling,
    walk,
)
from devguard.analysis.values import (
    Class,
    Definition,
    Frame,
    Function,
    Instance,
    Outside,
    Plain,
    Result,
    Value,
)
from devguard.summary import NO_CARRIERS

_CONTAINERS = ("builtins.", "typing.", "collections.", "weakref.", "queue.", "torch.nn.")
_NOT_SIZES = ("dtype", "type", "device", "str", "int", "float", "bool", "Any")
_COMPILED_RUN_STREAM = 3  # `compiled.run(grid_x, grid_y, grid_z, stream, ...)`


@dataclass(frozen=True, eq=False)
class Launch:
    function: Definition
    call: Call
    kernel: str
    stream: Term | None = None  # where the call names one
    is_on_grid: bool = True


class Launches:
    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self._packs = resolver.packs
        self._known = self._packs.words(
            "launchers", "callable-kernels", "kernel-builders", "kernel-modules"
        )
        self.carriers = NO_CARRIERS

    def find(self, module: Module) -> list[Launch]:
        found: dict[Call, Launch] = {}
        carrying = {unit for path, unit in self.carriers.units if path == module.path}
        for unit in sorted({*module.seeds.launches, *carrying}):
            for function in self._host_code(module, unit):
                if unit in carrying:
                    found |= {each.call: each for each in self._by_value(function)}
                found |= {each.call: each for each in self._on_grids(function)}
        return list(found.values())

    def _host_code(self, module: Module, unit: int) -> Iterator[Definition]:
        if module.is_kernel(unit):
            return
        for function in Definition.all_in(module, unit):
            outer: Definition | None = function
            # A kernel wrapper's `__getitem__` only forwards: the launch is where it is indexed.
            while outer and outer.name != "__getitem__":
                if outer.kind == "def" and "device-code" in self.resolver.decorator_roles(outer):
                    break
                outer = outer.parent
            if outer is None:
                yield function

    def _on_grids(self, function: Definition) -> Iterator[Launch]:
        for call in function.scope.calls:
            func = call.func
            if isinstance(func, Attr):
                if func.name == "run" and function.name != "run":
                    yield from self._run(function, call, func.base)
            elif not isinstance(func, Free):
                for each in alternatives(func):
                    if isinstance(each, Index) and self._is_grid_launch(each, function.frame, call):
                        yield Launch(
                            function, call, spelling(each.base), call.keywords.get("stream")
                        )
                        break

    def _run(self, function: Definition, call: Call, base: Term) -> Iterator[Launch]:
        warmup = call.keywords.get("warmup")
        if "grid" in call.keywords and not (isinstance(warmup, Const) and warmup.value):
            if warmup or self.is_kernel(base, function.frame):
                yield Launch(function, call, spelling(base))
        elif "packed_metadata" in map(last_name, walk(call)) or any(
            map(
                self.is_compiled,
                self.resolver.values(base, function.frame) if isinstance(bare(base), Call) else (),
            )
        ):
            spread = any(map(is_starred, call.args[:4]))
            stream = None if spread else call.argument(_COMPILED_RUN_STREAM)
            yield Launch(function, call, spelling(base), stream)

    def _is_grid_launch(self, index: Index, frame: Frame, call: Call | None = None) -> bool:
        shaped = _looks_like_grid(index.key)
        key = bare(index.key)
        is_name = isinstance(key, Const) or (isinstance(key, Free) and key.name in _NOT_SIZES)
        if not shaped and (is_name or (isinstance(key, Op) and isinstance(index.base, Attr))):
            return False
        known = self.is_kernel(index.base, frame)
        if known is None and not shaped and isinstance(bare(index.base), Param):
            known = any(
                self.is_kernel(index.base, each) for each in self.calls_of(frame.definition)
            )
        takes_data = call is None or not all(isinstance(each, Const) for each in call.arguments)
        return shaped and takes_data if known is None else known

    def calls_of(self, function: Definition) -> Iterator[Frame]:
        """The function as its own file calls it, to see what a parameter holds."""
        module = function.module
        for unit in module.units_mentioning(function.name):
            if module.outline.units[unit].kind != "class":
                for found in references_in(module, unit, function.name):
                    if (
                        found.role == "called"
                        and isinstance(found.site, Call)
                        and not found.is_result
                    ):
                        frame = Definition.of(module, unit, found.scope).frame
                        for value in self.resolver.values(found.term, frame):
                            if isinstance(value, Function) and value.definition is function:
                                yield self.resolver.enter(value, found.site, frame)

    def is_kernel(self, term: Term, frame: Frame) -> bool | None:
        """Whether indexing this gives a launcher. None if that cannot be told."""
        answers = {self._is_kernel_value(value) for value in self.resolver.values(term, frame)}
        return True if True in answers else False if answers == {False} else None

    def _is_kernel_value(self, value: Value) -> bool | None:
        if isinstance(value, Function):
            return bool(value.definition.decorator_heads) or None  # no plain function is indexed
        if isinstance(value, Class) or value.name.startswith(_CONTAINERS):
            return False
        if isinstance(value, Instance) and _is_table(value):
            return False
        if isinstance(value, Plain):
            return False if isinstance(value.term, Items) else None
        roles = self._packs.roles(value.name)
        return bool(roles & {"grid-kernels", "compiled-kernels"}) or self.is_compiled(value) or None

    def is_compiled(self, value: Value) -> bool:
        """A compiled Triton kernel: from `triton.compile`, `.warmup()` or a launch."""
        if not isinstance(value, Result):
            return False
        if isinstance(index := bare(value.call.func), Index):
            return self._is_grid_launch(index, value.frame)
        if last_name(value.call) == "warmup":
            return "grid" in value.call.keywords
        return "compiled-kernels" in self._packs.roles(value.name) and "triton" in value.name

    def _by_value(self, function: Definition) -> Iterator[Launch]:
        for call in function.scope.calls:
            if self.may_carry(call.func, function.module):
                for value in self.resolver.values(call.func, function.frame):
                    if self.launches_when_called(value):
                        stream = self._stream_of(call, value.name.rpartition(".")[2])
                        yield Launch(function, call, spelling(call.func), stream, is_on_grid=False)
                        break

    def _stream_of(self, call: Call, launcher: str) -> Term | None:
        """Counted from the end, since the sizes before it are often spread with `*`."""
        from_end = self._packs.stream_arguments.get(launcher)
        position = len(call.arguments) + from_end if from_end else -1
        return call.argument(position, "stream", "hStream")

    def may_carry(self, term: Term, module: Module) -> bool:
        imports, words = module.outline.imports, self._known | self.carriers.words
        return any(
            (name := last_name(each)) in words
            or any(entry.name in words for entry in imports.get(name, ()))
            or (isinstance(each, Index) and _looks_like_grid(each.key))
            for each in walk(term)
        )

    def launches_when_called(self, value: Value) -> bool:
        if isinstance(value, Outside):
            return "launchers" in self._packs.roles(value.name)
        if isinstance(value, Plain):
            return isinstance(value.term, Index) and self._is_launcher(value.term, value.frame)
        if isinstance(value, Function):  # TileLang's eager form, which takes the tensors itself
            return self.is_builder(value) and not _returns_program(value.definition)
        if not isinstance(value, Result):
            return False
        if isinstance(value.callee, Outside) and "callable-kernels" in self._packs.roles(
            value.name
        ):
            return True
        return self.is_builder(value.callee) and not self.launches_when_called(value.callee)

    def _is_launcher(self, index: Index, frame: Frame) -> bool:
        """Kept for later, `unknown[(a, b)]` is more often a lookup in a table than a launcher."""
        parts = index.key.values if isinstance(index.key, Items) else ()
        is_key = len(parts) > 1 and all(isinstance(p, Param | Local | Attr) for p in parts)
        if is_key and "kernel" not in last_name(index.base).lower():
            return bool(self.is_kernel(index.base, frame))
        return self._is_grid_launch(index, frame)

    def is_builder(self, value: Value) -> bool:
        """A function under `tilelang.jit`, whose result is a kernel."""
        if isinstance(value, Function):
            definition = value.definition
            return any(
                "kernel-builders" in self.resolver.roles(head, definition.outer_frame)
                or last_name(head) in self.carriers.decorators
                for head, _ in definition.decorator_heads
            )
        builds = isinstance(value, Result) and "kernel-builders" in self._packs.roles(value.name)
        return builds and isinstance(value, Result) and bool(value.call.args)


def _is_table(instance: Instance) -> bool:
    """Its class can be indexed, in a file that has nothing to do with kernels."""
    module, unit = instance.definition.module, instance.definition.unit
    is_indexed = (unit, "__getitem__") in module.outline.binders
    return is_indexed and not module.contains(-1, "grid", "kernel", "Kernel", "launch", "triton")


def _returns_program(definition: Definition) -> bool:
    module, unit = definition.module, definition.unit
    return module.contains(unit, "prim_func") or not module.contains(unit, ".Kernel(")


def _looks_like_grid(key: Term) -> bool:
    """A tuple of sizes, a function, or anything named after a grid."""
    if any("grid" in last_name(each).lower() for each in _grid_parts(key)):
        return True
    for each in alternatives(key):
        if isinstance(each, Items) and each.kind == "tuple" and 1 <= len(each.values) <= 4:
            parts = [bare(part) for part in each.values]
            if any(_is_not_size(part) for part in parts):
                continue
            # A tuple in a variable is as likely to be a cache key, unless it is plainly a grid.
            if each is key or len(parts) == 1 or "cdiv" in map(last_name, parts):
                return True
        elif isinstance(each, Def):
            return True
    return False


def _grid_parts(key: Term) -> Iterator[Term]:
    """The key, and what it is a slice or a copy of, as in `tuple(grid[:3])`."""
    for term in walk(key, (Local, Choice)):
        yield term
        if isinstance(term, Index) and isinstance(term.key, Op) and term.key.name == "Slice":
            yield from walk(term.base, (Local, Choice, Items, Op))
        elif isinstance(term, Call) and last_name(term) == "tuple" and term.args:
            yield from _grid_parts(term.args[0])


def _is_not_size(term: Term) -> bool:
    name = last_name(term)
    if isinstance(term, Const):
        return not isinstance(term.value, int)
    if isinstance(term, Call):  # `type(x)`, or an object such as `OptLevel(2)`
        return name == "type" or name[:1].isupper()
    return name in _NOT_SIZES

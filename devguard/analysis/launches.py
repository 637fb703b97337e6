"""Tells kernel launches from the calls that only look like them."""

from collections.abc import Iterator
from dataclasses import dataclass

from devguard.analysis.mentions import users
from devguard.analysis.module import Module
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
    last_name,
    spelling,
    walk,
)
from devguard.analysis.values import (
    Class,
    Definition,
    Frame,
    Function,
    Outside,
    Plain,
    Result,
    Value,
)

_CONTAINERS = ("builtins.", "typing.", "collections.", "weakref.", "queue.", "torch.nn.")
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
        self._resolver = resolver
        self._packs = resolver.packs
        self._words = set(self._packs.words("launchers", "callable-kernels", "kernel-builders"))

    def find(self) -> list[Launch]:
        found: dict[Call, Launch] = {}
        carriers: list[tuple[Module, int]] = []
        for module in self._resolver.package.modules.values():
            if seeds := module.record.seeds:
                carriers += [(module, unit) for unit in seeds.carriers]
                for unit in seeds.launches:
                    for function in self._host_code(module, unit):
                        found.update((each.call, each) for each in self._on_grids(function))
        for module, unit in self._spread(carriers):
            for function in self._host_code(module, unit):
                found.update((each.call, each) for each in self._on_grids(function))
                found.update((each.call, each) for each in self._by_value(function))
        return list(found.values())

    def _host_code(self, module: Module, unit: int) -> Iterator[Definition]:
        if module.is_kernel(unit):
            return
        for function in Definition.all_in(module, unit):
            outer: Definition | None = function
            # A kernel wrapper's `__getitem__` only forwards: the launch is where it is indexed.
            while outer and outer.name != "__getitem__":
                if outer.kind == "def" and "device-code" in self._resolver.decorator_roles(outer):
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
        elif any(last_name(argument) == "packed_metadata" for argument in call.args):
            yield Launch(function, call, spelling(base), call.argument(_COMPILED_RUN_STREAM))

    def _is_grid_launch(self, index: Index, frame: Frame, call: Call | None = None) -> bool:
        shaped = _looks_like_grid(index.key)
        key = bare(index.key)
        if not shaped and (
            isinstance(key, Const) or (isinstance(key, Op) and isinstance(index.base, Attr))
        ):
            return False
        known = self.is_kernel(index.base, frame)
        if known is None and not shaped and isinstance(bare(index.base), Param):
            known = any(
                self.is_kernel(index.base, each) for each in self._calls_of(frame.definition)
            )
        return shaped and (call is None or bool(call.arguments)) if known is None else known

    def _calls_of(self, function: Definition) -> Iterator[Frame]:
        """The function as its own file calls it, to see what a parameter holds."""
        module = function.module
        for unit in dict.fromkeys(each.unit for each in module.mentions(function.name)):
            if module.outline.units[unit].kind != "class":
                for found in module.references(unit, function.name):
                    if (
                        found.role == "called"
                        and isinstance(found.site, Call)
                        and not found.is_result
                    ):
                        frame = Definition.of(module, unit, found.scope).frame
                        for value in self._resolver.values(found.term, frame):
                            if isinstance(value, Function) and value.definition is function:
                                yield self._resolver.enter(value, found.site, frame)

    def is_kernel(self, term: Term, frame: Frame) -> bool | None:
        """Whether indexing this gives a launcher. None if that cannot be told."""
        answers = {self._is_kernel_value(value) for value in self._resolver.values(term, frame)}
        return True if True in answers else False if answers == {False} else None

    def _is_kernel_value(self, value: Value) -> bool | None:
        if isinstance(value, Function):
            return bool(value.definition.decorator_heads) or None  # no plain function is indexed
        if isinstance(value, Class) or value.name.startswith(_CONTAINERS):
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
            if self._may_carry(call.func, function.module):
                for value in self._resolver.values(call.func, function.frame):
                    if self._launches_when_called(value):
                        position = self._packs.stream_arguments.get(
                            value.name.rpartition(".")[2], -1
                        )
                        stream = call.argument(position, "stream", "hStream")
                        yield Launch(function, call, spelling(call.func), stream, is_on_grid=False)
                        break

    def _may_carry(self, term: Term, module: Module) -> bool:
        imports = module.outline.imports
        return any(
            (name := last_name(each)) in self._words
            or any(entry.name in self._words for entry in imports.get(name, ()))
            or (isinstance(each, Index) and _looks_like_grid(each.key))
            for each in walk(term)
        )

    def _launches_when_called(self, value: Value) -> bool:
        if isinstance(value, Outside):
            return "launchers" in self._packs.roles(value.name)
        if isinstance(value, Plain):
            return isinstance(value.term, Index) and self._is_grid_launch(value.term, value.frame)
        if isinstance(value, Function):  # TileLang's eager form, which takes the tensors itself
            return self._is_builder(value) and not _returns_program(value.definition)
        if not isinstance(value, Result):
            return False
        if isinstance(value.callee, Outside) and "callable-kernels" in self._packs.roles(
            value.name
        ):
            return True
        return self._is_builder(value.callee) and not self._launches_when_called(value.callee)

    def _is_builder(self, value: Value) -> bool:
        """A function under `tilelang.jit`, whose result is a kernel."""
        if isinstance(value, Function):
            definition = value.definition
            return any(
                "kernel-builders" in self._resolver.roles(head, definition.outer_frame)
                or last_name(head) in self._decorators
                for head, _ in definition.decorator_heads
            )
        builds = isinstance(value, Result) and "kernel-builders" in self._packs.roles(value.name)
        return builds and isinstance(value, Result) and bool(value.call.args)

    _decorators: frozenset[str] = frozenset()  # the project's own wrappers of a builder

    def _spread(self, carriers: list[tuple[Module, int]]) -> list[tuple[Module, int]]:
        """Adds the units that use a name to which a carrier hands a launcher on."""
        followed: set[tuple[Module, str]] = set()
        for module, unit in carriers:
            for name, is_global in self._handed_on(module, unit):
                if (module, name) not in followed:
                    followed.add((module, name))
                    self._words.add(name)
                    if is_global:
                        found = [
                            (u.module, u.unit) for u in users(self._resolver.package, module, name)
                        ]
                    else:
                        found = [(module, mention.unit) for mention in module.mentions(name)]
                    carriers += [
                        each for each in found if each[0].outline.units[each[1]].kind != "class"
                    ]
        return list(dict.fromkeys(carriers))

    def _handed_on(self, module: Module, unit: int) -> Iterator[tuple[str, bool]]:
        if module.is_kernel(unit):
            own = Definition.of(module, unit, 1)
            if self._is_builder(Function(own)):
                yield own.name, own.parent is None
            return
        for function in Definition.all_in(module, unit):
            scope, frame = function.scope, function.frame
            for store in scope.stores:
                if self._holds(store.value, frame):
                    target = store.target.base if isinstance(store.target, Index) else store.target
                    yield last_name(target), isinstance(target, Free) and not function.owner
            returned = [term for _, term in scope.returns if self._holds(term, frame)]
            if any(self._is_builder(v) for t in returned for v in self._resolver.values(t, frame)):
                self._decorators |= {function.name}
            if function.kind == "def" and (returned or self._is_builder(Function(function))):
                yield function.name, function.parent is None

    def _holds(self, term: Term, frame: Frame, depth: int = 2) -> bool:
        if not self._may_carry(term, frame.definition.module):
            return False
        for value in self._resolver.values(term, frame):
            if self._launches_when_called(value) or self._is_builder(value):
                return True
            if self._packs.roles(value.name) & {"callable-kernels", "kernel-builders"}:
                return isinstance(value, Outside)
            if isinstance(value, Result) and value.name.endswith("RawModule"):
                return True
            if depth and isinstance(value, Plain) and isinstance(value.term, Items):
                if any(self._holds(each, value.frame, depth - 1) for each in value.term.values):
                    return True
        return False


def _returns_program(definition: Definition) -> bool:
    return definition.module.contains(definition.unit, "prim_func")


def _looks_like_grid(key: Term) -> bool:
    """A tuple of sizes, a function, or anything named after a grid."""
    if any("grid" in last_name(each).lower() for each in walk(key, (Local, Choice))):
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


def _is_not_size(term: Term) -> bool:
    if isinstance(term, Const):
        return not isinstance(term.value, int)
    kinds = ("dtype", "type", "device", "str", "int", "float", "bool", "Any")
    return last_name(term) in kinds and not isinstance(term, Call) or last_name(term) == "type"

"""The units that a unit may run. It says where to look for the ways that pass through a file."""

from collections.abc import Iterator

from devguard.linter.findings import Place
from devguard.linter.semantic.evaluator import Budget, Evaluator
from devguard.linter.semantic.modules import Definition, Module
from devguard.linter.semantic.package import Package
from devguard.linter.semantic.values import (
    Class,
    Derived,
    Frame,
    Function,
    Instance,
    Value,
    Written,
    open_frame,
)
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Import,
    Name,
    Param,
    Term,
    bare,
    last_name,
    walk,
)

_UNNAMED = ("__call__", "forward", "backward", "__enter__")


def units_below(package: Package, module: Module, unit: int) -> set[Place]:
    evaluator, found = Evaluator(package, Budget()), set[Place]()
    for frame in () if module.is_kernel(unit) else map(open_frame, module.definitions(unit)):
        called = {call.func for call in frame.scope.calls}
        for term in {*called, *_handed_on(evaluator, frame)}:
            evaluator.budget.renew()
            for value in evaluator.values(term, frame):
                found.update(_run_by(evaluator, value, is_only_made=term in called))
            if isinstance(term, Attr) and term in called:
                found.update(_by_name(evaluator, term, frame))
    return found


def _handed_on(evaluator: Evaluator, frame: Frame) -> Iterator[Term]:
    """The names, methods and new objects that it passes or keeps, and does not just call."""
    scope, inspectors = frame.scope, evaluator.frameworks.words("inspectors")
    looked_at = [p.annotation for child in scope.children for p in child.params if p.annotation]
    looked_at += [c.args[-1] for c in scope.calls if c.args and last_name(c.func) in inspectors]
    idle = {term for each in looked_at if not isinstance(each, Call) for term in walk(each)}
    for term, users in scope.users.items():
        if term in idle or all(isinstance(each, Attr) for each in users):
            continue
        if isinstance(term, Attr):
            is_wanted = isinstance(bare(term.base), Name) or [bare(term.base)] == scope.params[:1]
        elif isinstance(term, Call):
            is_wanted = isinstance(term.func, Name) and any(type(u) is Call for u in users)
        else:
            is_wanted = isinstance(term, Name)
        if is_wanted and any(getattr(each, "func", None) is not term for each in users):
            yield term


def _run_by(
    evaluator: Evaluator, value: Value, depth: int = 4, is_only_made: bool = False
) -> Iterator[Place]:
    given: list[Written | Value] = []  # a wrapper runs what it was given
    if isinstance(value, Function):
        yield value.definition.module.path, value.definition.unit
        makers = [each for each in (value.closure, value.closure.closure) if each and each.call]
        given = [argument for each in makers for argument in each.arguments.values()]
        if isinstance(value.receiver, Instance) and value.receiver.made:
            yield from _methods(evaluator, value.receiver.of, ())
        elif isinstance(value.receiver, Instance) and value.definition.scope.name == "forward":
            yield from _methods(evaluator, value.receiver.of, ("backward",))  # by `apply`
    elif isinstance(value, Class) and is_only_made:
        for of in evaluator.classes.own_lineage(value):
            yield from _named(of.definition.module, "__init__", of.definition.unit)
    elif isinstance(value, Class | Instance):
        yield from _methods(evaluator, value.of if isinstance(value, Instance) else value, _UNNAMED)
        if isinstance(value, Instance) and value.made and isinstance(value.made.term, Call):
            given = [Written(term, value.made.frame) for term in value.made.term.args[:1]]
    for each in given if depth else ():
        for inner in evaluator.values(*each) if isinstance(each, Written) else ():
            yield from _run_by(evaluator, inner, depth - 1) if type(inner) is Function else ()


def _methods(evaluator: Evaluator, of: Class, unnamed: tuple[str, ...]) -> Iterator[Place]:
    """Those that run without being named, and those that a base class may call."""
    lineage = [each.definition for each in evaluator.classes.own_lineage(of)]
    for position, each in enumerate(lineage):
        yield each.module.path, each.unit
        for index, unit in enumerate(each.module.units):
            if unit.owner == each.unit and unit.name:
                bases = lineage[position + 1 :]
                if unit.name in unnamed or any(_reads(base, unit.name) for base in bases):
                    yield each.module.path, index


def _reads(of: Definition, word: str) -> bool:
    units = of.module.units
    return any(
        units[u].owner == of.unit and units[u].name != word for u in of.module.mentions(word)
    )


def _by_name(evaluator: Evaluator, term: Attr, frame: Frame) -> Iterator[Place]:
    """A method of a receiver whose class is not known, in the classes that the file names."""
    package, module = evaluator.package, frame.definition.module
    if any(map(_is_open, evaluator.typed(term.base, frame))):
        imports = (t for u in module.mentions("import") for t in _imports(module, u))
        homes = map(package.module_at, (package.find(module, each.module) for each in imports))
        for home in {module, *filter(None, homes)}:
            yield from _named(home, term.name)


def _is_open(value: Value) -> bool:
    if isinstance(value, Derived):
        return value.name.startswith("?")
    is_given = isinstance(value, Written) and isinstance(value.term, Param)
    return is_given or (isinstance(value, Instance) and not value.made)


def _named(module: Module, name: str, owner: int | None = None) -> Iterator[Place]:
    for index, unit in enumerate(module.units):
        if unit.name == name and (unit.owner == owner or (owner is None and unit.owner >= 0)):
            yield module.path, index


def _imports(module: Module, unit: int) -> list[Import]:
    terms = () if module.units[unit].name else module.definitions(unit)[0].scope.users
    return [term for term in terms if isinstance(term, Import)]


def overrides(package: Package, module: Module) -> set[Place]:
    """The methods of subclasses that the classes of this file may call."""
    found = set[Place]()
    for index in (n for n, unit in enumerate(module.units) if unit.kind == "class"):
        base, names, homes = module.definitions(index)[-1], [module.units[index].name], {module}
        for name in names:
            for home in {*homes, *package.with_word("imported", name)}:
                heirs = {u for u in home.mentions(name) if home.units[u].kind == "class"}
                names += sorted({home.units[u].name for u in heirs} - {*names})
                homes |= {home} if heirs else set()
                members = ((n, u.name) for n, u in enumerate(home.units) if u.owner in heirs)
                found.update((home.path, n) for n, word in members if _reads(base, word))
    return found

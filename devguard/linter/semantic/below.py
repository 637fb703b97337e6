"""The units that a unit may run. It says where to look for the ways that pass through a file."""

from collections.abc import Iterator

from devguard.linter.semantic import classes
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
from devguard.linter.syntax.terms import Attr, Call, Import, Name, Param, Term, bare

_RUN_UNNAMED = ("__init__", "__call__", "forward", "backward", "__enter__")


def units_below(package: Package, module: Module, unit: int) -> set[tuple[str, int]]:
    evaluator, found = Evaluator(package, Budget()), set[tuple[str, int]]()
    for frame in () if module.is_kernel(unit) else map(open_frame, module.definitions(unit)):
        for term in _callable_terms(frame):
            evaluator.budget.renew()
            for value in evaluator.values(term, frame):
                found.update((d.module.path, d.unit) for d in _definitions(evaluator, value))
            if isinstance(term, Attr):
                found.update(_by_name(evaluator, term, frame))
    return found


def _callable_terms(frame: Frame) -> Iterator[Term]:
    """What it calls, and the names and methods that it hands on."""
    yield from (call.func for call in frame.scope.calls)
    for term, users in frame.scope.users.items():
        is_handed = any(not isinstance(each, Attr) for each in users)
        is_method = isinstance(term, Attr) and isinstance(bare(term.base), Name)
        is_own = isinstance(term, Attr) and [bare(term.base)] == frame.scope.params[:1]
        if is_handed and (isinstance(term, Name | Import) or is_method or is_own):
            yield term


def _definitions(evaluator: Evaluator, value: Value, depth: int = 4) -> Iterator[Definition]:
    if isinstance(value, Function):
        yield value.definition
        # A wrapper runs what it was given.
        given = value.closure.arguments.values() if depth and value.closure.call else ()
        outer = value.closure.closure
        for each in (*given, *(outer.arguments.values() if depth and outer and outer.call else ())):
            for inner in evaluator.values(*each) if isinstance(each, Written) else ():
                yield from _definitions(evaluator, inner, depth - 1)
        if (
            isinstance(value.receiver, Instance)
            and value.definition.scope.name == "forward"
            and depth
        ):
            yield from _definitions(evaluator, value.receiver, 0)
    elif isinstance(value, Class | Instance):
        of = value.of if isinstance(value, Instance) else value
        for name in _RUN_UNNAMED:
            for each in evaluator.classes.own_lineage(of):
                yield from _methods(each, name)
        if (
            isinstance(value, Instance)
            and value.made
            and isinstance(value.made.term, Call)
            and depth
        ):
            for term in value.made.term.args[:1]:
                for inner in evaluator.values(term, value.made.frame):
                    yield from _definitions(evaluator, inner, 0) if type(inner) is Function else ()


def _methods(of: Class, name: str) -> Iterator[Definition]:
    return (body.definition for body in classes.bodies(of, name) if name in body.scope.final)


def _by_name(evaluator: Evaluator, term: Attr, frame: Frame) -> Iterator[tuple[str, int]]:
    """An override in a subclass, or a method of a receiver whose type is not known."""
    package, module = evaluator.package, frame.definition.module
    if not any(isinstance(u, Call) and u.func is term for u in frame.scope.users[term]):
        return
    homes = []
    for base in evaluator.typed(term.base, frame):
        if isinstance(base, Instance) and not base.made:
            homes += _subclass_files(package, base.of.definition)
        elif isinstance(base, Derived) or (isinstance(base, Written) and type(base.term) is Param):
            imports = (t for u in module.mentions("import") for t in _imports(module, u))
            places = [
                package.find(module, each.module) for each in imports if each.name[:1].isupper()
            ]
            homes += [module, *filter(None, map(package.module_at, places))]
    for home in dict.fromkeys(homes):
        members = (n for n, u in enumerate(home.units) if u.name == term.name and u.owner >= 0)
        yield from ((home.path, n) for n in members)


def _imports(module: Module, unit: int) -> list[Import]:
    is_plain = not module.units[unit].name
    return [t for t in module.definitions(unit)[0].scope.users if isinstance(t, Import)] * is_plain


def _subclass_files(package: Package, of: Definition) -> list[Module]:
    names, homes = [of.scope.name], [of.module]
    for name in names:
        for home in (*homes, *package.with_word("imported", name)):
            heirs = [home.units[u] for u in home.mentions(name) if home.units[u].kind == "class"]
            names += [each.name for each in heirs if each.name not in names]
            homes += [home] * (bool(heirs) and home not in homes)
    return homes

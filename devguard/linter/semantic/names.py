"""Finds what a name is bound to: in enclosing scopes, in its module, and in other modules."""

import builtins
import os
from functools import cache

from devguard.linter.semantic.modules import Definition, Module
from devguard.linter.semantic.package import Location, Package
from devguard.linter.semantic.values import External, Frame, Namespace, Written, open_frame
from devguard.linter.syntax import search
from devguard.linter.syntax.outline import NO_CLASS
from devguard.linter.syntax.terms import Call, Import, Local, Name, Scope, Term, bare, last_name

GUARD_COPY = "__devguard__"  # what `devguard vendor` writes binds this name
Binding = Written | External | Namespace


def home_of(name: str, frame: Frame) -> Frame | None:
    """The frame of the function that has this variable, or None for a global."""
    each: Frame | None = frame
    while each and each.scope.declared.get(name) != "global":
        scope = each.scope
        if scope.kind in ("def", "lambda") and name in scope.bindings.keys() - scope.declared:
            return each
        each = each.closure
    return None


def lookup(package: Package, name: str, frame: Frame) -> list[Binding]:
    module, unit = frame.definition.module, frame.definition.unit
    if home := home_of(name, frame):
        return _variable(name, home, frame)
    owner = module.units[unit].owner
    if frame.scope.kind == "top" and owner != NO_CLASS:
        earlier = [each for each in module.candidates(name, owner) if each < unit]
        if found := _last_bound(module, earlier, name):
            return [*found]
    # A module's top level sees only what stands above it. A function sees the final value.
    limit = unit if frame.definition.is_module else len(module.units)
    if found := global_name(package, module, name, limit):
        return found
    if hasattr(builtins, name):
        return [External(f"builtins.{name}")]
    # Where a module binds it on some paths only, the others would raise.
    return [] if frame.definition.is_module and name in frame.scope.bindings else [External(name)]


def _variable(name: str, home: Frame, reader: Frame) -> list[Binding]:
    """What it held where the reader was defined, and whatever is assigned to it later."""
    terms, inner = home.scope.bindings[name], reader
    while inner is not home and inner.closure and inner.closure is not home:
        inner = inner.closure
    if inner is not home and name in inner.scope.captured:
        start, end = inner.scope.start, _last_use(inner.scope, home.scope)
        later = [each for each in terms if isinstance(each, Local) and start < each.at < end]
        terms = [inner.scope.captured[name], *later]
    found: list[Binding] = [Written(term, home) for term in terms]
    for child in home.scope.children:
        if child.declared.get(name) == "nonlocal":
            found += _assigned(name, home.nested(home.definition.sibling(child)))
    return found


def _last_use(function: Scope, home: Scope) -> int:
    """The end of the last statement or loop that calls it, unless it is also kept."""
    held = [function.define, *home.users.get(function.define, ())]
    users = [user for each in held for user in home.users.get(each, ()) if user not in held]
    statements = [each.statement if isinstance(each, Call) else None for each in users]
    ends = []
    for each, user in zip(statements, users, strict=True):
        if each is None or home.users.get(user) or last_name(getattr(user, "func", user)) in ADDERS:
            return home.end + 1
        ends.append(each.end)
        while each := each.parent:
            ends += [each.end] * (each.kind in ("For", "While"))
    return max(ends, default=home.end + 1)


def _assigned(name: str, frame: Frame) -> list[Binding]:
    return [Written(term, frame) for term in frame.scope.bindings.get(name, ())]


def _last_bound(module: Module, units: list[int], name: str) -> list[Binding]:
    """Where that unit leaves the name alone, its term falls back on the units above it."""
    for unit in reversed(units):
        top = module.definitions(unit)[0]
        if name in top.scope.final:
            return [Written(top.scope.final[name], open_frame(top))]
    return []


def global_name(
    package: Package, module: Module, name: str, limit: int, seen: set[str] | None = None
) -> list[Binding]:
    found = _last_bound(module, [unit for unit in module.candidates(name) if unit < limit], name)
    if limit == len(module.units) and not any(map(_is_fixed, found)):
        for definition in global_writers(module, name):
            found += _assigned(name, open_frame(definition))
    seen = {module.path} if seen is None else seen
    for entry in () if found else star_imports(module):
        origin = package.module_at(package.find(module, entry.module))
        if origin and origin.path not in seen and is_star_exported(origin, name):
            seen.add(origin.path)
            found += global_name(package, origin, name, len(origin.units), seen)
    return found


def _is_fixed(binding: Binding) -> bool:
    """An import or a `def`, which functions do not rebind."""
    assert isinstance(binding, Written)
    top = binding.frame.definition
    return isinstance(bare(binding.term), Import) or bool(top.module.units[top.unit].name)


def global_writers(module: Module, name: str) -> list[Definition]:
    units = [unit for unit in module.mentions("global") if unit in module.mentions(name)]
    every = [definition for unit in units for definition in module.definitions(unit)]
    return [each for each in every if each.scope.declared.get(name) == "global"]


def star_imports(module: Module) -> list[Import]:
    tops = [module.definitions(unit)[0].scope for unit in module.candidates("*")]
    bound = [bare(term) for top in tops for term in top.bindings.get("*", ())]
    return [term for term in bound if isinstance(term, Import)]


def is_star_exported(module: Module, name: str) -> bool:
    return name in (module.exports or ()) or not name.startswith("_")


def imported(package: Package, entry: Import, importer: Module) -> list[Binding]:
    location = package.find(importer, entry.module)
    if location is None:
        return [External(".".join(filter(None, (entry.module.strip("."), entry.name))))]
    if not entry.name:
        return [Namespace(location)]
    # In `__init__.py`, `from . import name` is the submodule, whatever the file then binds.
    submodule = package.child(location, entry.name) if location == importer.path else None
    return [Namespace(submodule)] if submodule else member(package, location, entry.name)


def member(package: Package, location: Location, name: str) -> list[Binding]:
    """An attribute of a module."""
    module = package.module_at(location)
    if listed := module and as_listed(package, module, name):
        return [listed]
    if found := module and global_name(package, module, name, len(module.units)):
        return found
    submodule = package.child(location, name)
    return [Namespace(submodule) if submodule else External(f"{package.dotted(location)}.{name}")]


def as_listed(package: Package, module: Module, name: str) -> External | None:
    """A global that the config describes, or one of a copy of devguard's guard, is not read."""
    if package.frameworks.roles(f"devguard.{name}") & {"any-guards", "guard-decorators"}:
        is_copy = module.candidates(GUARD_COPY) and name in (module.exports or ())
        if is_copy or package.dotted(module.path).startswith("devguard.runtime"):
            return External(f"devguard.{name}")
    own = f"{os.path.basename(package.top)}.{name}"
    if module.is_init and module.folder == package.top and package.frameworks.is_device_code(own):
        return External(own)  # `helion.kernel`, in Helion's own source
    dotted = f"{package.dotted(module.path)}.{name}" if package.frameworks.configured else ""
    return External(dotted) if package.frameworks.is_configured(dotted) else None


def reads(name: str, frame: Frame) -> list[Written]:
    """The terms in the frame's scope, and in those nested in it, that read this name from it."""
    found = [Written(t, frame) for t in frame.scope.named.get(name, ()) if isinstance(t, Name)]
    for child in frame.scope.children:
        if not _hides(child, name):
            found += reads(name, frame.nested(frame.definition.sibling(child)))
    return found


def _hides(scope: Scope, name: str) -> bool:
    return scope.kind != "class" and name in scope.bindings and name not in scope.declared


@cache
def may_assign(module: Module, word: str) -> list[int]:
    """The units in which the word may be assigned to, or be given an item."""
    source = module.source

    def is_changed(at: int) -> bool:
        following = search.after(source, at + len(word))
        return following.startswith(_CHANGES) or search.may_be_target(source, at)

    return [unit for unit, at in module.mentions(word).items() if any(map(is_changed, at))]


ADDERS = ("append", "add", "insert", "setdefault", "appendleft", "extend", "update")
_CHANGES = tuple(f".{name}" for name in ADDERS)


def is_global(term: Term, frame: Frame) -> bool:
    return isinstance(term, Name) and home_of(term.name, frame) is None

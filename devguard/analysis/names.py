"""Finds where a name is bound: in an enclosing function, a module or a class."""

import builtins
from collections.abc import Iterator

from devguard.analysis.module import Module, remembered
from devguard.analysis.package import Package, star_exports
from devguard.analysis.syntax.facts import Attr, Free, Imported, Term, spelling
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.analysis.values import (
    ANYTHING,
    Class,
    Definition,
    Frame,
    Function,
    Namespace,
    Outside,
    Placed,
    Value,
)

# Either known already, or a term that has yet to be resolved.
Binding = Value | Placed


def defined(definition: Definition, closure: Frame | None = None) -> Value:
    return Class(definition) if definition.kind == "class" else Function(definition, closure)


def enclosing(frame: Frame) -> Iterator[Frame]:
    """The frame, then those of the scopes round it in its unit."""
    while True:
        yield frame
        definition = frame.definition
        if definition.index == 0 or definition.is_outlined:
            return
        frame = frame.closure or definition.outer_frame


def free_name(package: Package, name: str, frame: Frame) -> list[Binding]:
    for outer in list(enclosing(frame))[1:]:
        scope = outer.definition.scope
        if scope.kind in ("def", "lambda") and name in scope.names:
            return [(scope.names[name], outer)]
    here = frame.definition
    module, owner = here.module, here.outlined.owner
    if here.index == 0:  # code that runs on import sees only what is above it
        found = member(module, owner, name, here.unit) if owner != NO_CLASS else []
        found = found or global_name(package, module, name, here.unit)
    else:
        found = global_name(package, module, name)
    if not found and hasattr(builtins, name):
        return [Outside(f"builtins.{name}")]
    return found


def global_name(package: Package, module: Module, name: str, before: int = -1) -> list[Binding]:
    if package.packs.is_configured(dotted := f"{package.dotted(module.path)}.{name}"):
        return [Outside(dotted)]
    found = member(module, NO_CLASS, name, before) or _starred(package, module, name, {module})
    for unit in dict.fromkeys(module.outline.global_binders.get(name, ())):
        for definition in Definition.all_in(module, unit)[1:]:
            for store in definition.scope.stores:
                if isinstance(store.target, Free) and store.target.name == name:
                    found.append((store.value, definition.frame))
            if isinstance(imported := _imported_as(definition, name), Imported):
                found.append((imported, definition.frame))
    return found


def _imported_as(definition: Definition, name: str) -> Term | None:
    return getattr(definition.scope.names.get(name), "value", None)


def member(module: Module, owner: int, name: str, before: int = -1) -> list[Binding]:
    """The last binding in a module or top-level class. Its term leads to any earlier one."""
    outline = module.outline
    for index in reversed(outline.binders.get((owner, name), ())):
        kind = outline.units[index].kind
        if 0 <= before <= index:
            continue
        if kind in ("def", "class"):
            return [defined(Definition.of(module, index, 1))]
        top = Definition.of(module, index, 0)
        if kind == "import":
            return [(_import_term(module, index, name), top.frame)]
        if name in top.scope.names:
            return [(top.scope.names[name], top.frame)]
    return []


@remembered
def _import_term(module: Module, unit: int, name: str) -> Imported:
    """Always the same term, so that a cycle of imports is seen to be one."""
    entry = next(each for each in module.outline.imports[name] if each.unit == unit)
    return Imported(entry.module, entry.name)


def _starred(package: Package, module: Module, name: str, seen: set[Module]) -> list[Binding]:
    for entry in reversed(module.outline.imports.get("*", ())):
        origin = package.module_at(package.find(module, entry.module))
        if origin is None and package.packs.roles(f"{entry.module}.{name}"):
            return [Outside(f"{entry.module}.{name}")]
        if origin and origin not in seen and star_exports(origin, name):
            seen.add(origin)
            if found := member(origin, NO_CLASS, name) or _starred(package, origin, name, seen):
                return found
    return []


def imported(package: Package, term: Imported, importer: Module) -> list[Binding]:
    location = package.find(importer, term.module)
    if location is None:
        return [Outside(f"{term.module}.{term.name}".strip("."))]
    if not term.name:
        return [Namespace(location)]
    submodule = package.child(location, term.name) if location == importer.path else None
    return [Namespace(submodule)] if submodule else in_namespace(package, location, term.name)


def in_namespace(package: Package, location: str, name: str) -> list[Binding]:
    module = package.module_at(location)
    if module and (found := global_name(package, module, name)):
        return found
    if submodule := package.child(location, name):
        return [Namespace(submodule)]
    # A compiled extension, or a name that a module's `__getattr__` makes up.
    return [Outside(f"{package.dotted(location)}.{name}", ANYTHING)]


def configured(package: Package, term: Attr, frame: Frame) -> str:
    """The name that the config gives to something like `library.function`, if it does."""
    if not package.packs.configured or not isinstance(term.base, Free | Attr):
        return ""
    dotted = f"{package.dotted(frame.definition.module.path)}.{spelling(term)}"
    if isinstance(term.base, Free):
        home, name = package.binder(frame.definition.module, term.base.name)
        dotted = f"{package.dotted(home.path)}.{name}.{term.name}"
    return dotted if package.packs.is_configured(dotted) else ""

"""What to call a guard in one function, and the import that gives it that name."""

from itertools import chain, count

from devguard.linter.errors import SourceError
from devguard.linter.fix.guard_choice import Guard
from devguard.linter.fix.plan import ancestors
from devguard.linter.semantic.names import home_of
from devguard.linter.semantic.values import Frame
from devguard.linter.syntax.terms import Import, Local, Statement, Term, bare


def name_for(guard: Guard, frame: Frame, places: list[Statement]) -> tuple[str, str]:
    """The import is empty if the name is in sight already at all those statements."""
    plain = guard.member or guard.origin
    if not guard.member and all(_is_imported_above(plain, frame, each) for each in places):
        return plain, ""
    if guard.bound_as and not home_of(guard.bound_as, frame) and _is_bound_in_time(guard, frame):
        return guard.bound_as, ""
    if not guard.origin:
        raise SourceError("the guard's name is taken, or is defined too late")
    names = chain([plain, f"_{plain}"], (f"_{plain}{number}" for number in count(2)))
    name = next(each for each in names if _is_free(each, guard, frame))
    line = f"from {guard.origin} import {plain}" if guard.member else f"import {plain}"
    return name, line if name == plain else f"{line} as {name}"


def _is_module(term: Term, name: str) -> bool:
    return isinstance(entry := bare(term), Import) and (entry.module, entry.name) == (name, "")


def _is_imported_above(name: str, frame: Frame, statement: Statement) -> bool:
    """By the function itself, or by one round it."""
    home = home_of(name, frame)
    bound = home.scope.bindings[name] if home else []
    return all(_is_module(term, name) for term in bound) and any(
        sibling.kind == "Import" and sibling.start <= term.at <= sibling.end <= each.start
        for term in bound
        if isinstance(term, Local)
        for each in (statement, *ancestors(statement))
        for sibling in each.block
    )


def _is_bound_in_time(guard: Guard, frame: Frame) -> bool:
    """False if something that runs on import could reach the function before the name exists."""
    module, user = frame.definition.module, frame.definition.unit
    bound_at = min(module.candidates(guard.bound_as), default=0)
    between = (each for each in range(user, bound_at) if module.units[each].kind == "other")
    return bound_at <= user or bool(guard.form and not any(module.holds(u, "(") for u in between))


def _is_free(name: str, guard: Guard, frame: Frame) -> bool:
    """A module that the file imports too late, or only for its types, can be imported again."""
    module = frame.definition.module
    if guard.member:
        return not module.mentions(name)
    tops = [module.definitions(unit)[0].scope for unit in module.candidates(name)]
    bound = [term for top in tops for term in top.bindings.get(name, ())]
    return not home_of(name, frame) and all(_is_module(term, guard.origin) for term in bound)

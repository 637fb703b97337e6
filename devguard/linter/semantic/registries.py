"""Recognises a function that is registered as another implementation of a dispatched one.

The way from the registry to the call runs through objects that all dispatchers share, so following
it would mix the callers of every one of them.
"""

from collections.abc import Iterator

from devguard.linter.semantic import names
from devguard.linter.semantic.evaluator import Evaluator
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.stores import puts
from devguard.linter.semantic.values import Frame, Function, Namespace, Written, open_frame
from devguard.linter.syntax.terms import Attr, Call, Import, Name, Term, bare

_MAX_IMPORTS = 8


def dispatchers(evaluator: Evaluator, decorator: Call, frame: Frame) -> list[Written]:
    """The decorators whose wrappers may call what this one is given."""
    if not decorator.is_decorator:
        return []
    maker = decorator.func
    head = maker.func if isinstance(maker, Call) else maker
    if isinstance(head, Attr) and head.name == "register":  # `@f.register`
        return [
            Written(call, home)
            for call, home in _decorators(evaluator, head.base, frame, _MAX_IMPORTS)
            if "dispatchers" in evaluator.roles(call.func, home)
        ]
    return [  # `@register(f)`, where `f`'s decorator fills a global table that `register` reads
        Written(call, home)
        for argument in (maker.arguments if isinstance(maker, Call) else ())
        for call, home in _decorators(evaluator, argument, frame, _MAX_IMPORTS)
        for module, table in _tables(evaluator, call, home)
        for each in evaluator.values(head, frame)
        if isinstance(each, Function) and each.definition.module is module
        if names.reads(table, open_frame(each.definition))
    ]


def _decorators(
    evaluator: Evaluator, term: Term, frame: Frame, depth: int
) -> Iterator[tuple[Call, Frame]]:
    """Those of the function that the term names."""
    package, term, bound = evaluator.package, bare(term), list[names.Binding]()
    while isinstance(term, Call) and term.is_decorator:
        yield term, frame
        term = term.args[0]
    if isinstance(term, Name):
        bound = names.lookup(package, term.name, frame)
    elif isinstance(term, Import):
        bound = names.imported(package, term, frame.definition.module)
    elif isinstance(term, Attr):
        modules = (v for v in evaluator.values(term.base, frame) if isinstance(v, Namespace))
        bound = [b for each in modules for b in names.member(package, each.location, term.name)]
    for each in bound if depth else ():
        if isinstance(each, Written):
            yield from _decorators(evaluator, *each, depth - 1)


def _tables(evaluator: Evaluator, decorator: Call, frame: Frame) -> Iterator[tuple[Module, str]]:
    for run in evaluator.frames(decorator, frame):
        for put in puts(run.scope):
            if put.keys and isinstance(put.holder, Name) and names.is_global(put.holder, run):
                yield run.definition.module, put.holder.name

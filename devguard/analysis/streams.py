"""Traces a stream, or its raw handle, back to where it was read."""

from collections.abc import Iterator

from devguard.analysis.resolver import Resolver
from devguard.analysis.syntax.facts import Items, Term
from devguard.analysis.values import Frame, Outside, Plain, Result, Value

_HANDLES = (".cuda_stream", ".sycl_queue", ".native_handle", ".ptr", ".value")


def stream_sources(resolver: Resolver, term: Term, frame: Frame, depth: int = 4) -> Iterator[Value]:
    """What the term is once handles and containers are looked through."""
    for value in resolver.values(term, frame):
        while isinstance(value, Outside) and value.owner and value.name.endswith(_HANDLES):
            value = value.owner
        inner: list[tuple[Term, Frame]] = []
        if isinstance(value, Result) and value.call.args:
            wraps = value.name in ("builtins.tuple", "builtins.list")
            if wraps or "stream-handles" in resolver.packs.roles(value.name):
                inner = [(value.call.args[0], value.frame)]
        elif isinstance(value, Plain) and isinstance(value.term, Items):
            inner = [(each, value.frame) for each in value.term.values]
        for each in inner if depth else ():
            yield from stream_sources(resolver, *each, depth - 1)
        if not inner:
            yield value


def reads(resolver: Resolver, term: Term, frame: Frame, role: str) -> list[Result]:
    """The calls with this role, such as "current-stream", that the term may come from."""
    found = stream_sources(resolver, term, frame)
    return [v for v in found if isinstance(v, Result) and role in resolver.packs.roles(v.name)]

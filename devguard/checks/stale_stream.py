"""DG006: the current stream is read once and kept, so later work ignores the caller's stream."""

from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.mentions import users
from devguard.analysis.module import Module
from devguard.analysis.streams import reads
from devguard.analysis.syntax.facts import Attr, Call, Index, Store, Term, last_name, walk
from devguard.analysis.syntax.source import Span
from devguard.analysis.values import Definition
from devguard.checks.kept import Kept, cache_decorator, kept_values
from devguard.findings import Finding


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for function in analysis.functions(module, "keepers"):
        scope = function.scope
        for kept in kept_values(function):
            if _is_stream(analysis, kept.value, function) and _is_used_later(
                analysis, function, kept
            ):
                when = "on import" if function.kind in ("top", "class") else "once"
                yield _finding(
                    function, kept.span, f"`{kept.name}` holds a stream read {when}", kept.name
                )
        span = cache_decorator(analysis, function)
        if span and any(_is_stream(analysis, term, function) for _, term in scope.returns):
            yield _finding(function, span, f"`{function.name}` caches a stream", function.name)
        for param in scope.params:
            found = (
                param.default
                and reads(analysis.resolver, param.default, function.outer_frame, "current-stream")
                if param.default and _names_a_stream(param.default)
                else []
            )
            for read in found or ():
                message = f"the default of `{param.name}` is a stream read on import"
                yield _finding(function, function.span(read.call), message, param.name)


def _names_a_stream(term: Term) -> bool:
    return any(
        isinstance(each, Call) and "stream" in last_name(each).lower() for each in walk(term)
    )


def _is_stream(analysis: Analysis, term: Term, function: Definition) -> bool:
    """Whether this function reads the current stream into the term."""
    if not _names_a_stream(term):
        return False
    return bool(reads(analysis.resolver, term, function.frame, "current-stream"))


def _is_used_later(analysis: Analysis, function: Definition, kept: Kept) -> bool:
    module, name = function.module, kept.name.rpartition(".")[2]
    if kept.on_instance:
        # An object may keep a stream to wait on or to restore. It is a bug to launch on it.
        streams = [
            (each.stream, each.function)
            for each in analysis.launches(function.module)
            if each.stream
        ]
        streams += [
            (c, each.function)
            for each in analysis.launches(function.module)
            for c in each.call.where.contexts
        ]
        return any(
            user.owner is function.owner and user is not function and name in _attributes(term)
            for term, user in streams
        )
    if function.kind == "def" and _is_refreshed(kept.store):
        return False
    others = [
        user
        for user in users(analysis.package, module, name)
        if user.unit != function.unit or user.module is not module
    ]
    return function.kind == "def" or bool(others)


def _attributes(term: Term) -> set[str]:
    return {each.name for each in walk(term) if isinstance(each, Attr)}


def _is_refreshed(store: Store | Call) -> bool:
    """A store that runs on every call keeps up with the caller. A cache fills on a condition."""
    return isinstance(store, Store) and not store.where.path and not isinstance(store.target, Index)


def _finding(function: Definition, span: Span, message: str, subject: str) -> Finding:
    return Finding(
        "DG006",
        function.id,
        span,
        f"{message}, so later work ignores the caller's stream",
        "read `torch.cuda.current_stream(tensor.device)` at each launch",
        subject,
        needs_two_gpus=False,
    )

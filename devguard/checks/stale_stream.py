"""DG006: the current stream is read once and kept, so later work ignores the caller's stream."""

from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.mentions import unit_definition, users
from devguard.analysis.module import Module
from devguard.analysis.streams import reads
from devguard.analysis.syntax.facts import Attr, Call, Items, Term, bare, last_name, walk
from devguard.analysis.syntax.source import Span
from devguard.analysis.values import Definition, Frame, Result
from devguard.checks.kept import Kept, cache_decorator, caches, kept_values
from devguard.findings import Finding


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for function in analysis.functions(module, "keepers"):
        frame = function.frame
        for kept in _stale(analysis, function):
            when = "once" if function.kind == "def" else "on import"
            message = f"`{kept.name}` holds a stream read {when}"
            yield _finding(function, function.span(kept.store), message, kept.name)
        span = cache_decorator(analysis, function)
        if span and any(_reads(analysis, term, frame) for _, term in function.scope.returns):
            yield _finding(function, span, f"`{function.name}` caches a stream", function.name)
        for param in function.scope.params:
            for read in _reads(analysis, param.default, function.outer_frame):
                message = f"the default of `{param.name}` is a stream read on import"
                yield _finding(function, function.span(read.call), message, param.name)


def _reads(analysis: Analysis, term: Term | None, frame: Frame) -> list[Result]:
    """The reads of the current stream, in this very function, that the term holds."""
    if term and any(isinstance(t, Call) and "stream" in last_name(t).lower() for t in walk(term)):
        return reads(analysis.resolver, term, frame, "current-stream")
    return []


def _stale(analysis: Analysis, function: Definition) -> Iterator[Kept]:
    module, frame = function.module, function.frame
    for kept in kept_values(function):
        if not _reads(analysis, kept.value, frame):
            continue
        # Keyed by the stream, or noted beside something else to compare with later.
        if any(_reads(analysis, key, frame) for key in kept.keys) or _is_record(kept, function):
            continue
        name = last_name(kept.holder)
        if kept.on_instance:
            is_stale = _is_launched_on(analysis, function, name)
        elif function.scope.yields:
            is_stale = False  # only for the length of a `with`
        elif function.kind == "def":
            cached = [each.store for each in caches(function)]
            is_stale = (kept.store in cached or not kept.keys) and not _is_refreshed(function, name)
        else:
            is_stale = any(
                (user.module, user.unit) != (module, function.unit)
                for user in users(analysis.package, module, name)
            )
        if is_stale:
            yield kept


def _is_record(kept: Kept, function: Definition) -> bool:
    value = bare(kept.value)
    return function.kind == "def" and isinstance(value, Items) and value.kind == "tuple"


def _is_launched_on(analysis: Analysis, function: Definition, name: str) -> bool:
    """An object may keep a stream to wait on or to restore. It is a bug to launch on it."""
    for launch in analysis.launches(function.module):
        if launch.function.owner is function.owner and launch.function is not function:
            terms = [*launch.call.where.contexts, *filter(None, [launch.stream])]
            if any(isinstance(t, Attr) and t.name == name for term in terms for t in walk(term)):
                return True
    return False


def _is_refreshed(function: Definition, name: str) -> bool:
    """Whether some function, such as a hook on `set_stream`, assigns it on every call."""
    module = function.module
    units = {mention.unit for mention in module.mentions(name) if mention.assigned}
    return any(
        last_name(kept.holder) == name and not kept.store.where.path
        for setter in (unit_definition(module, unit) for unit in sorted(units))
        if setter.kind == "def" and not setter.name.lstrip("_").startswith(("init", "setup"))
        for kept in kept_values(setter)
    )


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

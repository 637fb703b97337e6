"""DG006: the current stream is read once and kept, so later work ignores the caller's stream."""

from collections.abc import Iterator

from devguard.linter.checks import kept
from devguard.linter.checks.claims import Claim, Trigger
from devguard.linter.devices.analysis import Analysis
from devguard.linter.findings import Finding, Span
from devguard.linter.semantic import classes, names
from devguard.linter.semantic.references import References
from devguard.linter.semantic.stores import Put, is_same_holder, puts
from devguard.linter.semantic.values import Frame, Written, open_frame
from devguard.linter.syntax.terms import Attr, Call, Items, Op, Term, bare, last_name, spelling

TRIGGERS = (Trigger(roles=("current-stream",)),)
_HOLDERS = ("stream-handles", "collections", "mappings", "consumers", "wrappers")
_NO_STREAM = ("device", "device_index", "priority", "query", "record_event", "synchronize")


def check(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    definition = frame.definition
    if frame.scope.kind != "def":
        yield from _on_import(analysis, frame)
        return
    for put in kept.kept_values(frame):
        reads = _reads(analysis, put.value, frame)
        if reads and _is_stale(analysis, put, frame, reads):
            is_inside = put.site.start <= reads[0].start < put.site.end
            span, name = definition.span(reads[0] if is_inside else put.site), spelling(put.holder)
            yield _claim(frame, span, f"`{name}` holds a stream read once", name)
    returned = any(_reads(analysis, each.value, frame) for each in frame.scope.returns)
    if returned and (decorator := kept.cache_decorator(analysis, frame)):
        yield _claim(frame, decorator, f"`{frame.scope.name}` caches a stream", frame.scope.name)
    outer = frame.function.closure
    for param in frame.scope.params if outer.scope.kind != "def" else ():
        for read in _reads(analysis, param.default, outer) if param.default else ():
            message = f"the default of `{param.name}` is a stream read on import"
            yield _claim(frame, definition.span(read), message, param.name)


def _reads(analysis: Analysis, term: Term, frame: Frame) -> list[Call]:
    """The reads of the current stream, in this very scope, that the value holds."""
    found, seen, queue = list[Call](), {term}, [term]
    for each in queue:
        parts = list(each.parts())
        if isinstance(each, Call):
            roles = analysis.evaluator.roles(each.func, frame) if _may_hold(analysis, each) else ()
            found += [each] * ("current-stream" in roles)
            is_holder = any(r in roles for r in _HOLDERS)
            parts = each.arguments if is_holder else []
            if isinstance(each.func, Attr) and each.func.name in ("items", "values", "copy"):
                parts = [each.func.base]
        elif (isinstance(each, Attr) and each.name in _NO_STREAM) or (
            isinstance(each, Op) and each.name in ("Equal", "NotEqual", "Is", "IsNot")
        ):
            parts = []
        queue += [part for part in parts if part not in seen]
        seen.update(parts)
    return found


def _may_hold(analysis: Analysis, call: Call) -> bool:
    roles = ("current-stream", *_HOLDERS)
    return not isinstance(call.func, Attr) or call.func.name in analysis.frameworks.words(*roles)


def _on_import(analysis: Analysis, frame: Frame) -> Iterator[Claim]:
    definition = frame.definition
    held = [(name, term) for name, term in frame.scope.final.items()]
    held += [(_name_of(put, frame), put.value) for put in puts(frame.scope)]
    for name, term in held:
        reads = _reads(analysis, term, frame)
        if reads and _is_used(analysis, name, frame) and not _is_refreshed(frame, name, None):
            yield _claim(
                frame, definition.span(reads[0]), f"`{name}` holds a stream read on import", name
            )


def _name_of(put: Put, frame: Frame) -> str:
    bound = (name for name, each in frame.scope.bindings.items() if put.holder in map(bare, each))
    return last_name(put.holder) or next(bound, "")


def _is_used(analysis: Analysis, name: str, frame: Frame) -> bool:
    module, unit = frame.definition.module, frame.definition.unit
    if not name or frame.definition.is_class_body:
        return any(each != unit for each in module.mentions(name or " "))
    references = References(analysis.evaluator).of(module, name, unit)
    return any(not isinstance(each, Written) or each.frame is not frame for each in references)


def _is_stale(analysis: Analysis, put: Put, frame: Frame, reads: list[Call]) -> bool:
    value = bare(put.value)
    # Keyed by the stream, or noted beside something else to compare with later.
    is_record = isinstance(value, Items) and value.kind == "tuple"
    if is_record or any(_reads(analysis, key, frame) for key in put.keys):
        return False
    if kept.is_on_instance(put, frame):
        return _is_launched_on(analysis, put, frame, reads)
    if frame.scope.yields or _is_refreshed(frame, last_name(put.holder), put):
        return False
    # A function that does nothing else is there to be called once.
    return put in kept.caches(frame) or (not put.keys and set(frame.scope.calls) <= _calls(value))


def _calls(term: Term) -> set[Term]:
    return (
        {term, *(inner for part in term.parts() for inner in _calls(part))}
        if not isinstance(bare(term), Items)
        else {term}
    )


def _is_launched_on(analysis: Analysis, put: Put, frame: Frame, reads: list[Call]) -> bool:
    """An object may keep a stream to wait on or to restore. It is a bug to launch on it."""
    of = classes.class_of(frame.function.closure)
    bodies = classes.bodies(of, last_name(put.holder), is_binder=False) if of else []
    for method in (each for each in classes.methods(bodies) if each is not frame):
        for launch in analysis.launches(method):
            named = [analysis.stream_argument(launch), *(w.context for w in method.scope.withs)]
            terms = [
                t.args[0] if isinstance(t, Call) and t.args and t is not named[0] else t
                for t in named
                if t
            ]
            streams = [s for each in terms for s in analysis.flow.streams.of(each, method)]
            if any(each.read and each.read.term in reads for each in streams):
                return True
    return False


def _is_refreshed(frame: Frame, name: str, own: Put | None) -> bool:
    """Whether another function, such as a hook on `set_stream`, assigns it on every call."""
    module = frame.definition.module
    others = [d for unit in names.may_assign(module, name or " ") for d in module.definitions(unit)]
    return any(
        put is not own
        and not put.site.path
        and (is_same_holder(put.holder, own.holder) if own else last_name(put.holder) == name)
        and put.value is not None
        and bool(each.scope.params or len(each.scope.calls) > 1)
        for each in others
        if each.scope.kind == "def"
        for put in kept.kept_values(open_frame(each))
    )


def _claim(frame: Frame, span: Span, message: str, subject: str) -> Claim:
    message += ", so later work ignores the caller's stream"
    help = "read `torch.cuda.current_stream(tensor.device)` at each launch"
    return Claim(
        Finding("DG006", frame.definition.id, span, message, help, subject, needs_two_gpus=False)
    )

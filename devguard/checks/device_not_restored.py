"""DG003: `set_device` or `set_stream` is not undone on every way out."""

import re
from collections.abc import Iterator

from devguard.analysis.analysis import Analysis
from devguard.analysis.devices import Place
from devguard.analysis.mentions import users
from devguard.analysis.module import Module
from devguard.analysis.parsing import references_in
from devguard.analysis.syntax.facts import (
    Attr,
    Call,
    Choice,
    Local,
    Param,
    Term,
    bare,
    last_name,
    spelling,
    walk,
)
from devguard.analysis.syntax.references import inner_word
from devguard.analysis.values import Definition, Function, Instance, Plain, Result
from devguard.findings import Finding
from devguard.summary import Kind

_READS = {"set-device": "current-device", "set-stream": "current-stream"}
_SKIPS_RESTORE = "and an exception or early return skips the restore"
_BACKEND = re.compile(
    "dev|cuda|[gnx]pu|torch|platform|backend|accel|driver|runtime|mod(?!el)", re.I
)
_STARTERS = ("target", "initializer", "init_fn", "spawn", "submit", "map", "Thread", "Process")


def check(analysis: Analysis, module: Module) -> Iterator[Finding]:
    for function in analysis.functions(module, "switches"):
        if function.kind != "def" or function.name in ("__exit__", "__aexit__"):
            continue
        for role in _READS:
            calls = _switches(analysis, function, role)
            for call in calls:
                if problem := _problem(analysis, function, role, call, calls):
                    what = role.removeprefix("set-")
                    context = "device(...)" if what == "device" else "stream(...)"
                    yield Finding(
                        "DG003",
                        function.id,
                        function.span(call),
                        f"`{spelling(call.func)}` changes the current {what}, {problem}",
                        f"use `with torch.cuda.{context}:`, or restore the {what} in `finally`",
                        spelling(call.func),
                        needs_two_gpus=what == "device",
                    )


def _switches(analysis: Analysis, function: Definition, role: str) -> list[Call]:
    calls = (call for call in analysis.contexts.switches(function) if call.arguments)
    found = [call for call in calls if role in analysis.resolver.roles(call.func, function.frame)]
    return [call for call in found if not _is_own_setter(analysis, function, call)]


def _is_own_setter(analysis: Analysis, function: Definition, call: Call) -> bool:
    """`self.decoder.set_device(d)` only tells an object where it is."""
    if not isinstance(call.func, Attr) or analysis.devices.is_library(call.func, function.frame):
        return False
    resolved = (value.name for value in analysis.resolver.values(call.func, function.frame))
    return not any(
        _BACKEND.search(name.rpartition(".")[0]) for name in (spelling(call.func), *resolved)
    )


def _problem(
    analysis: Analysis, function: Definition, role: str, call: Call, calls: list[Call]
) -> str:
    if call.where.finally_of or _reads(analysis, function, role, call.arguments[0]):
        return ""  # this call is the restore
    if _is_undone_by_context(analysis, function, role, call):
        return ""
    if function.name in ("__enter__", "__aenter__") and function.owner:
        return _on_exit(analysis, function.owner, role)
    undoers = {last_name(call), *analysis.packs.words("pop-device")}
    for other in function.scope.calls:
        if last_name(other) == "callback" and other.args and last_name(other.args[0]) in undoers:
            return ""  # an `ExitStack` puts it back
        if last_name(other) in analysis.packs.words("pop-device") and other.at > call.at:
            return "" if other.where.finally_of else _SKIPS_RESTORE
    later = [each for each in calls if each.at > call.at]
    final = [each for each in later if each.where.finally_of]
    if any(_may_restore(analysis, function, role, each, after=call) for each in final):
        is_skipped = not call.where.protected_by and _returns_between(function, call, final[0])
        return "and an early return skips the restore" if is_skipped else ""
    if final:
        return "and `finally` does not put the earlier one back"
    if any(_reads(analysis, function, role, each.arguments[0]) for each in later):
        return _SKIPS_RESTORE
    if _is_meant_to_last(analysis, function, role, call) or _starts_a_thread(analysis, function):
        return ""
    return "and never puts it back"


def _reads(analysis: Analysis, function: Definition, role: str, term: Term) -> list[Call]:
    """The reads of the current device or stream that this value may be."""
    words = analysis.packs.words(_READS[role])
    found = [t for t in walk(term) if isinstance(t, Call) and last_name(t) in words]
    if isinstance(bare(term), Attr) and function.owner:  # saved by another method
        values = analysis.resolver.values(term, function.frame)
        found += [v.call for v in values if isinstance(v, Result) and last_name(v.call) in words]
    return [read for read in found if role == "set-device" or not _is_argument(read, term)]


def _is_argument(read: Call, term: Term) -> bool:
    return any(isinstance(t, Call) and read in map(bare, t.arguments) for t in walk(term))


def _may_restore(
    analysis: Analysis, function: Definition, role: str, call: Call, after: Call | None = None
) -> bool:
    """False if the call provably sets something other than the earlier value."""
    argument, frame = call.arguments[0], function.frame
    if reads := _reads(analysis, function, role, argument):
        own = [read for read in reads if read in function.scope.calls]
        return not own or (after is not None and any(read.at < after.at for read in own))
    if after and spelling(argument) == spelling(after.arguments[0]):
        return False
    if role == "set-device":
        return Place.FIXED not in analysis.devices.places(argument, frame)
    return not {"default-stream", "new-stream"} & analysis.resolver.roles(argument, frame)


def _is_undone_by_context(analysis: Analysis, function: Definition, role: str, call: Call) -> bool:
    """Leaving `torch.cuda.device` restores the device, and leaving `torch.cuda.stream` both."""
    frame = function.frame
    if role == "set-stream":
        return any(
            "stream-guards" in analysis.resolver.roles(c, frame) for c in call.where.contexts
        )
    effects = [analysis.contexts.entering(context, frame) for context in call.where.contexts]
    effects.append(analysis.guards.of_decorators(function))
    return any(
        each.decides or (each.kind is Kind.IDLE and "current" in each.why) for each in effects
    )


def _on_exit(analysis: Analysis, owner: Definition, role: str) -> str:
    for name in ("__exit__", "__aexit__"):
        for method, _ in analysis.resolver.attribute(Instance(owner), name):
            if isinstance(method, Function):
                leave = method.definition
                restores = _switches(analysis, leave, role)
                delegates = not restores and any(map(_may_delegate, leave.scope.calls))
                if delegates or any(_may_restore(analysis, leave, role, c) for c in restores):
                    return ""
    return "and `__exit__` does not put the earlier one back"


def _may_delegate(call: Call) -> bool:
    on_self = isinstance(call.func, Attr) and last_name(call.func.base) == "self"
    return on_self or last_name(call) in ("__exit__", "close", "cuCtxPopCurrent")


def _returns_between(function: Definition, switch: Call, restore: Call) -> bool:
    """Whether the function can return after the switch, but before it enters the `try`."""
    passed = {test.term for test in restore.where.path if test not in switch.where.path}
    return any(
        path and path[-1].term in passed and path[-1] not in restore.where.path
        for path, _ in function.scope.returns[:-1]
    )


def _is_meant_to_last(analysis: Analysis, function: Definition, role: str, call: Call) -> bool:
    """Start-up of a process or thread, or a setter: what its caller wants is the switch itself."""
    if "context-generators" in analysis.resolver.decorator_roles(function):
        return False
    launches = any(
        each.function is function and each.call.at > call.at
        for each in analysis.launches(function.module)
    )
    if role == "set-stream":
        return not launches
    if _follows_a_tensor(analysis, function, call.arguments[0]):
        return False
    is_rank = any("rank" in last_name(term).lower() for term in walk(call.arguments[0]))
    return is_rank or not launches or analysis.devices.makes_its_own(function.frame)


def _follows_a_tensor(analysis: Analysis, function: Definition, device: Term) -> bool:
    """`x.device` or `x.get_device()`, where `x` is what this call was given to work on."""
    for term in walk(device):
        if isinstance(term, Attr) and term.name in ("device", "get_device"):
            origins = analysis.devices.origins(term.base, function.frame)
            params = [o.term for o in origins if isinstance(o.term, Param)]
            values = [v for p in params for v in analysis.resolver.values(p, function.frame)]
            if any(isinstance(v, Plain) for v in values) and not _is_settings(term.base):
                return True
    return False


def _is_settings(term: Term) -> bool:
    words = ("arg", "config", "cfg", "opt", "worker", "state", "stream", "env", "ctx", "context")
    names = [last_name(each).lower() for each in walk(term, (Local, Choice))]
    return any(word in name for word in words for name in names)


def _starts_a_thread(analysis: Analysis, function: Definition) -> bool:
    """A thread's own `run`, or a function that is handed to a thread, a pool or `spawn`."""
    if function.owner and function.name == "run":
        lineage = analysis.resolver.lineage(function.owner)
        return any(each.name.endswith(("Thread", "Process")) for each in lineage)
    is_inner = function.parent is not None and function.owner is None
    word = inner_word(function.index) if is_inner else function.name
    for user in users(analysis.package, function.module, function.name):
        if user.kind != "class" and user.module.contains(user.unit, *_STARTERS):
            for reference in references_in(user.module, user.unit, word):
                if isinstance(site := reference.site, Call) and reference.role == "passed":
                    spelled = " ".join([last_name(site), *site.keywords])
                    if any(starter in spelled for starter in _STARTERS):
                        return True
    return False

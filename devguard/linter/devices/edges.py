"""The ways into one function: each call of it, with the state and the arguments there."""

from collections.abc import Iterator

from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import (
    ENGINE,
    UNCALLED,
    Cause,
    Devices,
    Edge,
    Helper,
    Hop,
    Of,
    is_given,
)
from devguard.linter.devices.placement import devices_of
from devguard.linter.semantic.references import Outlet
from devguard.linter.semantic.trails import Found, Use
from devguard.linter.semantic.uses import Follower
from devguard.linter.semantic.values import (
    Derived,
    External,
    Frame,
    Instance,
    Suspended,
    Written,
    maker_of,
)
from devguard.linter.syntax.terms import Attr, Call, Items, Name, Param, With, spelling

_MAX_WRAPPERS = 12


def edges(
    analysis: Analysis, frame: Frame, within: frozenset[str] | None, wrapped: tuple[Hop, ...] = ()
) -> Iterator[Edge]:
    """Lazily, into the function of this open frame. With `within`, only from those files."""
    seen = set[object]()
    definition = frame.definition
    if definition.scope.kind in ("top", "class"):
        if frame.closure and not frame.closure.definition.is_module:
            yield Edge(definition.module.path, 0, entry="runs when its class is made")
        else:
            yield Edge(
                definition.module.path, 0, entry="runs on import", is_start=True, is_thread=True
            )
        return
    use = None
    for use in _recursion_last(Follower(analysis.evaluator, within).uses(frame), frame):
        if isinstance(use, Outlet):
            yield Edge(use.path, use.row, entry=use.why)
            continue
        analysis.budget.renew()
        site, home = use.site, use.frame.definition
        row = home.row(site.start) if isinstance(site, Call | With) else 0
        edge = Edge(home.module.path, row, entry=use.why)
        if use.kind == "call":
            called, root = _from_call(analysis, frame, use, edge), use.frame.root
            if not called:
                continue
            (hop,) = called.hops
            key = root, hop.states, *hop.arguments.items()
            # A wrapper's callers are the same for each of its calls that is like another.
            if root.is_general or (key not in seen and hop not in wrapped):
                seen.add(key)
                yield from _above(analysis, called, root, within, (*wrapped, hop))
        elif use.kind == "entry":
            yield edge._replace(is_thread=analysis.starts_thread(site, use.frame))
        elif use.kind == "guard" and isinstance(site, Call) and not _takes_tensors(frame):
            yield edge._replace(entry=f"takes no tensor for `{spelling(site.func)}` to find")
        else:  # the device of its arguments is made current
            is_decorator = isinstance(site, Call) and site.is_decorator
            cause = _decorator(site, use.frame) if isinstance(site, Call) else Cause(ENGINE)
            given = frozenset([Of(definition.id, "")])
            arguments = {each.name: given for each in definition.scope.params}
            hop = Hop(definition.id, ((*given, cause),), arguments, is_decorator=is_decorator)  # type: ignore[arg-type]
            is_engine = use.kind == "backward"
            yield edge._replace(hops=(hop,), entry=ENGINE if is_engine else "is wrapped by a guard")
    if use is None and within is None and frame.is_general and not analysis.given(frame):
        yield Edge(definition.module.path, 0, entry=UNCALLED, is_start=True)


def _recursion_last(uses: Found, callee: Frame) -> Found:
    """A call from within leads to no way in."""
    own = []
    for use in uses:
        if isinstance(use, Use) and use.kind == "call" and use.frame.root is callee:
            own.append(use)
        else:
            yield use
    yield from own


def _from_call(analysis: Analysis, callee: Frame, use: Use, edge: Edge) -> Edge | None:
    """None if the call turns out to be of something else."""
    site, frame, root = use.site, use.frame, use.frame.root
    assert site is not None
    call = site if isinstance(site, Call) and site.func is use.term else None
    values = analysis.evaluator.values(use.term, frame) if use.term and not call else ()
    runs = [each.frame for each in values if isinstance(each, Suspended)]
    runs += analysis.evaluator.frames(call, frame) if call else []
    inner = next((each for each in runs if each.definition is callee.definition), None)
    if call and use.is_held and not inner and not _may_be_anything(analysis, call, frame):
        return None
    if analysis.finder.is_device_code(frame):
        return None
    currents = [each.current for each in analysis.flow.at(site, frame)]
    states = [each[:2] for each in currents]
    if decorator := _decorator_call(root, callee):
        written, *_, helper = _decorator(*decorator)
        states = [(d, c and c._replace(written=written, helper=helper)) for d, c in states]
    hop = Hop(
        callee.definition.id,
        tuple(dict.fromkeys(states)),
        _arguments(analysis, callee, inner, site if isinstance(site, Call) else None, frame),
        analysis.apart(root) if any(isinstance(d, Of) for d, _ in states) else frozenset(),
        decorator is not None,
        any(each.stream for each in currents),
    )
    files = {path for each in frame.chain() for path in analysis.helper_files(each)}
    files.add(frame.definition.module.path)
    if frame is not root and (top := frame.chain()[1].call):
        edge = edge._replace(path=root.definition.module.path, row=root.definition.row(top.start))
    return edge._replace(hops=(hop,), helper_files=frozenset(files))


def _above(
    analysis: Analysis,
    edge: Edge,
    caller: Frame,
    within: frozenset[str] | None,
    wrapped: tuple[Hop, ...],
) -> Iterator[Edge]:
    """A wrapper is one of many that its decorator makes, so the edge goes on to its own callers."""
    (hop,) = edge.hops
    if caller.is_general:
        yield edge._replace(caller=caller.definition.id)
    elif all(is_given(device) for device, _ in hop.states) or len(wrapped) > _MAX_WRAPPERS:
        yield edge._replace(entry=f"is wrapped by `{caller.definition.id.name}`")
    else:
        outer = None
        for outer in edges(analysis, caller, within, wrapped):
            on_it = outer.helper_files | edge.helper_files
            yield outer._replace(hops=(hop, *outer.hops), helper_files=on_it)
        if not outer and hop.is_decorator:
            yield edge._replace(path=hop.callee.path, row=0, entry=UNCALLED)
        elif not outer and type(own := caller.function.receiver) is Instance and not own.made:
            # A base's method, which anyone may call.
            yield edge._replace(caller=caller.definition.id)


def _takes_tensors(frame: Frame) -> bool:
    """A receiver counts only if its `.device` is read, since a guard looks no further into it."""
    scope, is_method = (
        frame.scope,
        frame.definition.owner and not frame.definition.is_decorated("staticmethod"),
    )
    uses = evidence.direct_uses(scope.params[0], scope) if is_method and scope.params else ()
    has_device = any(isinstance(user, Attr) and user.name == "device" for user, _ in uses)
    return has_device or not all(
        evidence.is_number(each, scope) or evidence.is_closed(each, scope)
        for each in scope.params[bool(is_method) :]
    )


def _may_be_anything(analysis: Analysis, call: Call, frame: Frame) -> bool:
    values = analysis.evaluator.values(call.func, frame)
    return not values or any(
        (isinstance(each, Derived | External) and each.name.startswith("?"))
        or (isinstance(each, Written) and isinstance(each.term, Param))
        or "chains" in analysis.frameworks.roles(maker_of(each))
        for each in values
    )


def _arguments(
    analysis: Analysis, callee: Frame, inner: Frame | None, call: Call | None, frame: Frame
) -> dict[str, Devices]:
    """Where the call cannot be matched to the parameters, each may be any of its arguments."""
    if inner:
        given = {p.name: each for p, each in inner.arguments.items() if isinstance(each, Written)}
        found = dict(zip(given, analysis.whole(list(given.values())), strict=True))
        # An object that the caller has just built round tensors of its own is where they are.
        if made := getattr(inner.function.receiver, "made", None):
            spots = analysis.nearby.tensor(Items("tuple", made.term.arguments), made.frame)
            if made.frame is frame and any(each.made for each in spots):
                found[callee.scope.params[0].name] = devices_of(spots)
        return found
    (anywhere,) = analysis.whole([Written(Items("tuple", call.arguments if call else []), frame)])
    params = callee.scope.params[bool(callee.definition.owner) :]
    return {each.name: anywhere for each in params} if anywhere else {}


def _decorator_call(wrapper: Frame, callee: Frame) -> tuple[Call, Frame] | None:
    """The decorator of the callee that made this wrapper, if one did."""
    made = getattr(wrapper.function.receiver, "made", None)
    homes = [made.frame] if made else [each for each in [wrapper.closure] if each]
    while homes and homes[-1].call is None and (outer := homes[-1].closure):
        homes.append(outer)
    sites = [(each.call, each.caller) for home in homes for each in home.chain()]
    for call, frame in [*sites, *([made] if made else [])]:
        if isinstance(call, Call) and frame and call.is_decorator:
            is_its = frame.definition.module is callee.definition.module
            return (call, frame) if is_its or not callee.is_general else None
    return None


def _decorator(call: Call, frame: Frame) -> Cause:
    is_named = call.is_decorator and isinstance(call.func, Name)
    helper = Helper(frame.definition.module.path, spelling(call.func), None) if is_named else None
    return Cause("@" * call.is_decorator + spelling(call.func), helper=helper)

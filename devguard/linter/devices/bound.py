"""Which values belong to one device, and which keys tell two devices apart."""

from collections.abc import Iterator

from devguard.linter.devices import evidence
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.model import CURRENT, HOST, Ambient, Devices, Of
from devguard.linter.devices.placement import devices_of
from devguard.linter.semantic.evaluator import Evaluator, bare_param
from devguard.linter.semantic.values import Derived, Frame, Instance, Value, Written
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import Attr, Call, Index, Items, Op, Param, Term

TENSOR, PROPERTY = "a GPU tensor", "a GPU's property"
# A stream, a pointer or an object's identity tells devices apart as well.
_IDENTIFYING = ("device", "get_device", "device_index", "data_ptr", "id", "cuda_stream")
# Nothing of a device is left after these, as in `pointer % 16`.
_LOSSY = (
    *("Not", "Is", "IsNot", "In", "NotIn", "Equal", "NotEqual", "LessThan", "LessThanEqual"),
    *("Modulo", "BitAnd"),
)
_SAME_FOR_ALL = frozenset(("type", "name", *evidence.SIZES))
_KEEP_APART = ("str", "int", "repr", "hash", "format", "join", "frozenset")


def _parts(evaluator: Evaluator, term: Term, frame: Frame) -> Iterator[Value]:
    """The values, with containers and records opened."""
    queue, seen = [Written(term, frame)], set[Value]()
    for written in queue:
        for value in evaluator.values(*written):
            if value not in seen:
                seen.add(value)
                inner = value.made if isinstance(value, Instance) else value
                if isinstance(inner, Written) and isinstance(inner.term, Call):
                    queue += [Written(each, inner.frame) for each in inner.term.arguments]
                elif isinstance(inner, Written) and _is_open(inner.term):
                    queue += [Written(each, inner.frame) for each in inner.term.parts()]
                else:
                    yield value


def _is_open(term: Term) -> bool:
    return isinstance(term, Items) or (isinstance(term, Op) and term.name not in _LOSSY)


def bound_values(analysis: Analysis, term: Term, frame: Frame) -> Iterator[tuple[str, Devices]]:
    """What the value holds that was made for one device, with the devices that it may be."""
    for value in _parts(analysis.in_file.evaluator, term, frame):
        if not isinstance(value, Derived):
            continue
        call = terms.bare(value.term.base) if isinstance(value.term, Index) else value.term
        roles = analysis.frameworks.roles(value.name)
        if query := _query_of(analysis, value):
            yield PROPERTY, query
            continue
        if isinstance(call, Call) and not isinstance(value.term, Attr):
            is_launch = analysis.finder.is_suspect(call, value.frame) and any(
                each.call is call and each.launcher.is_on_grid
                for each in analysis.launches(value.frame)
            )
            if "loaders" in roles or "compiled-kernels" in roles or is_launch:
                what = "a loaded module" if "loaders" in roles else "a compiled kernel"
                yield what, analysis.flow.current(call, value.frame)
                continue
        spots = analysis.in_file.tensor(value.term, value.frame)
        made = [
            s
            for s in spots
            if s.made and s.device not in (HOST, CURRENT) and _is_torch(analysis, s.made, frame)
            if not (isinstance(s.device, Of) and _copies(s.made.term))
        ]
        if made and _gives_tensor(value):
            yield TENSOR, devices_of(made)


def _query_of(analysis: Analysis, value: Derived) -> Devices:
    """For a property of the current GPU: which that is. A fixed GPU's is the same for all."""
    term = value.term
    while isinstance(term, Attr | Index):
        term = terms.bare(term.base)
    words = analysis.frameworks.words("device-queries")
    if not isinstance(term, Call) or terms.last_name(term.func) not in words:
        return frozenset()
    if "device-queries" not in analysis.evaluator.roles(term.func, value.frame):
        return frozenset()
    named = devices_of(analysis.in_file.device(next(iter(term.arguments), terms.NONE), value.frame))
    named = analysis.flow.current(term, value.frame) if named == {CURRENT} else named
    return named if all(isinstance(each, Ambient | Of) for each in named) else frozenset()


def _is_torch(analysis: Analysis, made: Written, asker: Frame) -> bool:
    """Made in this call or by a helper of this file, by torch or by a tensor's method."""
    assert isinstance(made.term, Call)
    is_near = asker in (made.frame, made.frame.caller)
    is_near = is_near and made.frame.definition.module is asker.definition.module
    roles = analysis.evaluator.roles(made.term.func, made.frame) if is_near else frozenset()
    word = terms.last_name(made.term.func)
    is_method = word in (*evidence.NEW, "to", *analysis.frameworks.backends)
    return is_near and (is_method or bool(roles & {"allocators", "like-allocators"}))


def _copies(made: Term) -> bool:
    """What holds the caller's data is state, which no later call takes for its own."""
    return isinstance(made, Call) and terms.last_name(made.func) in ("cat", "stack", "clone", "pad")


def _gives_tensor(value: Derived) -> bool:
    """A function of another library may give anything, whatever it is given."""
    is_method = isinstance(value.term, Call) and isinstance(value.term.func, Attr)
    is_unknown = value.name.startswith("?") and (is_method or not isinstance(value.term, Call))
    return (is_unknown or value.name.startswith("torch.")) and not value.name.endswith(_IDENTIFYING)


def tells_devices_apart(
    analysis: Analysis, term: Term, frame: Frame, devices: Devices, depth: int = 4
) -> bool:
    """`devices` are those of the cached value: a parameter that names one counts too."""
    for value in _parts(analysis.flow.placement.evaluator, term, frame):
        if isinstance(value, Written) and isinstance(value.term, Param):
            param = bare_param(value)
            is_named = Of(value.frame.definition.id, param.name) in devices
            if is_named or evidence.annotation_words(param) & {"device", "Stream", "Device"}:
                return True
        elif isinstance(value, Derived):
            word, inner = value.name.rpartition(".")[2], value.term
            roles = analysis.frameworks.roles(value.name)
            if word in _IDENTIFYING or roles & {
                "current-device",
                "current-stream",
                "process-ranks",
            }:
                return True
            if isinstance(inner, Call):
                parts = inner.arguments if word in _KEEP_APART else []
            elif isinstance(inner, Attr):
                parts = [inner.base] if word == "index" else []
                if word not in _SAME_FOR_ALL and _names_the_device(inner, value.frame):
                    return True
            else:
                parts = [*inner.parts()][:1]
            if depth and any(
                tells_devices_apart(analysis, p, value.frame, devices, depth - 1) for p in parts
            ):
                return True
    return False


def _names_the_device(attribute: Attr, frame: Frame) -> bool:
    """As `config.gpu` does, where the value is made with `device=config.gpu`."""
    given = (call.keywords.get("device") for call in frame.scope.calls)
    return any(
        each and terms.spelling(terms.bare(each)) == terms.spelling(attribute) for each in given
    )

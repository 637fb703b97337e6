"""Picks the tensor whose device a fix selects. It must be provably a tensor of the caller's."""

import re
from collections.abc import Iterator

from devguard.analysis import names
from devguard.analysis.analysis import Analysis
from devguard.analysis.devices import Origin, Place, annotation_names, device_argument
from devguard.analysis.excuses import Excuses
from devguard.analysis.launches import Launch
from devguard.analysis.module import Module, remembered
from devguard.analysis.resolver import placed
from devguard.analysis.syntax.facts import (
    ARITHMETIC,
    Attr,
    Call,
    Choice,
    Const,
    Free,
    Index,
    Items,
    Local,
    Op,
    Param,
    Path,
    Term,
    alternatives,
    bare,
    children,
    is_starred,
    last_name,
)
from devguard.analysis.syntax.hits import line_before
from devguard.analysis.syntax.outline import WORD
from devguard.analysis.values import Frame
from devguard.findings import Fix

# Methods that only a tensor has, and methods that give a tensor when called on one.
_TENSOR_METHODS = frozenset(
    ("contiguous", "new_empty", "new_zeros", "new_ones", "new_full", "permute", "unsqueeze")
)
_VIEWS = _TENSOR_METHODS | {"view", "reshape", "flatten", "squeeze", "transpose", "t", "expand"}
_VIEWS |= {"to", "float", "half", "int", "long", "clone", "detach", "view_as", "T", "mT", "data"}
_HOLDERS = frozenset(("dict", "tuple", "list", "TensorDescriptor", "from_tensor", "reinterpret"))
_UNSAFE_NAME = re.compile(r"(?:^|_)(?:cpu|host|pinned|uva|np|desc|descriptor|self|cls|ctx)(?:$|_)")
_OTHER_BACKEND = re.compile(r"(?<![a-z])(?:xpu|npu|ascend|mlu|musa|hpu)(?![a-z])")
_BACKEND_CODE = (
    "torch.xpu",
    "torch.npu",
    "torch_npu",
    "torch.mlu",
    "torch_musa",
    "extra.ascend",
    "extra.cann",
)
_ON_HOST = re.compile(
    r"assert (?:not (\w+)\.is_cuda|(\w+)\.(?:is_cpu|device.*== .*cpu))"
    r"|(\w+)\.is_pinned|nonlocal (.*)"
)
_ONLY_TORCH = (
    r"\.(?:data_ptr|is_cuda|contiguous|stride|numel)\b|: *(?:torch\.)?Tensor|\s*= *torch\."
)
_ENOUGH = 6


def plan_guard(analysis: Analysis, launch: Launch) -> tuple[Fix | None, str]:
    """A fix, or the reason that there is none."""
    frame = launch.function.frame
    if obstacle := launch.call.obstacle or _backend_obstacle(analysis, launch):
        return None, obstacle
    if launch.stream and Place.CURRENT in analysis.contexts.stream_places(launch.stream, frame):
        return None, "its stream belongs to the device that is current now"
    if tensors := _tensors(analysis, launch, launch.call):
        return Fix("guard", tensors), ""
    return None, "no argument is provably a tensor on the caller's device"


def plan_move(analysis: Analysis, launch: Launch, allocation: Call) -> Fix | None:
    """For a tensor made on the current device: name the right one, or else select it."""
    device = device_argument(allocation)
    tensors = _tensors(analysis, launch, allocation)
    on_host = Excuses(analysis.resolver).of(placed(allocation.where.path, launch.function.frame))
    if (
        not tensors
        or on_host
        or "inside a" in allocation.obstacle
        or "generator" in allocation.keywords
    ):
        return None
    if (isinstance(device, Const) and device.value == "cuda") or (
        last_name(allocation) == "cuda" and not allocation.arguments
    ):
        return Fix("move", tensors)
    return (
        None
        if allocation.obstacle or _backend_obstacle(analysis, launch)
        else Fix("guard", tensors)
    )


def _backend_obstacle(analysis: Analysis, launch: Launch) -> str:
    if analysis.fix_guard:
        return ""
    module = launch.function.module
    inside = module.path.removeprefix(analysis.package.parent).lower()
    named = _OTHER_BACKEND.search(inside)
    if named or (module.contains(-1, *_BACKEND_CODE) and not module.contains(-1, "cuda")):
        return "this file is written for another backend; set `fix-guard` to that backend's guard"
    return ""


def _tensors(analysis: Analysis, launch: Launch, at: Call) -> tuple[str, ...]:
    """The names that hold one of the launch's tensors when the call `at` runs, best first."""
    frame, is_fresh = launch.function.frame, dict[str, bool]()
    now = frame.definition.call_order[at]
    for term, is_argument in _candidates(launch.call):
        name = last_name(term)
        is_live = (
            isinstance(term, Local) and term.born <= now and (term.died is None or term.died > now)
        )
        if not (is_live or (is_argument and at is launch.call)) or name in is_fresh:
            continue
        if _UNSAFE_NAME.search(name.lower()) or not _is_tensor(
            analysis, term, frame, at.where.path
        ):
            continue
        if _may_be_another_array(analysis, name, frame):
            continue
        origins = analysis.devices.origins(term, frame)
        if origins and all(map(_is_callers, origins)) and not _is_suspect(term, frame):
            is_fresh[name] = any(isinstance(origin.term, Call) for origin in origins)
        if len(is_fresh) == _ENOUGH:
            break
    return tuple(sorted(is_fresh, key=is_fresh.__getitem__))  # inputs before allocations


def _may_be_another_array(analysis: Analysis, name: str, frame: Frame) -> bool:
    """CuPy's and Numba's arrays have a `.shape` too, and torch's guard would fail on them."""
    module, unit = frame.definition.module, frame.definition.outlined
    if analysis.packs.words("array-packages").isdisjoint(_imported_packages(module)):
        return False
    sign = re.compile(rf"(?<![\w.]){re.escape(name)}(?:{_ONLY_TORCH})")
    return not sign.search(module.source.masked, unit.start, unit.end)


@remembered
def _imported_packages(module: Module) -> set[str]:
    return {each.module.partition(".")[0] for each in module.outline.all_imports()}


def _is_callers(origin: Origin) -> bool:
    """Not if it is made on a `device` argument that is "cuda" unless the caller says otherwise."""
    device = device_argument(origin.term) if isinstance(origin.term, Call) else None
    default = param.default if device and isinstance(param := bare(device), Param) else None
    return origin.place is Place.GIVEN and not (isinstance(default, Const) and default.value)


def _is_suspect(term: Term, frame: Frame) -> bool:
    """Whether the text says that it is on the host, or takes it away where the flow cannot see."""
    on_host, cleared = _suspects(frame.definition.module, frame.definition.unit)
    return last_name(term) in on_host or (
        last_name(term) in cleared and isinstance(bare(term), Param)
    )


@remembered
def _suspects(module: Module, index: int) -> tuple[set[str], set[str]]:
    unit = module.outline.units[index]
    text = module.source.text[unit.start : unit.end]
    signs = [
        line
        for line in text.split("\n")
        if "cpu" in line or "is_pinned" in line or "assert not" in line or "nonlocal" in line
    ]
    on_host = {
        word
        for line in signs
        for found in _ON_HOST.findall(line)
        for word in WORD.findall(" ".join(found))
    }
    return on_host, {
        line_before(text, found.start()).strip() for found in re.finditer(" = None\n", text)
    }


def _candidates(call: Call) -> Iterator[tuple[Term, bool]]:
    """The names among the arguments, then those that the arguments are views or holders of."""
    queue, seen = list(call.arguments), set(call.arguments)
    for position, term in enumerate(queue):
        is_argument = position < len(call.arguments)
        if isinstance(term, Local) or (isinstance(term, Free) and is_argument):
            yield term, is_argument
        inner: tuple[Term, ...] = ()
        if isinstance(term, Local | Items) or is_starred(term):
            inner = children(term)
        elif isinstance(term, Index) or (isinstance(term, Attr) and term.name in _VIEWS):
            inner = (term.base,)
        elif isinstance(term, Call):
            name = last_name(term)
            if name in _HOLDERS or (name.endswith("_like") and "device" not in term.keywords):
                inner = term.arguments
            elif (
                isinstance(term.func, Attr)
                and name != "to"
                and (name in _VIEWS or name == "data_ptr")
            ):
                inner = (term.func.base,)
        queue += [each for each in inner if each not in seen]
        seen.update(inner)


def _is_tensor(analysis: Analysis, term: Term, frame: Frame, path: Path) -> bool:
    def check(inner: Term) -> bool:
        return _is_tensor(analysis, inner, frame, path)

    if isinstance(term, Local):
        if any(not use or use[-1] in path for use in term.tensor_uses):
            return not _is_doubtful(bare(term))
        return check(term.value)
    if isinstance(term, Free):
        bindings = names.free_name(analysis.package, term.name, frame)
        return (
            len(bindings) == 1
            and isinstance(bindings[0], tuple)
            and _is_tensor(analysis, *bindings[0], ())
        )
    if isinstance(term, Param):
        return bool(annotation_names(term)) and not _is_doubtful(term)
    if isinstance(term, Choice):
        return all(map(check, alternatives(term))) or all(
            not isinstance(bare(arm), Choice) and check(arm) for _, arm in term.arms
        )
    if isinstance(term, Index) or (isinstance(term, Attr) and term.name in _VIEWS):
        return not isinstance(bare(term.base), Attr) and check(term.base)
    if isinstance(term, Op):
        return term.name in ARITHMETIC and any(map(check, term.operands))
    if not isinstance(term, Call):
        return False
    if last_name(term) in analysis.packs.words("allocators", "like-allocators"):
        return bool(analysis.resolver.roles(term.func, frame) & {"allocators", "like-allocators"})
    if isinstance(method := term.func, Attr):
        return method.name in _TENSOR_METHODS or (method.name in _VIEWS and check(method.base))
    return False


def _is_doubtful(term: Term) -> bool:
    """A parameter that may be None or another type, or a descriptor."""
    if isinstance(term, Param):
        words = annotation_names(term) - {"torch", "nn"}
        is_plain = all(word.endswith("Tensor") or word == "Parameter" for word in words)
        return not is_plain or term.default is not None or bool(term.star)
    return isinstance(term, Call) and last_name(term) in _HOLDERS

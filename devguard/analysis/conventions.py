"""Learns how a project calls its own guard, so that a fix can call it the same way."""

import re

from devguard.analysis import names
from devguard.analysis.devices import annotation_names
from devguard.analysis.module import Module
from devguard.analysis.package import Package
from devguard.analysis.syntax.facts import Attr, Call, Free, Term, alternatives, bare, last_name
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.analysis.values import Frame, Function
from devguard.summary import Helper

_HARMLESS = re.compile(
    r"device|gpu|cuda|compiling|available|nullcontext|ExitStack|enter_context|^__\w+__$"
    r"|^(?:getattr|hasattr|isinstance|callable|int|str|super|next|\w*Error)$",
    re.IGNORECASE,
)


def helper_behind(package: Package, guard: Term, frame: Frame) -> Helper | None:
    """For a guard written `name(argument)`, where the project defines the name."""
    for call in alternatives(guard):
        if not (isinstance(call, Call) and isinstance(call.func, Free) and len(call.args) == 1):
            continue
        home, name = package.binder(frame.definition.module, call.func.name)
        if call.keywords or name in home.outline.imports or not _does_nothing_else(home, name):
            continue
        for argument in (
            _taken(call.args[0]),
            expected_by(home, name),
            _by_name(last_name(call.args[0])),
        ):
            if argument is not None:
                return Helper(home.path, name, argument)
    return None


def _texts(home: Module, name: str) -> list[str]:
    units = [home.outline.units[i] for i in home.outline.binders.get((NO_CLASS, name), ())]
    return [home.source.masked[unit.header : unit.end] for unit in units]


def _does_nothing_else(home: Module, name: str) -> bool:
    """A helper that also switches streams, seeds or turns off gradients would change behaviour."""
    called = {word for text in _texts(home, name) for word in re.findall(r"(\w+)\(", text)}
    return bool(_texts(home, name)) and all(_HARMLESS.search(word) for word in called - {name})


def _taken(argument: Term) -> str | None:
    term = bare(argument)
    if last_name(term) == "get_device":
        return ".get_device()"
    return (
        {"device": ".device", "index": ".device.index"}.get(term.name)
        if isinstance(term, Attr)
        else None
    )


def _by_name(name: str) -> str | None:
    if re.search(r"index|idx|_id$|ordinal", name):
        return ".device.index"
    return ".device" if "dev" in name else None


def expected_by(home: Module, name: str) -> str | None:
    """What a function's first parameter wants of a tensor: "" for the tensor itself."""
    for binding in names.member(home, NO_CLASS, name):
        if isinstance(binding, Function) and binding.definition.scope.params:
            param, text = binding.definition.scope.params[0], _texts(home, name)[-1]
            words, its = annotation_names(param), rf"(?<![\w.]){param.name}"
            if "Tensor" in words or re.search(
                rf"{its}\.(?:device|is_cuda|get_device)\b|device_of\({its}\)", text
            ):
                return ""
            if words == {"int"} or re.search(rf"device_index\({its}\)", text):
                return ".device.index"
            is_device = "device" in words or re.search(rf"{its}\.type\b|\.device\({its}\)", text)
            return _by_name(param.name) or (".device" if is_device else None)
    return None

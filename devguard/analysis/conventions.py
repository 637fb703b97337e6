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


def helper_behind(package: Package, guard: Term, frame: Frame) -> Helper | None:
    """For a guard written `name(argument)`, where the project defines the name."""
    for call in alternatives(guard):
        if not (isinstance(call, Call) and isinstance(call.func, Free) and len(call.args) == 1):
            continue
        home, name = package.binder(frame.definition.module, call.func.name)
        is_own = name not in home.outline.imports and (NO_CLASS, name) in home.outline.binders
        if (
            is_own
            and not call.keywords
            and "stream" not in f"{name} {last_name(call.args[0])}".lower()
        ):
            argument = _taken(call.args[0])
            argument = expected_by(home, name) if argument is None else argument
            argument = _by_name(last_name(call.args[0])) if argument is None else argument
            if argument is not None:
                return Helper(home.path, name, argument)
    return None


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
            param = binding.definition.scope.params[0]
            words = annotation_names(param)
            as_tensor = [f"{param.name}.{each}" for each in ("device", "is_cuda", "get_device")]
            if "Tensor" in words or home.contains(
                binding.definition.unit, *as_tensor, f"device_of({param.name}"
            ):
                return ""
            return ".device.index" if words == {"int"} else _by_name(param.name) or ".device"
    return None

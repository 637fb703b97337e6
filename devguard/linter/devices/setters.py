"""Finds the project's functions that leave another device current for their caller.

The flow pass reads a callee only if it is called by one of their names.
"""

from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.calls import STACK_METHODS
from devguard.linter.devices.model import Fixed, Of
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.package import Package
from devguard.linter.semantic.values import Frame, open_frame
from devguard.linter.syntax import search

SETTING = ("set-device", "push-device", "pop-device")
ENTERING = ("__enter__", *STACK_METHODS[:2])


def built_in(package: Package) -> frozenset[str]:
    """What the flow pass must look at, whatever the project defines."""
    words = package.frameworks.words(*SETTING, "set-stream", "current-device")
    return words | {"__enter__", "__exit__", *STACK_METHODS}


def setters_in(
    package: Package, module: Module, words: frozenset[str]
) -> tuple[set[str], set[str]]:
    """The file's setters that use these words, and those of them whose callers may be setters."""
    found, passed_on = set[str](), set[str]()
    guards = package.frameworks.words("guards", "tensor-guards", "any-guards")
    gates, text = package.frameworks.gated_words(*SETTING), module.source.text
    queue = sorted(w for w in words if w not in gates or any(p in text for p, _ in gates[w]))
    for word in queue:
        more = set(module.aliases(word)) if word in words else set()
        passed_on.update(filter(module.candidates, more))
        known = built_in(package) | {*queue} | more
        for unit in module.mentions(word):
            if word in ENTERING and not any(_calls(module, unit, each) for each in guards):
                continue
            for frame in map(open_frame, module.definitions(unit)):
                if reach := _reach(Analysis(package, known), frame):
                    name = _called_as(frame)
                    more.add(name)
                    passed_on.update([name] * (reach == "package"))
        queue += sorted(more - {*queue})
        found |= more
    return found, passed_on


def _calls(module: Module, unit: int, word: str) -> bool:
    offsets = module.mentions(word).get(unit, ())
    return any(search.after(module.source, at + len(word)).startswith("(") for at in offsets)


def _called_as(frame: Frame) -> str:
    owner, name = frame.definition.owner, frame.scope.name
    is_unnamed = name in ("__call__", "forward", "__init__", "__exit__")
    return owner.scope.name if owner and is_unnamed else name


def _reach(analysis: Analysis, frame: Frame) -> str:
    """Start-up code chooses a device of its own. A helper sets the one that it is given."""
    if frame.scope.kind != "def" or frame.scope.name == "__enter__" or frame.scope.yields:
        return ""
    left = [each.current for each in analysis.flow.trace(frame).run.returned]
    if frame.scope.name == "__exit__":  # most only put the earlier device back
        return "package" if any(isinstance(each.device, Fixed) for each in left) else ""
    entered = [
        s.current for s in analysis.flow.trace(frame).run.returned if s.saved and s.current.cause
    ]
    devices = [each.device for each in left if each.device_set_by or each in entered]
    own = [each.name for each in frame.scope.params[bool(frame.definition.owner) :]]
    if any(isinstance(d, Fixed) or (isinstance(d, Of) and d.root in own) for d in devices):
        return "package" if frame.function.closure.definition.is_module else "file"
    return "file" if devices else ""

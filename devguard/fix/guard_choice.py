"""Chooses which guard a fix writes in one file, and the import that it needs."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from devguard.analysis import names
from devguard.analysis.contexts import Kind
from devguard.analysis.devices import annotation_names
from devguard.analysis.module import Module
from devguard.analysis.syntax.facts import Attr, Call, Free, Term, alternatives, bare, last_name
from devguard.analysis.syntax.outline import NO_CLASS
from devguard.analysis.syntax.sketch import find_word
from devguard.analysis.values import Function
from devguard.analysis.verdicts import Analysis
from devguard.config import FIX_GUARD, read_toml
from devguard.files import project_file

_TORCH_GUARD = ".cuda.device({0}.device if {0}.is_cuda else -1)"
_VENDORED = re.compile(r".*[/\\]_?(?:third_party|3rdparty|vendor|vendored)[/\\][^/\\]+")
_OURS = re.compile(r"triton[-_.]devguard\b", re.IGNORECASE)


class Guard(NamedTuple):
    name: str  # the one global name that it needs
    rest: str  # what follows the name, with `{0}` for the tensor
    import_line: str  # empty if the file has the name already

    def on(self, tensor: str) -> str:
        return self.name + self.rest.format(tensor)


class _Helper(NamedTuple):
    home: Module
    name: str
    argument: str  # what is taken from the tensor, such as ".device"


class GuardChoice:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._package = analysis.package
        self._loaded: dict[Module, set[Module]] = {}

    def for_file(self, module: Module) -> Iterator[Guard]:
        """Best first. Each can be imported without a new dependency or a cycle."""
        if configured := FIX_GUARD.fullmatch(self._analysis.fix_guard):
            yield from self._configured(module, configured[1], configured[2])
            return
        for helper in sorted(self._helpers, key=lambda each: self._distance(each, module)):
            users = self._helpers[helper]
            is_shared = not helper.name.startswith("_") or len({helper.home, *users}) > 1
            if module is helper.home or (is_shared and _vendor(helper.home) == _vendor(module)):
                yield from self._from_project(module, helper)
        if self._depends_on_devguard:
            yield from self._from_library(module, "devguard", "device_context", "({0})")
        yield from self._from_library(module, "torch", "", _TORCH_GUARD)

    def _distance(self, helper: _Helper, module: Module) -> tuple[bool, int, int, str]:
        users = self._helpers[helper]
        shared = len(os.path.commonpath([helper.home.folder, module.folder]))
        return not users[module], -shared, -users.total(), helper.name

    @cached_property
    def _helpers(self) -> dict[_Helper, Counter[Module]]:
        """The project's own guards, and how often each file enters them."""
        found: dict[_Helper, Counter[Module]] = defaultdict(Counter)
        for (term, frame), effect in list(self._analysis.contexts.entered.items()):
            module = frame.definition.module
            for call in alternatives(term) if effect.kind is Kind.GUARD else ():
                if not (isinstance(call, Call) and isinstance(call.func, Free) and call.args):
                    continue
                home, name = self._package.binder(module, call.func.name)
                is_own = (
                    name not in home.outline.imports and (NO_CLASS, name) in home.outline.binders
                )
                is_guard = self._analysis.contexts.entering(call, frame).kind is Kind.GUARD
                is_stream = "stream" in f"{name} {last_name(call.args[0])}".lower()
                if is_own and is_guard and len(call.arguments) == 1 and not is_stream:
                    found[_Helper(home, name, _taken(call.args[0], home, name))][module] += 1
        return found

    def _configured(self, module: Module, dotted: str, argument: str | None) -> Iterator[Guard]:
        origin, _, name = dotted.rpartition(".")
        home = self._package.module_at(self._package.find(module, origin) or "")
        if argument is None:
            takes_device = "guards" in self._analysis.packs.roles(name) or name == "device_index"
            argument = ".device" if takes_device else ""
            argument = (
                _expected(*self._package.binder(home, name)) or argument if home else argument
            )
            argument = (
                ".device.index" if name == "device_index" else argument.removeprefix("tensor")
            )
        if home:
            yield from self._from_project(module, _Helper(home, name, argument))
        elif origin.partition(".")[0] == "torch":
            yield from self._from_library(module, "torch", "", f"{dotted[5:]}({{0}}{argument})")
        else:
            yield from self._from_library(module, origin, name, f"({{0}}{argument})")

    def _from_project(self, module: Module, helper: _Helper) -> Iterator[Guard]:
        home, name, rest = helper.home, helper.name, f"({{0}}{helper.argument})"
        if module is home:
            yield Guard(name, rest, "")
        for entry in module.imports_by_name.get(name, ()):
            same = self._package.binder(module, entry.alias) == self._package.binder(home, name)
            if same and is_bound_on_import(module, entry.unit):
                yield Guard(entry.alias, rest, "")
        if _is_free(module, name) and module not in self._loads(home, module):
            yield Guard(name, rest, f"from {self._spelled(home, module)} import {name}")

    def _from_library(self, module: Module, origin: str, name: str, rest: str) -> Iterator[Guard]:
        entries = [e for e in module.imports_by_name.get(name, ()) if e.module == origin]
        for entry in entries:
            if is_bound_on_import(module, entry.unit):
                yield Guard(entry.alias, rest, "")
        line = f"from {origin} import {name}" if name else f"import {origin}"
        alias = name or origin
        binders = module.outline.binders.get((NO_CLASS, alias), [])
        if set(binders) <= {entry.unit for entry in entries}:
            yield Guard(alias, rest, line)

    def _spelled(self, home: Module, user: Module) -> str:
        """Relative where the file's other imports are, or where the full name would not resolve."""
        dotted = self._package.dotted(home.path)
        origins = [each.module for entries in user.outline.imports.values() for each in entries]
        relative = any(origin.startswith(".") for origin in origins)
        absolute = any(origin.startswith(dotted.partition(".")[0] + ".") for origin in origins)
        if self._package.find(user, dotted) == home.path and (absolute or not relative):
            return dotted
        target = home.folder if home.is_init else home.path.removesuffix(".py")
        parts = [part for part in os.path.relpath(target, user.folder).split(os.sep) if part != "."]
        return "." * (parts.count("..") + 1) + ".".join(part for part in parts if part != "..")

    def _loads(self, home: Module, user: Module) -> set[Module]:
        """The files that `user` would set loading by importing `home`."""
        found: set[Module] = set()
        stack = [home]
        while stack:
            module = stack.pop()
            if module not in found:
                found.add(module)
                stack += self._imported_by(module)
                # The packages that `user` is in have started loading before it does.
                parent = os.path.dirname(module.folder) if module.is_init else module.folder
                init = self._package.modules.get(os.path.join(parent, "__init__.py"))
                stack += [init] if init and not user.path.startswith(parent + os.sep) else []
        return found

    def _imported_by(self, module: Module) -> set[Module]:
        if module not in self._loaded:
            package, places = self._package, list[str | None]()
            for entry in (each for entries in module.outline.imports.values() for each in entries):
                if is_bound_on_import(module, entry.unit, certainly=False):
                    place = package.find(module, entry.loads or entry.module)
                    places.append(
                        (place and entry.name and package.child(place, entry.name)) or place
                    )
            self._loaded[module] = {
                package.modules[p] for p in places if p and p in package.modules
            }
        return self._loaded[module]

    @cached_property
    def _depends_on_devguard(self) -> bool:
        path = project_file(self._package.top)
        needs = read_toml(path).get("project", {}).get("dependencies", []) if path else []
        users = [
            m
            for m in self._package.using("devguard")
            + self._package.using("device_context")
            + self._package.using("guarded")
        ]
        return any(_OURS.match(str(each)) for each in needs) or any(
            entry.module == "devguard" and module.outline.units[entry.unit].kind == "import"
            for module in users
            if "test" not in module.path.removeprefix(self._package.parent)
            for entries in module.outline.imports.values()
            for entry in entries
        )


def is_bound_on_import(module: Module, unit: int, certainly: bool = True) -> bool:
    """Whether an import in this unit runs when the file is loaded."""
    outlined = module.outline.units[unit]
    if outlined.kind != "other" or outlined.owner != NO_CLASS:
        return outlined.kind == "import" and outlined.owner == NO_CLASS
    is_try = module.source.masked.startswith(("try", "import", "from"), outlined.start)
    return (is_try or not certainly) and not module.contains(unit, "TYPE_CHECKING")


def _is_free(module: Module, name: str) -> bool:
    masked = module.source.masked
    return all(masked[at - 1] == "." for at in find_word(masked, name))


def _vendor(module: Module) -> str:
    found = _VENDORED.match(module.folder)
    return found[0] if found else ""


def _taken(argument: Term, home: Module, helper: str) -> str:
    """What the helper is given, to judge by one use of it."""
    for term in (argument, bare(argument)):
        if last_name(term) == "get_device":
            return ".get_device()"
        if isinstance(term, Attr) and term.name in ("device", "index"):
            return ".device" if term.name == "device" else ".device.index"
    return (_expected(home, helper) or _by_name(last_name(argument))).removeprefix("tensor")


def _by_name(name: str) -> str:
    if "index" in name or "idx" in name or name.endswith("_id"):
        return "tensor.device.index"
    return "tensor.device" if "dev" in name else "tensor"


def _expected(home: Module, name: str) -> str:
    """What a function's first parameter asks for, if it is a function."""
    for binding in names.member(home, NO_CLASS, name):
        if isinstance(binding, Function) and (params := binding.definition.scope.params):
            words, scope = annotation_names(params[0]), binding.definition.scope
            text = home.source.masked[
                binding.definition.outlined.start : binding.definition.outlined.end
            ]
            if "Tensor" in words or re.search(
                rf"\b{params[0].name}\.(?:device|is_cuda|get_device)\b", text
            ):
                return "tensor"
            by_name = _by_name(scope.params[0].name)
            return (
                "tensor.device.index"
                if words == {"int"}
                else by_name
                if by_name != "tensor" or "device_of" in text
                else "tensor.device"
            )
    return ""

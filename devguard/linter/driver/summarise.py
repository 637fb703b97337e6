"""Runs the checks on the parts of one file where their triggers are."""

from collections.abc import Iterator

from devguard.linter.checks import all_checks
from devguard.linter.checks.claims import Claim, Trigger
from devguard.linter.devices.analysis import Analysis
from devguard.linter.devices.kernels import MAKERS, launch_sites
from devguard.linter.devices.model import Launcher
from devguard.linter.driver.records import Hints, Pending, Summary
from devguard.linter.driver.scan import KERNELS
from devguard.linter.errors import SourceError
from devguard.linter.findings import Span
from devguard.linter.fix.plan import with_fix
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.package import Package
from devguard.linter.semantic.references import References
from devguard.linter.semantic.values import Frame, open_frame
from devguard.linter.syntax import search
from devguard.linter.syntax.units import check_syntax


class Summariser:
    """With `is_reference`, every unit is parsed and checked, whatever its text."""

    def __init__(self, package: Package, path: str, setters: frozenset[str], is_reference: bool):
        self._package, self._module = package, package.module(path)
        self._setters, self._is_reference = setters, is_reference
        record = self._record = package.records[path]
        self._known = {*f"{record.imported} {record.attributes} {record.modules}".split()}
        self._found: dict[Trigger, list[int]] = {}

    def _units(self, triggers: tuple[Trigger, ...]) -> set[int]:
        if self._is_reference:
            return set(range(len(self._module.units)))
        for each in triggers:
            if each not in self._found:
                self._found[each] = each.units(self._module, self._package.frameworks, self._known)
        return {unit for each in triggers for unit in self._found[each]}

    def _frames(self, unit: int) -> Iterator[Frame]:
        return map(open_frame, self._module.definitions(unit))

    def kernels(self) -> dict[str, Hints]:
        """Where the kernels that the file makes or imports are launched, by file."""
        analysis = Analysis(self._package, self._setters)
        found: dict[str, set[tuple[int, int, Launcher]]] = {}
        for unit in sorted(self._units((KERNELS,))):
            is_plain = self._is_plain_kernel(unit, References(analysis.evaluator))
            for frame in () if is_plain else self._frames(unit):
                for (path, *site), launcher in launch_sites(analysis, frame):
                    found.setdefault(path, set()).add((site[0], site[1], launcher))
        return {path: frozenset(hints) for path, hints in found.items()}

    def _is_plain_kernel(self, unit: int, references: References) -> bool:
        """Whether host code has the kernel only as `name[grid](...)`, which is found anyway."""
        module, package = self._module, self._package
        name, roles = module.units[unit].name, module.decorator_roles(unit)
        if self._is_reference or "device-code" not in roles:
            return False
        if "host-functions" in roles:
            return unit not in module.mentions("launch")
        if not roles.isdisjoint(MAKERS[1:]):
            return False
        if MAKERS[0] not in roles or module.units[unit].owner >= 0:
            return MAKERS[0] not in roles
        users = references.modules({module.path, *package.paths_with("imported", name)})
        places = [(user, *each) for user in users for each in user.mentions(name).items()]
        return all(
            user.is_kernel(each) or search.is_called_or_imported(user.source, at, name)
            for user, each, offsets in (*places, *references.dotted(module, name))
            for at in offsets
        )

    def summary(self, hints: Hints, own_setters: frozenset[str]) -> Summary:
        module, known = self._module, {(unit, end): each for unit, end, each in sorted(hints)}
        hinted = {unit for unit, _ in known}
        setting = {unit for word in own_setters for unit in module.mentions(word)}
        wanted = {
            check: self._units(check.TRIGGERS)
            | (hinted if _LAUNCH_ROLE in (r for t in check.TRIGGERS for r in t.roles) else set())
            | (setting if getattr(check, "RUNS_ON_SETTERS", False) else set())
            for check in all_checks()
        }
        pending, sites = list[Pending](), set[tuple[int, int]]()
        analysis = Analysis(self._package, self._setters, known)
        for unit in sorted(set[int]().union(*wanted.values())):
            analysis.budget.renew()
            for frame in () if module.is_kernel(unit) else self._frames(unit):
                claims = [
                    claim
                    for check, units in wanted.items()
                    if unit in units
                    for claim in check.check(analysis, frame)
                ]
                pending += (_pending(analysis, each, frame) for each in claims)
                sites.update((unit, each.launch.call.end) for each in claims if each.launch)
        return Summary(pending, frozenset(sites), _comments(module), self._error(bool(sites)))

    def _error(self, has_launches: bool) -> tuple[str, int] | None:
        module = self._module
        if not (self._record.may_launch or has_launches):
            return None
        try:
            if module.errors:
                raise module.errors[min(module.errors)]
            check_syntax(module.source, module.units) if has_launches else None
        except SourceError as error:
            return error.cause, error.row
        return None


_LAUNCH_ROLE = "launchers"


def _pending(analysis: Analysis, claim: Claim, frame: Frame) -> Pending:
    needs = claim.needs or ()
    met = tuple(each for each in needs if analysis.is_met(each, frame))
    unmet = None if claim.needs is None else tuple(each for each in needs if each not in met)
    is_bare = any(each.cause is None for each in met)  # `--strict` wants a guard there too
    finding = with_fix(analysis, claim) if unmet or is_bare else claim.finding
    files = analysis.helper_files(frame) if claim.launch else ()
    return Pending(finding, frame.definition.id, unmet, met, frozenset(files))


def _comments(module: Module) -> list[tuple[Span, str]]:
    source = module.source
    found = source.comments() if search.SUPPRESSION in source.text else []
    return [(source.span(at, at + len(t)), t) for at, t in found if search.SUPPRESSION in t]

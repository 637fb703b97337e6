"""The questions that the analysis answers. Importing this loads libcst, so a warm run does not."""

from devguard.analysis.analysis import Analysis
from devguard.analysis.carriers import spread
from devguard.analysis.devices import Place
from devguard.analysis.launches import Launch
from devguard.analysis.package import Package
from devguard.analysis.parsing import scopes_of
from devguard.analysis.syntax.facts import Call
from devguard.analysis.syntax.seeds import SUPPRESSION
from devguard.analysis.values import Definition
from devguard.checks import CHECKS
from devguard.findings import FunctionId
from devguard.fix.tensors import plan_guard
from devguard.summary import Carriers, Edge, Effect, FileSummary, Kind, LaunchSummary, Node


class Summariser:
    def __init__(self, package: Package, fix_guard: str) -> None:
        self._package = package
        self._analysis = Analysis(package, fix_guard)

    def carriers(self, path: str) -> Carriers:
        return spread(self._analysis.finder, self._package.modules[path])

    def file(self, path: str, carriers: Carriers) -> FileSummary:
        analysis, module = self._analysis, self._package.modules[path]
        analysis.finder.carriers, seeds = carriers, module.seeds
        hits = module.record.hits
        if module.outline.error:
            return FileSummary(
                [], [], [], module.outline.error if hits and hits.may_launch else None
            )
        comments = module.source.comments() if hits and hits.has_suppressions else []
        units = [
            u
            for u in (*seeds.units, *(unit for _, unit in sorted(carriers.units)))
            if not module.is_kernel(u)
        ]
        return FileSummary(
            [self._launch(launch) for launch in analysis.launches(module)],
            [finding for check in CHECKS for finding in check(analysis, module)],
            [
                (module.source.span(at, at + len(text)), text)
                for at, text in comments
                if SUPPRESSION in text
            ],
            next(filter(None, (scopes_of(module, unit)[0].error for unit in units)), None),
        )

    def _launch(self, launch: Launch) -> LaunchSummary:
        analysis, function = self._analysis, launch.function
        effect = _lean(analysis.effect_at(launch.call, function))
        span = function.span(launch.call)
        if effect.kind is Kind.GUARD:
            return LaunchSummary(
                function.id, span, launch.kernel, effect, "", None, "", frozenset()
            )
        fix, obstacle = plan_guard(analysis, launch)
        helpers = analysis.guards.helpers.files(function)
        own = self._own_tensors(launch)
        return LaunchSummary(function.id, span, launch.kernel, effect, own, fix, obstacle, helpers)

    def _own_tensors(self, launch: Launch) -> str:
        devices, frame = self._analysis.devices, launch.function.frame
        if not devices.makes_its_own(frame):
            return ""
        origins = devices.launched(launch.call, frame)
        places = {origin.place for origin in origins} - {Place.HOST}
        made_in = {c for o in origins if isinstance(o.term, Call) for c in o.term.where.contexts}
        left = [c for c in made_in if c not in launch.call.where.contexts]
        if (
            not places
            or Place.GIVEN in places
            or any(self._analysis.contexts.entering(c, frame).decides for c in left)
        ):
            return ""
        return "fixed" if Place.FIXED in places else "current"

    def node(self, function: FunctionId, exact: bool, thorough: bool) -> Node:
        """Above a launching function, the first unguarded edge will do unless more is asked for."""
        analysis, module = self._analysis, self._package.file(function.path)
        definition = Definition.of(module, function.unit, function.scope)
        decorators = _lean(analysis.guards.of_decorators(definition))
        if decorators.kind is Kind.GUARD:
            return Node(decorators, (), frozenset())
        wants_all = exact or thorough or function.unit in module.seeds.launches
        edges: dict[Edge, None] = {}
        for edge in analysis.callers.of(definition, exact):
            is_enough = not wants_all and not edge.effect.decides and edge.caller != function
            lean = edge._replace(effect=_lean(edge.effect), is_rough=edge.is_rough or is_enough)
            edges[lean] = None
            if is_enough:
                break
        return Node(decorators, tuple(edges), analysis.guards.helpers.files(definition))


def _lean(effect: Effect) -> Effect:
    return effect._replace(subjects=frozenset()) if effect.subjects else effect

"""Which of a launch's arguments are its data, and which of those can be no tensors."""

from collections.abc import Iterator
from typing import NamedTuple

from devguard.linter.devices import evidence
from devguard.linter.devices.launches import Launches
from devguard.linter.devices.model import Launcher, Of
from devguard.linter.devices.placement import Placement
from devguard.linter.semantic.stores import added_to
from devguard.linter.semantic.values import Frame, Function, Written
from devguard.linter.syntax.terms import Call, Items, Param, Term, bare, is_starred, walk


class Launch(NamedTuple):
    call: Call
    frame: Frame
    launcher: Launcher


def parts(terms: list[Term]) -> list[Term]:
    """With each tuple or list that is written out replaced by its items."""
    found = []
    for term in terms:
        inner = _unstarred(term)
        found += parts(inner.items) if isinstance(inner, Items) else [term]
    return found


def _unstarred(term: Term) -> Term:
    return bare(next(iter(term.parts())) if is_starred(term) else term)


class Arguments:
    def __init__(self, finder: Launches, nearby: Placement) -> None:
        self._finder, self._nearby = finder, nearby

    def _kernel_position(self, launch: Launch) -> int:
        """As in `launch(stream, grid, kernel, data)`. 0 where the kernel itself is called."""
        frameworks = self._nearby.evaluator.frameworks
        return frameworks.look_up("kernel-argument", launch.launcher.maker) or 0

    def data(self, launch: Launch) -> list[Term]:
        """What the kernel is given."""
        position = self._kernel_position(launch)
        given = launch.call.arguments[position + 1 if position else 0 :]
        held = map(_unstarred, given)
        return parts([*given, *(t for each in held for t in added_to(each, launch.frame.scope))])

    def supplied(self, launch: Launch) -> Iterator[Written]:
        """What the functions among the data return, as an autotuner is given its tensors."""
        for term in self.data(launch) if self._kernel_position(launch) else ():
            for value in self._nearby.evaluator.values(term, launch.frame):
                if isinstance(value, Function):
                    run = value.closure.nested(value.definition)
                    for each in parts([jump.value for jump in run.scope.returns]):
                        if set(walk(each)).isdisjoint(run.scope.params):  # else it is an option
                            yield Written(each, run)

    def scalars(self, launch: Launch) -> set[Term]:
        unread = () if launch.launcher.is_on_grid else self.data(launch)
        return {*(t for t in unread if self._is_option(t, launch)), *self._scalars_of_body(launch)}

    def _is_option(self, term: Term, launch: Launch) -> bool:
        """It comes from parameters, none of which is seen to be a tensor.

        A parameter that is passed just as it is, by position, may still be one.
        """
        call, frame, _ = launch
        if isinstance(bare(term), Param) and term not in call.keywords.values():
            return False
        spots = self._nearby.tensor(term, frame)
        roots = {s.device.root for s in spots if isinstance(s.device, Of) and not s.made}
        params = [p for p in frame.scope.params[bool(frame.definition.owner) :] if p.name in roots]
        return bool(params) and not any(evidence.is_tensor(p, frame.scope) for p in params)

    def _scalars_of_body(self, launch: Launch) -> Iterator[Term]:
        """Only a kernel on a grid shows its pointers by use. Others must declare their numbers."""
        (call, frame, launcher), position = launch, self._kernel_position(launch)
        kernel, args = call.func, call.args
        if position:
            kernel, *args = call.args[position:] or [call.func]
            args = packed.items if args and isinstance(packed := bare(args[0]), Items) else args
        args = args[: next((n for n, each in enumerate(args) if is_starred(each)), len(args))]
        for body in self._finder.bodies(kernel, frame):
            given = {p.name: t for p, t in zip(body.params, args, strict=False)} | call.keywords
            scalars = (
                evidence.scalars_of_kernel(body)
                if launcher.is_on_grid
                else {p for p in body.params if p.annotation and evidence.is_number(p, body)}
            )
            yield from (given[p.name] for p in scalars if p.name in given)

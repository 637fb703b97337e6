"""What one call does to the state."""

from itertools import islice
from typing import TYPE_CHECKING

from devguard.linter.devices.contexts import subject
from devguard.linter.devices.model import Cause
from devguard.linter.devices.state import Saved, State, joined
from devguard.linter.semantic.names import is_global
from devguard.linter.semantic.values import Frame, Function, Written, maker_of
from devguard.linter.syntax import terms
from devguard.linter.syntax.terms import (
    Attr,
    Call,
    Define,
    Name,
    Param,
    bare,
    last_name,
    spelling,
)

if TYPE_CHECKING:
    from devguard.linter.devices.flow import Flow

STACK_METHODS = ("enter_context", "enter_async_context", "callback", "close")


class Calls:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._evaluator = flow, flow.evaluator
        self._roles = flow.evaluator.frameworks.roles
        self._callbacks: dict[Call, Call] = {}

    def may_switch(self, call: Call, frame: Frame) -> bool:
        func = bare(call.func)
        if isinstance(func, Attr) or (isinstance(func, Name) and is_global(func, frame)):
            return func.name in self._flow.setters
        if isinstance(func, Param):
            return frame.call is not None
        if isinstance(func, Define):
            return not self._flow.is_still(frame.nested(frame.definition.sibling(func.scope)))
        if isinstance(func, Name):  # a variable of an enclosing function
            found = [v for v in self._evaluator.values(func, frame) if isinstance(v, Function)]
            return any(v.definition.scope.name in self._flow.setters for v in found)
        return not self._flow.setters.isdisjoint(map(last_name, islice(terms.walk(func), 8)))

    def after(
        self, call: Call, frame: Frame, state: State, raised: list[State] | None = None
    ) -> State | None:
        """None for a call that has nothing to do with the current device or stream."""
        contexts, func = self._flow.contexts, bare(call.func)
        if isinstance(func, Attr) and (found := self._of_context(func, call, frame, state)):
            return found
        roles = self._evaluator.roles(func, frame)
        cause, by = Cause(spelling(call)), Written(call, frame)
        if "push-device" in roles:
            state = tuple(each.push(Saved("pushed", each.current)) for each in state)
        is_use = isinstance(func, Attr) and func.name == "use" and last_name(func.base) == "device"
        if roles & {"set-device", "push-device"} or is_use:
            return contexts.set_device(subject(call), call.path, frame, state, cause, by)
        if "pop-device" in roles:
            return contexts.leave(("pushed",), frame, state)
        if "set-stream" in roles and call.arguments:
            return contexts.set_stream(call.arguments[0], frame, state, cause, by)
        if roles & {"current-device", "current-stream", "default-stream", "new-stream"}:
            return state
        frames = [each for each in self._evaluator.frames(call, frame) if not each.scope.yields]
        runs = [self._flow.run(each, state) for each in frames if not each.scope.is_async]
        if not any(each.returned != state or each.raised not in ((), state) for each in runs):
            return None
        if raised is not None:
            raised += [each.raised for each in runs]
        return joined(*(each.returned for each in runs)) or None

    def _of_context(self, func: Attr, call: Call, frame: Frame, state: State) -> State | None:
        """A context that is entered or left by hand, or by an `ExitStack`."""
        if func.name == "__enter__":
            return self._flow.contexts.enter(func.base, frame, state)
        if func.name not in ("__exit__", *STACK_METHODS):
            return None
        bases = self._evaluator.values(func.base, frame)
        if func.name in ("__exit__", "close"):
            return self._flow.contexts.leave(bases, frame, state)
        stack = next((b for b in bases if "exit-stacks" in self._roles(maker_of(b))), None)
        if not call.args or not bases:
            return None
        if func.name != "callback":
            return self._flow.contexts.enter(call.args[0], frame, state, stack or bases[0])
        later = Call(call.args[0], call.args[1:], call.keywords, [], call.start, call.end, (), None)
        closer = Written(self._callbacks.setdefault(call, later), frame)
        return tuple(each.push(Saved(stack, None, closer)) for each in state) if stack else None

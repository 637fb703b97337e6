"""`assert_device_safe`: one call, with its tensors on the device that is not current."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from devguard.testing import blocks, hooks, scopes
from devguard.testing.errors import NothingCheckedError
from devguard.testing.frames import user_site
from devguard.testing.labels import tensors_in

__tracebackhide__ = True


def assert_device_safe[R](fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call `fn` with its tensor arguments on the device that is not current; return its result.

    Tensors inside lists, tuples and dicts are moved too, as are the parameters and buffers of
    modules. Gradients flow back to the originals.
    """
    call = functools.partial(fn, *args, **kwargs)  # this also unpacks `fn`, if it is a partial
    with _own_block() as devices, ExitStack() as undo:
        scope = scopes.innermost()
        move = _mover(devices.other)
        for table in _tables_of_modules(call):
            moved = {name: move(tensor) for name, tensor in table.items() if tensor is not None}
            undo.callback(table.update, {name: table[name] for name in moved})
            table.update(moved)
        args, kwargs = hooks.MAP_TENSORS(Tensor, move, (call.args, call.keywords))
        result = call.func(*args, **kwargs)
    if scope and not scope.tested:
        raise NothingCheckedError.at(user_site(), _why_nothing(scope, devices))
    if devices.mode == "simulated" and blocks.innermost() is None:
        _simulate_backward_later(result)
    return result


def _own_block() -> AbstractContextManager[blocks.Devices]:
    outer, scope = blocks.innermost(), scopes.innermost()
    if outer is None or scope is None:
        return blocks.two_devices()
    current = torch.device("cuda", torch.cuda.current_device())
    other = outer.current if current == outer.other else outer.other
    return blocks.block(current, other, outer.mode, scope.peer_access)


def _mover(device: torch.device) -> Callable[[Tensor], Tensor]:
    copies: dict[int, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:  # a tensor passed twice stays one tensor
            copies[id(tensor)] = copy = tensor.to(device)
            if copy.requires_grad:
                copy.retain_grad()
        return copies[id(tensor)]

    return move


def _tables_of_modules(value: object) -> Iterator[dict[str, Any]]:
    """The dicts in which the modules among `value` keep their parameters and buffers."""
    if isinstance(value, torch.nn.Module):
        for module in value.modules():
            yield from (vars(module)[name] for name in hooks.MODULE_TABLES)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tables_of_modules(item)
    elif isinstance(value, functools.partial):
        yield from _tables_of_modules((value.func, value.args, value.keywords))
    elif callable(value) and isinstance(getattr(value, "__self__", None), torch.nn.Module):
        yield from _tables_of_modules(value.__self__)  # type: ignore[attr-defined]


def _why_nothing(scope: scopes.Scope, devices: blocks.Devices) -> str:
    if not scope.launches:
        return (
            "nothing was checked, because the function launched no Triton kernel. It may have "
            "taken a fallback, or use another kind of kernel."
        )
    return (
        f"nothing was checked, because no launch had a tensor on {devices.other} (the last was "
        f"of {scope.last_kernel}). Pass the tensors as arguments, so that they are moved there."
    )


def _simulate_backward_later(result: object) -> None:
    """Without a GPU, the kernels of `result.backward()` need a block of their own to run in."""
    pending, seen = [tensor.grad_fn for tensor in tensors_in(result)], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
        if isinstance(node, hooks.BACKWARD_NODE.value):
            for name in hooks.BACKWARD_METHODS:
                setattr(node, name, functools.partial(_backward_in_block, weakref.ref(node), name))


def _backward_in_block(reference: Callable[[], Any], method: str, *gradients: Any) -> Any:
    node = reference()
    with _own_block() as devices:
        moved = hooks.MAP_TENSORS(Tensor, lambda tensor: tensor.to(devices.other), gradients)
        return getattr(type(node), method)(node, *moved)

"""Lets torch.compile treat a launcher as one operator."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

F = TypeVar("F", bound=Callable[..., Any])

# The operators last only as long as this object does.
_LIBRARY = torch.library.Library("devguard", "FRAGMENT")


def opaque(allocate: Callable[..., Any]) -> Callable[[F], F]:
    """Keep a launcher out of traced graphs, so that it picks its tiles from the real sizes.

    `allocate` takes the launcher's arguments and returns its outputs, unfilled. Eager calls
    skip the dispatcher, which would cost a good part of a small launch.
    """

    def decorate(launcher: F) -> F:
        name = launcher.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(launcher, mutates_args=()))
        _LIBRARY.impl(name, launcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"devguard::{name}", allocate, lib=_LIBRARY)
        operator = getattr(torch.ops.devguard, name).default

        def call(*args: Any) -> Any:
            if not is_compiling():
                return launcher(*args)
            # As in eager mode, the results carry no gradient.
            return operator(*[a.detach() if isinstance(a, torch.Tensor) else a for a in args])

        return cast(F, call)

    return decorate

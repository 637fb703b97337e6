"""`torch.library.opcheck` inside a block.

It traces the operator, and a traced graph has lost its guards. So the operator is judged by one
plain call, and torch's checks then run with its tensors' device current.
"""

from collections.abc import Callable
from typing import Any

import torch

from devguard.testing import hooks, scopes
from devguard.testing.errors import DeviceSafetyError
from devguard.testing.labels import HOST, index_of, tensors_in
from devguard.testing.standin import placement


def install(patches: hooks.Patches) -> None:
    patches.wrap(hooks.OPCHECK, _opcheck)


def _opcheck(
    original: Callable[..., Any], op: Any, args: Any, kwargs: Any = None, **options: Any
) -> Any:
    indices = [index for index in map(index_of, tensors_in((args, kwargs))) if index != HOST]
    if not indices:
        return original(op, args, kwargs, **options)
    copies = hooks.MAP_TENSORS(torch.Tensor, lambda t: t.detach().clone(), (args, kwargs or {}))
    try:
        op(*copies[0], **copies[1])
    except Exception as error:
        if isinstance(error, DeviceSafetyError):
            raise
        # torch's checks will meet any other error, and report it in their own way.
    with scopes.unchecked_on(indices[0]), placement.traced_on(indices[0]):
        return original(op, args, kwargs, **options)

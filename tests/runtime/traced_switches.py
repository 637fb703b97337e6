"""Checks the switches in compiled graphs, on a mock of CUDA's device selection.

It runs in a process of its own, because Dynamo keeps torch's functions when it is imported.
"""

from types import SimpleNamespace

import torch
from torch._subclasses import FakeTensorMode

from devguard import device_context, guarded
from devguard.runtime import guard

selected = [0]


def exchange(index):
    selected.append(index)
    return selected[-2]


def exchange_back(index):
    return exchange(index)


def add_one(x, where):
    with device_context(where):
        return x + 1


@guarded
def first_of(*values):
    return values[1] + 1


def switches(function, *args):
    function(*args)  # tracing switches too
    del selected[1:]
    function(*args)
    return selected[1:]


torch.cuda._exchange_device = exchange
torch.cuda._maybe_exchange_device = exchange_back
# Only the guard is told that there are GPUs: Dynamo would ask them for their random state.
guard._cuda = SimpleNamespace(is_available=lambda: True, device=torch.cuda.device)
guard.torch = SimpleNamespace(
    cuda=guard._cuda, xpu=torch.xpu, device=torch.device, is_tensor=torch.is_tensor
)

x = torch.ones(1)
compiled = torch.compile(add_one, fullgraph=True, backend="eager")
# The second index makes Dynamo treat that argument as dynamic.
for where, index in [(torch.device("cuda:1"), 1), ("cuda:1", 1), (1, 1), (2, 2), (3, 3)]:
    assert switches(compiled, x, where) == [index, 0], where


def traced_switches(function, *args):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: [None]

    torch.compile(function, fullgraph=True, backend=keep)(*args)
    return [node.args[0] for node in graphs[0].graph.nodes if node.target is exchange]


if not torch.cuda.is_available():  # else the fake tensor would need a real second GPU
    with FakeTensorMode():
        far = torch.empty(1, 1, device="cuda:1")
    assert traced_switches(lambda y: first_of(None, x, lambda: 1, y), far) == [1]
    assert traced_switches(lambda y: first_of(None, x, {}, [y]), far) == [1]

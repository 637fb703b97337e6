"""Microseconds per `with`, and those that `@guarded` adds to a call. Needs a GPU.

The tensor's device is already current.

python benchmarks/guard.py
"""

import ast
import contextlib
import timeit
from types import SimpleNamespace

import torch
from peers import source

from devguard import device_context, guarded

HELPER = "_fp8_triton_device_context"
CALLS, ROUNDS = 50_000, 9


def unsloth_helper(gpus):
    """Unsloth's guard as it runs on a machine with `gpus` GPUs, without importing Unsloth."""
    path = source("unsloth==2026.10.9") / "unsloth/kernels/fp8.py"
    module = ast.parse(path.read_text())
    module.body = [node for node in module.body if getattr(node, "name", None) == HELPER]
    library = torch
    if gpus != torch.cuda.device_count():
        cuda = SimpleNamespace(device=torch.cuda.device, device_count=lambda: gpus)
        library = SimpleNamespace(cuda=cuda, Tensor=torch.Tensor)
    names = {"torch": library, "nullcontext": contextlib.nullcontext}
    exec(compile(module, path, "exec"), names)
    return names[HELPER]


def fastest(cases):
    """Microseconds for each `(statement, names)`, at its best."""
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(ROUNDS):  # interleaved, so that a busy moment hits all of them alike
        for case, (statement, names) in cases.items():
            seconds = timeit.timeit(statement, globals=names, number=CALLS)
            best[case] = min(best[case], 1e6 * seconds / CALLS)
    return best


def time_contexts(x):
    guards = {
        "device_context(tensor)": (device_context, x),
        "device_context(device)": (device_context, x.device),
        "device_context(index)": (device_context, x.device.index),
        "torch.cuda.device(device)": (torch.cuda.device, x.device),
        "Unsloth, one GPU": (unsloth_helper(1), x),
        "Unsloth, several GPUs": (unsloth_helper(2), x),
    }
    best = fastest(
        {
            name: ("with guard(where): pass", {"guard": guard, "where": where})
            for name, (guard, where) in guards.items()
        }
    )
    for name, microseconds in best.items():
        ratio = microseconds / best["device_context(tensor)"]
        print(f"{name:38}{microseconds:5.2f} us {ratio:5.1f}x")


def time_decorator(x):
    def plain(a=None, b=None, c=None, d=None):
        pass

    values = {"x": x, "host": torch.zeros(1), "layer": torch.nn.Identity()}
    calls = ["x", "x, x, x, 1", "layer, x", "None, 1, host, x", "[x, x]", "a=x, b=1", "host, 1"]
    calls += ["layer, b=x", "a=1, b=None, c=x"]
    best = fastest(
        {
            (call, f): (f"f({call})", {"f": f, **values})
            for call in calls
            for f in (plain, guarded(plain))
        }
    )
    times = list(best.values())
    for call, bare, wrapped in zip(calls, times[::2], times[1::2], strict=True):
        print(f"{f'@guarded adds to f({call})':38}{wrapped - bare:5.2f} us")


def main():
    x = torch.zeros(1, device="cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    time_contexts(x)
    time_decorator(x)


if __name__ == "__main__":
    main()

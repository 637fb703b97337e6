"""Microseconds per `with`, for a tensor whose device is already current. Needs a GPU.

python benchmarks/guard.py
"""

import ast
import contextlib
import timeit
from types import SimpleNamespace

import torch
from peers import source

from devguard import device_context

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


def main():
    x = torch.zeros(1, device="cuda")
    guards = {
        "device_context(tensor)": (device_context, x),
        "device_context(device)": (device_context, x.device),
        "torch.cuda.device(device)": (torch.cuda.device, x.device),
        "Unsloth, one GPU": (unsloth_helper(1), x),
        "Unsloth, several GPUs": (unsloth_helper(2), x),
    }
    best = dict.fromkeys(guards, float("inf"))
    for _ in range(ROUNDS):  # interleaved, so that a busy moment hits all of them alike
        for name, (guard, where) in guards.items():
            names = {"guard": guard, "where": where}
            seconds = timeit.timeit("with guard(where): pass", globals=names, number=CALLS)
            best[name] = min(best[name], 1e6 * seconds / CALLS)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, microseconds in best.items():
        ratio = microseconds / best["device_context(tensor)"]
        print(f"{name:28}{microseconds:5.2f} us {ratio:5.1f}x")


if __name__ == "__main__":
    main()

"""Counts launch sites with Python's `ast`, apart from devguard, and says how many devguard lists.

devguard list TREE --output-format json > rows.json
python benchmarks/sites.py TREE rows.json

It finds only what one file shows, or a Triton kernel's name shows, so devguard lists more.
"""

import ast
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

LAUNCHERS = {"ct.launch": "cuTile", "cuda.tile.launch": "cuTile"}
ON_GPU = ("jit", "kernel", "prim_func")
WORDS = ("](", "launch(", "cute.compile", "helion.", "cuLaunchKernel")


def heads(function):
    return [ast.unparse(getattr(each, "func", each)) for each in function.decorator_list]


def host_calls(node, scope):
    """Each call outside device code, with the outermost function that holds it."""
    for child in ast.iter_child_nodes(node):
        is_function = isinstance(child, ast.FunctionDef)
        if not (is_function and any(each.endswith(ON_GPU) for each in heads(child))):
            yield from [(child, scope)] * isinstance(child, ast.Call)
            yield from host_calls(child, scope or (child if is_function else None))


def decorated(tree, *endings):
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    return {each.name for each in functions if any(h.endswith(endings) for h in heads(each))}


def holder(node):
    return ast.unparse(node.value if isinstance(node, ast.Subscript) else node)


def sites(tree, kernels):
    helion, compiled = decorated(tree, "helion.kernel", "helion.jit"), {}
    for call, scope in host_calls(tree, None):
        if scope not in compiled:
            stores = (each for each in ast.walk(scope or call) if isinstance(each, ast.Assign))
            made = (s for s in stores if isinstance(s.value, ast.Call))
            made = (s for s in made if holder(s.value.func) == "cute.compile")
            compiled[scope] = {holder(each.targets[0]) for each in made}
        name, is_indexed = holder(call.func), isinstance(call.func, ast.Subscript)
        if is_indexed and name in kernels:
            yield call.lineno, "Triton"
        elif name in compiled[scope]:
            yield call.lineno, "CuTe DSL"
        elif name in helion and not is_indexed:
            yield call.lineno, "Helion"
        elif name in LAUNCHERS or name.endswith("cuLaunchKernel"):
            yield call.lineno, LAUNCHERS.get(name, "cuda-python")


def main(root, rows):
    listed = {(r["filename"], r["location"]["row"]) for r in json.loads(Path(rows).read_text())}
    texts = {path: path.read_text(errors="replace") for path in Path(root).absolute().rglob("*.py")}
    kernels = set()
    for text in (each for each in texts.values() if "triton.jit" in each):
        kernels |= decorated(ast.parse(text), "triton.jit")
    counted, seen = Counter(), Counter()
    for path, text in texts.items():
        for row, kind in sites(ast.parse(text), kernels) if any(w in text for w in WORDS) else ():
            counted[kind] += 1
            seen[kind] += (str(path), row) in listed
            if (str(path), row) not in listed:
                print(f"not listed: {path}:{row} {kind}", file=sys.stderr)
    print(", ".join(f"{kind} {seen[kind]}/{counted[kind]}" for kind in counted), f"({len(listed)})")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.setrecursionlimit(20_000)
    main(*sys.argv[1:])

"""One guarded caller must not clear a launch that another, less plain, leaves unguarded."""

import pytest

HEAD = "import torch, triton\n@triton.jit\ndef k(x): pass\n"
GUARD = "with torch.cuda.device(x.device):"
FUNCTION = f"{HEAD}def _f(x): k[(1,)](x)\ndef safe(x):\n    {GUARD} _f(x)\n"
METHOD = f"{HEAD}class C(Base):\n    def _m(self, x): k[(1,)](x)\n"
METHOD = f"from lib.b import *\n{METHOD}    def safe(self, x):\n        {GUARD} self._m(x)\n"
LAYER = f"{HEAD}def safe(x):\n    {GUARD} _L()(x)\n"
LAYER += "class _L(torch.nn.Module):\n    def forward(self, x): k[(1,)](x)\n"
BASE = "class Base: pass\n"
OWNER = "class T(torch.nn.Module):\n    def forward(self, x): return {}\n    def __init__(self): "

# The file with the launch, what is added to it, and a second file.
CASES = {
    "module as an argument": (FUNCTION, "", "from lib import a\ndef u(x): (lambda m: m._f(x))(a)"),
    "module in a choice": (
        FUNCTION,
        "",
        "from lib import a\nimport o\nops = a if o.X else o\ndef u(x): ops._f(x)",
    ),
    "module in a table": (FUNCTION, "", "from lib import a\nT = {1: a}\ndef u(x, n): T[n]._f(x)"),
    "module returned": (
        FUNCTION,
        "",
        "def ops():\n    from lib import a\n    return a\ndef u(x): ops()._f(x)",
    ),
    "base": (METHOD, "", "class Base:\n    def u(self, x): self._m(x)"),
    "mixin": (METHOD, "class D(M, C): pass", f"{BASE}class M:\n    def u(self, x): self._m(x)"),
    "getattr": (METHOD, "    def u(self, x): getattr(self, '_m')(x)", BASE),
    "self as an argument": (
        METHOD,
        "    def u(self, x): go(self, x)",
        f"{BASE}def go(o, x): o._m(x)",
    ),
    "self kept": (
        METHOD,
        "    def u(self, x): H(self).go(x)",
        f"{BASE}class H:\n    def __init__(s, o): s.o = o\n    def go(s, x): s.o._m(x)",
    ),
    "self called": (LAYER, "    def u(self, x): return self(x)", ""),
    "instance returned": (LAYER, "def u(): return _L()", ""),
    "appended to a Sequential": (
        LAYER,
        OWNER.format("self.s(x)") + "self.s = torch.nn.Sequential(); self.s.append(_L())",
        "",
    ),
    "in a ModuleDict": (
        LAYER,
        OWNER.format("self.s.a(x)") + "self.s = torch.nn.ModuleDict({'a': _L()})",
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_launch_is_reported_only_with_the_second_caller(project, case):
    launching, added, other = CASES[case]
    project.write({"lib/__init__.py": "", "lib/a.py": launching, "lib/b.py": BASE})
    assert project.files("lib") == []
    project.write({"lib/a.py": f"{launching}{added}\n", "lib/b.py": f"{other}\n"})
    assert project.files("lib") == ["lib/a.py"]

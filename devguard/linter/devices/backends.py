"""The kinds of accelerator that a function is written for."""

from devguard.linter.semantic.values import Frame
from devguard.linter.syntax.terms import Attr, Const, Import, Term

CUDA = "cuda"


def backends_of(frame: Frame, known: frozenset[str]) -> frozenset[str]:
    """Those that its code names. One that names none serves what its file imports, or else CUDA."""
    named = {_backend(term) for term in frame.scope.users} & known - {"mps"}  # which has one device
    module = frame.definition.module
    extensions = {each for each in known if module.mentions(f"torch_{each}")}
    if extensions and CUDA not in named and not module.mentions(CUDA):
        return frozenset(named | extensions)
    demanded = {
        _backend(part)
        for call in frame.scope.calls[-1:]
        for test in call.path
        if test.is_forced and test.truth
        for part in (test.term, *test.term.parts())
    }
    return frozenset(named if demanded & named else named | {CUDA})


def _backend(term: Term) -> str:
    """`xpu` for `x.is_xpu`, `torch.xpu`, `"xpu"` and `import torch_xpu`."""
    if isinstance(term, Const):
        return term.value if isinstance(term.value, str) else ""
    if isinstance(term, Import):
        return term.module.removeprefix("torch_")
    return term.name.removeprefix("is_") if isinstance(term, Attr) else ""

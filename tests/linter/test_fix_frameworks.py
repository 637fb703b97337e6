"""Launches other than Triton's, and the other findings that a guard mends."""

from textwrap import dedent

import pytest
from linter_support import GUARD, KERNEL

# A line that starts with `>` goes into the guard.
CASES = {
    "cutile": """
        import cuda.tile as ct
        def f(kernel, x: torch.Tensor):
            size = x.numel()
        >   stream = torch.cuda.current_stream()
        >   ct.launch(stream, (size,), kernel, (x,))
    """,
    "cutile, with the arguments from a function": """
        import cuda.tile as ct
        def f(kernel, x: torch.Tensor):
            def arguments(size):
                return x, size
        >   ct.launch(torch.cuda.current_stream(), (1,), kernel, arguments(8))
    """,
    "cute": """
        import cutlass.cute as cute
        from cuda.bindings.driver import CUstream
        from cutlass.cute.runtime import from_dlpack
        def _view(t):
            return from_dlpack(t.detach()).mark_layout_dynamic()
        def f(op, x: torch.Tensor):
        >   view = _view(x)
        >   stream = CUstream(torch.cuda.current_stream().cuda_stream)
        >   compiled = cute.compile(op, view, stream)
        >   compiled(view, stream)
    """,
    "cute, with a generator of views": """
        import cutlass.cute as cute
        from cutlass.cute.runtime import from_dlpack
        compiled = cute.compile(print)
        def f(x: torch.Tensor):
            tensors = (x, torch.empty_like(x))
        >   compiled(*(from_dlpack(t) for t in tensors))
    """,
    "cute, where only the stream and the compilation need the device": """
        import cutlass.cute as cute
        from cuda.bindings.driver import CUstream
        from cutlass.cute.runtime import from_dlpack
        def f(op, x: torch.Tensor):
        >   stream = CUstream(torch.cuda.current_stream().cuda_stream)
        >   compiled = cute.compile(op, from_dlpack(x), stream, options="--enable-tvm-ffi")
            compiled(x, stream)
    """,
    "helion": """
        import helion
        @helion.kernel
        def double(x): ...
        def f(x: torch.Tensor):
        >   return double(x)
    """,
    "cuda.core": """
        from cuda.core import Stream, launch
        def f(config, kernel, x: torch.Tensor):
        >   stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
        >   launch(stream, config, kernel, x.data_ptr())
    """,
    "cupy": """
        import cupy
        scale = cupy.RawKernel("", "scale")
        def f(x: torch.Tensor):
        >   stream = cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)
        >   view = cupy.asarray(x)
        >   scale((1,), (1,), (view,), stream=stream)
    """,
    "numba": """
        from numba import cuda
        @cuda.jit
        def scale(x): ...
        def f(x: torch.Tensor):
        >   stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
        >   view = cuda.as_cuda_array(x.detach())
        >   scale[1, 1, stream](view)
    """,
    "a stream read before the guard": """
        import cuda.tile as ct
        def f(kernel, x: torch.Tensor):
        >   stream = torch.cuda.current_stream()
            with torch.cuda.device(x.device):
                ct.launch(stream, (1,), kernel, (x,))
    """,
    "a query before the guard": """
        def f(x: torch.Tensor):
        >   current = torch.cuda.current_device()
        >   count = torch.cuda.get_device_properties(current).multi_processor_count
            with torch.cuda.device(x.device):
                bump[(count,)](x)
    """,
}


def before_and_after(marked, guard):
    lines = dedent(marked).splitlines(keepends=True)
    first = next(number for number, line in enumerate(lines) if line.startswith(">"))
    after = [line.replace(">", "     ", line.startswith(">")) for line in lines]
    after.insert(first, f"    {guard}\n")
    return "".join(lines).replace("\n>", "\n "), "".join(after)


@pytest.mark.parametrize("name", CASES)
def test_all_that_feeds_the_launch_goes_into_the_guard(project, name):
    before, after = before_and_after(CASES[name], GUARD)
    assert project.fixed(before) == after
    assert project.findings() == []


@pytest.mark.parametrize("name", CASES)
def test_or_the_function_is_decorated(project, name):
    project.configure('fix-guard = "devguard.guarded"')
    before, _ = before_and_after(CASES[name], GUARD)
    assert project.fixed(before).endswith("@guarded\n" + before[before.index("def f(") :])
    assert project.findings() == []


@pytest.mark.parametrize(
    "start",
    [
        "view = 0\n    if n:\n        t = xs.contiguous()\n        view = convert(t)",
        "view = [convert(t) for t in [xs.contiguous()] * n]",
        "view = [t.contiguous() for t in xs]",
        "view = [(t := s.contiguous()) for s in xs]",
        "view = n or convert(t := xs.contiguous())",
        "t = xs.contiguous()\n    view = convert(t)\n    del t",
    ],
)
def test_a_variable_that_may_be_unbound_is_never_read(project, start):
    source = f"import cuda.tile as ct\ndef f(k, xs, n):\n    {start}\n"
    fixed = project.fixed(source + "    ct.launch(0, (1,), k, view)\n    bump[(1,)](*view)\n")
    assert "(t.device" not in fixed
    assert project.findings()


def test_a_cupy_array_is_guarded_by_its_own_device(project):
    marked = """
        import cupy
        scale = cupy.RawKernel("", "scale")
        def f(x: cupy.ndarray):
        >   out = cupy.empty_like(x)
        >   scale((1,), (1,), (x, out))
            return out
    """
    before, after = before_and_after(marked, "with x.device:")
    project.write(
        {"ops.py": before, "pyproject.toml": '[project]\ndependencies = ["triton-devguard"]'}
    )
    assert project.run("--fix").status == 0
    assert project.read("ops.py") == after


@pytest.mark.parametrize("call", ["synchronize()", "get_device_properties(0)"])
def test_a_wait_or_a_fixed_device_is_left_to_its_author(project, call):
    source = f"def f(x: torch.Tensor):\n    torch.cuda.{call}\n"
    source += "    with torch.cuda.device(x.device):\n        bump[(1,)](x)\n"
    project.write({"ops.py": KERNEL + source})
    assert [(f["code"], f["fixable"]) for f in project.json("check")] == [("DG009", False)]

"""A kernel library in miniature, with one launch that would run on the wrong GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(source, destination, factor, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets, mask=offsets < size)
    tl.store(destination + offsets, values * factor, mask=offsets < size)


def _scale(x, factor):
    out = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), 1024),)
    scale_kernel[grid](x, out, factor, x.numel(), BLOCK=1024)
    return out


def double(x):
    with torch.cuda.device(x.device):
        return _scale(x, 2.0)


def halve(x):
    return _scale(x, 0.5)

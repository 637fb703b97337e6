import pytest
import torch

from devguard.fp8 import dequantize, gpu, matmul, quantize
from devguard.fp8.layer import dequantized, forward
from devguard.testing import two_devices


@pytest.fixture
def device():
    """A GPU, or without one a simulated device that runs kernels in Triton's interpreter."""
    torch.manual_seed(0)
    if torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with two_devices() as devices:
            yield devices.other


@pytest.fixture
def replan(monkeypatch):
    """Plans that are made under a test's patches neither outlive it nor come from earlier ones."""
    monkeypatch.setattr(forward, "_layers", {})
    for module in (quantize, dequantize, matmul, dequantized):
        monkeypatch.setattr(module, "_plan", module._plan.__wrapped__)


@pytest.fixture
def pretend(monkeypatch, replan):
    """Call it with a `Gpu`, and every device is taken for one."""

    def pretend(described):
        for module in (gpu, dequantize, forward, dequantized):
            monkeypatch.setattr(module, "describe", lambda device: described)

    return pretend


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """Memory that is reused could hide a value that a kernel fails to write."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        if type(tensor) is torch.Tensor:
            tensor.view(-1).view(torch.uint8).fill_(0xFF)  # NaN in every float format
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)

import pytest
import torch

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

from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def gpus():
    """Two stand-in devices, and a tensor on the current one and on the other."""
    testing = pytest.importorskip("devguard.testing", reason="needs Triton", exc_type=ImportError)
    with testing.two_devices() as d:
        yield SimpleNamespace(
            current=d.current,
            other=d.other,
            near=torch.empty(1, device=d.current),
            far=torch.empty(1, device=d.other),
        )

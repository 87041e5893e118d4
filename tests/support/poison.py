"""Memory that a kernel fails to write shows as NaN."""

import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_memory(request, monkeypatch):
    """Every output and scratch buffer starts as 0xFF bytes: NaN as floats, -1 as integers."""
    if "unpoisoned" in request.fixturenames:
        return

    def poisoned(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.numel() and tensor.is_contiguous():
                tensor.view(-1).view(torch.uint8).fill_(0xFF)
            return tensor

        return wrapper

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    if torch.cuda.is_available() and not torch.version.hip:
        from tetrad.backends.cuda.driver import DriverDevice, driver

        allocate = DriverDevice.allocate

        def poisoned_scratch(self, size):
            address = allocate(self, size)
            driver.cuMemsetD8Async(address, 0xFF, size, torch.cuda.current_stream(self.index).cuda_stream)
            return address

        monkeypatch.setattr(DriverDevice, "allocate", poisoned_scratch)


@pytest.fixture
def unpoisoned():
    """Turns poisoned_memory off: for tests that trace or count operations, or need launches with nothing between."""

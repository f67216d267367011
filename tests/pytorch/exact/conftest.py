import pytest


@pytest.fixture
def threads():
    """Sets PyTorch's for one test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

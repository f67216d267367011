import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py", "exact"]


@pytest.fixture(autouse=True)
def seeded_pytorch():
    """A job's program keeps its settings for as long as its process lives."""
    import torch

    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)

import os

import pytest
import torch

# cuBLAS needs the first to be deterministic. By default JAX would take most of the GPU's memory.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def on_gpu_by_default():
    torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)

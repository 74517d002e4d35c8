"""These tests run on stand-in GPUs, or under `make test-gpu` on real ones."""

import pytest
from commands import REAL_GPU, stand_in_gpus


@pytest.fixture
def gpu():
    """The variables under which a command has a GPU."""
    return {} if REAL_GPU else stand_in_gpus(1)


@pytest.fixture
def no_gpu(gpu):
    return gpu | {"CUDA_VISIBLE_DEVICES": ""}

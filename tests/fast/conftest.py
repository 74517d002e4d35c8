import subprocess

import pytest

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.resources import torch_threads


@pytest.fixture(scope="session")
def portable_library(tmp_path_factory):
    built = tmp_path_factory.mktemp("kernels") / "portable.so"
    options = ["-O1", "-DPORTABLE", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["cc", *options, *kernels.SOURCES.glob("*.c"), "-o", built, "-lm"], check=True)
    return kernels.load(built)


@pytest.fixture
def portable_build(portable_library, monkeypatch):
    """Compute with the C code as it is built for processors other than x86."""
    monkeypatch.setattr(kernels, "library", lambda: portable_library)


@pytest.fixture(autouse=True)
def one_thread():
    """Use one thread, since idle ones would spin and slow down the test run's other process."""
    with torch_threads(1):
        yield

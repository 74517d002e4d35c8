"""The matrix products give the same bits with 16 lanes as with 8."""

import itertools
import platform
import subprocess

import numpy as np
import pytest
import torch
from fast.test_dense import ensemble
from fast.test_recurrent import case, iterate, start
from fast.twins import CASES, state, train

from rlx.algorithms.cpu.networks import kernels

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX-512 is x86's")


def results():
    """Return what layers of odd shapes compute, and the weights after some training."""
    found = {}
    shapes = [5, 9, 3], [64, 128, 64], [70, 131, 65]
    for widths, activation in itertools.product(shapes, [torch.nn.ReLU, torch.nn.Tanh]):
        torch.manual_seed(0)
        _, flat, network = ensemble(widths, activation, 2)
        inputs = np.random.default_rng(0).normal(size=(67, widths[0])).astype(np.float32)
        mlp_pass = network.forward(inputs)
        network.backward(mlp_pass, mlp_pass.outputs)
        found[f"{widths} {activation}"] = [mlp_pass.outputs.tobytes(), flat.grad.numpy().tobytes()]
    agents = {"cnn": train(CASES["a2c-images"].build(fast=True), 12)}
    for units in 11, 64, 72:
        agents[units] = iterate(start(case(lstm_hidden_size=units).build(fast=True)), 1)
    for name, agent in agents.items():
        found[name] = [tensor.numpy().tobytes() for tensor in state(agent).values()]
    return found


def assert_both_widths_agree(library):
    try:
        assert not library.use_avx512(False)
        expected = results()
    finally:
        assert library.use_avx512(True)
    found = results()
    assert [name for name in expected if found[name] != expected[name]] == []


def test_on_a_processor_with_avx512():
    if not kernels.library().use_avx512(True):
        pytest.skip("this processor has no AVX-512")
    assert_both_widths_agree(kernels.library())


@pytest.mark.long
def test_with_16_lanes_compiled_for_avx2(tmp_path, monkeypatch):
    built = tmp_path / "emulated.so"
    options = ["-O1", "-DEMULATE_AVX512", "-Wall", "-Wno-psabi", "-Werror", "-shared", "-fPIC"]
    sources = kernels.SOURCES.glob("*.c")
    subprocess.run(["cc", *options, *sources, "-o", built, "-lm", "-pthread"], check=True)
    library = kernels.load(built)
    monkeypatch.setattr(kernels, "library", lambda: library)
    assert_both_widths_agree(library)

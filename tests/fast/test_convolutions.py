"""Convolutions over distinct patches equal torch's, whatever the images are like."""

import copy
import os
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import NatureCNN

from rlx.algorithms.cpu.networks.convolutions import CnnExtractor, reorder_weights
from rlx.algorithms.cpu.networks.parameters import FlatParameters
from rlx.algorithms.resources import use_threads


@pytest.fixture(scope="module")
def pacman():
    games = AtariVectorEnv("ms_pacman", 2, num_threads=1)
    games.reset(seed=0)
    moves = np.random.default_rng(0).integers(9, size=(120, 2))
    frames = [games.step(actions)[0].copy() for actions in moves]
    games.close()
    return np.concatenate(frames[-12:])


def noise(*shape, shades=256):
    return np.random.default_rng(0).integers(shades, size=shape, dtype=np.uint8)


def network(images, width=16):
    torch.manual_seed(0)
    module = NatureCNN(spaces.Box(0, 255, images.shape[1:], np.uint8), features_dim=width)
    reorder_weights(module)
    flat = FlatParameters(module.parameters())
    return module, flat, CnnExtractor(module, flat, images.shape[1:])


def assert_same_as_torch(images, width=16):
    module, flat, fast = network(images, width)
    # In double precision, since torch's own rounding can switch a ReLU that is all but off.
    reference = copy.deepcopy(module).double()
    expected = reference(torch.from_numpy(images / 255.0))
    gradient = torch.randn_like(expected)
    expected.backward(gradient)

    stream = fast.stream()
    one_by_one = np.concatenate([stream(image[None]) for image in images])
    np.testing.assert_allclose(one_by_one, expected.detach(), atol=1e-6)
    streamed = stream.forward_so_far()
    stream(255 - images[:2])  # Later images, such as those of A2C's last values, must not count.
    for features, backward in filter(None, (fast.forward(images), streamed)):
        flat.grad.fill_(1.0)  # Nor must what the last update left there.
        backward(gradient.float().numpy())
        np.testing.assert_allclose(features, expected.detach(), atol=1e-6)
        for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
            error = flat.view(flat.grad, ours) - theirs.grad
            assert error.norm() <= 1e-5 * theirs.grad.norm()


@pytest.mark.parametrize("width", [1, 100, 512])
def test_a_minibatch_of_a_game(pacman, width):
    assert_same_as_torch(pacman[[20, 3, 3, 11, 0, 17, 23]], width)


@pytest.mark.parametrize(("shades", "by_torch"), [(256, True), (1, False)])
def test_only_a_large_batch_that_hardly_repeats_is_left_to_torch(shades, by_torch):
    images = noise(300, 1, 44, 44)
    images[[0, -1]] = noise(2, 1, 44, 44, shades=shades)  # The two that are looked at.
    module, _, fast = network(images)
    torch_batch_sizes = []
    module.register_forward_pre_hook(lambda _, inputs: torch_batch_sizes.append(len(inputs[0])))
    fast.forward(images)
    fast.forward(images[:32])
    assert torch_batch_sizes == ([300] if by_torch else [])
    np.testing.assert_array_equal(fast(images), fast.forward(images)[0])
    assert_same_as_torch(images)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(36, 70), st.integers(36, 70)),
    shades=st.sampled_from([1, 2, 256]),
    width=st.integers(1, 140),
)
def test_images_of_any_size(shape, shades, width):
    assert_same_as_torch(noise(*shape, shades=shades), width)


def test_images_that_differ_in_one_pixel(pacman):
    images = np.repeat(pacman[:1], 64, axis=0)
    for image, place in zip(images, np.ndindex(4, 4, 4), strict=True):
        image[:, 40:, 40:][place] += 100
    assert_same_as_torch(images)


def test_transposed_images():
    assert_same_as_torch(noise(2, 40, 44, 3).transpose(0, 3, 1, 2))


@pytest.mark.usefixtures("portable_build")
def test_the_build_for_other_processors(pacman):
    assert_same_as_torch(pacman[:5], 100)


def test_the_number_of_threads_changes_no_bit(pacman):
    _, flat, fast = network(pacman, 200)
    results = set()
    for threads in (1, 2, 7):
        with use_threads(threads):
            features, backward = fast.forward(pacman)
            backward(features.copy())
        results.add(features.tobytes() + flat.grad.numpy().tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("layer", [0, 2, 4])
def test_a_nan_in_the_weights_reaches_the_features(pacman, layer):
    module, _, fast = network(pacman)
    module.cnn[layer].weight.data[3] = np.nan
    assert np.isnan(fast(pacman[:2])).all()


def test_images_of_another_size_are_refused(pacman):
    with pytest.raises(ValueError, match=r"\(4, 84, 84\), not \(4, 80, 84\)"):
        network(pacman)[2](pacman[:, :, :80])


def test_repeats_take_no_memory_and_finished_batches_give_theirs_back():
    images = noise(16, 4, 84, 84)  # Their tables take 12 MB.
    _, _, fast = network(images)
    stream, used = fast.stream(), []
    for _ in range(20):
        stream(images)
        features, backward = fast.forward(images)
        backward(features)
        used.append(psutil.Process().memory_info().rss)
    assert used[-1] - used[4] < 60e6


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.long
def test_too_little_memory_is_an_error_and_no_crash():
    script = """
import resource, psutil, pytest
from fast.test_convolutions import network, noise

images = noise(1000, 4, 84, 84)
fast = network(images)[2]
expected = fast(images[:2])
limit = psutil.Process().memory_info().vms + 50_000_000
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
with pytest.raises(MemoryError, match="too little memory"):
    fast.stream()(images)
assert (fast(images[:2]) == expected).all()
"""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True, timeout=120)

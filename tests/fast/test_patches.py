"""Convolutions over distinct patches equal torch's, whatever the images are like."""

import copy

import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view
from stable_baselines3.common.torch_layers import NatureCNN

from rlx.agents.fast import tables
from rlx.agents.fast.convolutions import Convolutions
from rlx.agents.fast.flat import FlatParameters
from rlx.agents.fast.patches import PatchStream


@pytest.fixture(scope="module")
def pacman():
    games = AtariVectorEnv("ms_pacman", 2, num_threads=1)
    games.reset(seed=0)
    moves = np.random.default_rng(0).integers(9, size=(120, 2))
    frames = [games.step(actions)[0].copy() for actions in moves]
    games.close()
    return np.concatenate(frames[-12:])


def assert_same_as_torch(images, chosen, width=16):
    torch.manual_seed(0)
    module = NatureCNN(spaces.Box(0, 255, images.shape[1:], np.uint8), features_dim=width)
    # In double precision, since torch's own rounding can switch a ReLU that is all but off.
    reference = copy.deepcopy(module).double()
    flat = FlatParameters(module.parameters())
    fast = Convolutions(module, flat)
    expected = reference(torch.from_numpy(images[chosen] / 255.0))
    gradient = torch.randn_like(expected)
    expected.backward(gradient)

    stream = fast.stream()
    one_by_one = np.concatenate([stream(image[None]) for image in images[chosen]])
    np.testing.assert_allclose(one_by_one, expected.detach(), atol=1e-6)
    for features, trace in (fast.trace(fast.prepare(images)[chosen]), stream.trace()):
        flat.gradient.fill_(1.0)  # What the last update left there must not count.
        fast.backward(trace, gradient.float().numpy())
        np.testing.assert_allclose(features, expected.detach(), atol=1e-6)
        for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
            error = flat.view(flat.gradient, ours) - theirs.grad
            assert error.norm() <= 1e-5 * theirs.grad.norm()


@pytest.mark.parametrize("width", [16, 512])
def test_a_minibatch_of_a_game(pacman, width):
    assert_same_as_torch(pacman, np.array([20, 3, 3, 11, 0, 17, 23]), width)


def test_more_patches_than_sixteen_bits_can_number():
    images = np.random.default_rng(0).integers(256, size=(150, 1, 84, 84), dtype=np.uint8)
    assert len(PatchStream().add(images).pixels) > 2**16
    assert_same_as_torch(images, np.arange(150))


@pytest.mark.parametrize("shape", [(1, 36, 36), (3, 61, 47)])
def test_noise(shape):
    images = np.random.default_rng(0).integers(256, size=(5, *shape), dtype=np.uint8)
    assert_same_as_torch(images, np.arange(5))


def test_blank_images():
    assert_same_as_torch(np.zeros((3, 4, 84, 84), np.uint8), np.arange(3))


def test_transposed_images():
    images = np.random.default_rng(0).integers(2, size=(2, 40, 44, 3), dtype=np.uint8)
    assert_same_as_torch(images.transpose(0, 3, 1, 2), np.arange(2))


def test_a_hash_collision_costs_only_time(pacman, monkeypatch):
    monkeypatch.setattr(tables, "_multipliers", lambda width: np.zeros(width, np.uint64))
    assert_same_as_torch(pacman, np.arange(4))


def test_every_repeat_is_found(pacman):
    found = PatchStream().add(pacman)
    # The pixels that a patch of each layer depends on.
    for table, size, stride in zip(
        [found.pixels, *found.windows], (4, 12, 20), (4, 8, 8), strict=False
    ):
        squares = sliding_window_view(pacman, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]
        every_patch = squares.transpose(0, 2, 3, 1, 4, 5).reshape(-1, 4 * size * size)
        assert len(table) == len({patch.tobytes() for patch in every_patch}) < len(every_patch) / 2
    assert len(found[np.array([0])].pixels) <= 21 * 21

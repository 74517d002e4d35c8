"""Dense layers and the quantile loss equal torch's in double precision, at any size."""

import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib.common import utils as sb3_contrib_utils
from torch import nn

from rlx.algorithms.cpu.networks.dense import ACTIVATIONS, Mlp
from rlx.algorithms.cpu.networks.parameters import FlatParameters
from rlx.algorithms.cpu.off_policy import quantile_huber_loss
from rlx.algorithms.resources import use_threads

SIZES = st.sampled_from([1, 2, 7, 8, 9, 33, 63, 64, 65, 128, 300])
SEEDED = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def ensemble(widths, activation, members):
    torch.manual_seed(0)
    pairs = list(itertools.pairwise(widths))
    modules = nn.ModuleList(
        nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), activation())][:-1])
        for _ in range(members)
    )
    flat = FlatParameters(modules.parameters())
    return modules, flat, Mlp(flat, *modules, for_acting=members > 1)


def assert_near(ours, theirs):
    assert (torch.as_tensor(ours).reshape(theirs.shape) - theirs).norm() <= 2e-5 * theirs.norm()


def assert_same_as_torch(widths, activation, members, count, rows):
    modules, flat, fast = ensemble(widths, activation, members)
    reference, inputs = copy.deepcopy(modules).double(), torch.randn(count, widths[0])
    exact = inputs.double().requires_grad_()
    expected = torch.stack([member(exact) for member in reference])
    gradient = torch.randn(members, rows, widths[-1])
    expected[:, :rows].backward(gradient.double())

    mlp_pass = fast.forward(inputs.numpy())
    flat.grad.fill_(1.0)
    assert_near(mlp_pass.outputs, expected.detach())
    assert_near(
        fast.backward(mlp_pass, gradient.squeeze(0).numpy(), input_grad=True), exact.grad[:rows]
    )
    for ours, theirs in zip(modules.parameters(), reference.parameters(), strict=True):
        assert_near(flat.view(flat.grad, ours), theirs.grad)


@SEEDED
@given(
    st.lists(SIZES, min_size=2, max_size=4),
    st.sampled_from(list(ACTIVATIONS)),
    st.integers(1, 3),
    st.tuples(SIZES, SIZES),
    st.integers(1, 3),
)
def test_networks_of_any_size(widths, activation, members, counts, threads):
    with use_threads(threads):
        assert_same_as_torch(widths, activation, members, max(counts), min(counts))


@pytest.mark.parametrize(("members", "count"), [(1, 256), (2, 700), (1, 4500)])
def test_large_batches_on_any_number_of_threads(members, count):
    widths, gradients = [5, 40, 64, 3], set()
    assert_same_as_torch(widths, nn.Tanh, members, count, count)
    for threads in 1, 2, 7:
        _, flat, network = ensemble(widths, nn.Tanh, members)
        with use_threads(threads):
            mlp_pass = network.forward(torch.randn(count, 5).numpy())
            network.backward(mlp_pass, mlp_pass.outputs)
        gradients.add(flat.grad.numpy().tobytes())
    assert len(gradients) == 1


@pytest.mark.usefixtures("portable_build")
@pytest.mark.parametrize("count", [1, 70, 300])
def test_the_build_for_other_processors(count):
    assert_same_as_torch([5, 70, 64, 3], nn.Tanh, 2, count, count)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_all_magnitudes(activation):
    layer = nn.Linear(1, 1)
    layer.weight.data.fill_(1), layer.bias.data.zero_()
    sizes = torch.logspace(-30, 30, 5001)
    inputs = torch.cat([sizes, -sizes, torch.tensor([0, np.nan])])[:, None]
    found = Mlp(FlatParameters(layer.parameters()), [layer, activation()])(inputs.numpy())
    np.testing.assert_allclose(found, activation()(inputs.double()), rtol=4e-7)


def test_inputs_of_another_width_are_refused():
    with pytest.raises(ValueError, match="Expected 5 inputs, not 4"):
        ensemble([5, 2], nn.ReLU, 1)[2](np.zeros((3, 4), np.float32))


@SEEDED
@given(SIZES, SIZES, st.integers(1, 5), st.integers(1, 3))
def test_the_quantile_loss(width, n_targets, count, critics):
    torch.manual_seed(0)
    quantiles, targets = torch.randn(critics, count, width), torch.randn(count, n_targets)
    exact = quantiles.double().requires_grad_()
    expected = sb3_contrib_utils.quantile_huber_loss(
        exact.transpose(0, 1), targets[:, None].double(), sum_over_quantiles=False
    )
    expected.backward()
    loss, gradient = quantile_huber_loss(quantiles.numpy(), targets.numpy())
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_near(gradient, exact.grad)

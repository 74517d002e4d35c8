"""From one seed, a fast agent and stock SB3 collect the same data and learn the same."""

import pytest
import torch
from fast.twins import CASES, state, train
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

ROLLOUT = ("observations", "actions", "rewards", "values", "log_probs", "advantages", "returns")
REPLAY = ("observations", "next_observations", "actions", "rewards", "dones")


def assert_same_change(start, fast, stock):
    """Errors are measured against how far a tensor moved, which is far less than its size."""
    assert fast.keys() == stock.keys()
    for name, expected in stock.items():
        if name.endswith(".2.running_mean"):
            # XQC's first hidden layer has centred inputs and no bias, so its true mean is 0.
            assert max(fast[name].abs().max(), expected.abs().max()) < 1e-7, name
            continue
        moved = (expected - start.get(name, 0)).norm()
        assert (fast[name] - expected).norm() <= 2e-3 * moved + 2e-7 * expected.norm(), name


@pytest.mark.parametrize("name", CASES)
def test_data_losses_and_weights_match_stock(name):
    stock = CASES[name].build(fast=False)
    start = state(stock)
    train(stock)
    fast = CASES[name].build(fast=True)
    for key, weights in start.items():
        assert torch.equal(state(fast)[key], weights), key
    train(fast)

    assert_same_change(start, state(fast), state(stock))
    fast, stock = fast.model, stock.model
    if isinstance(stock, OnPolicyAlgorithm):
        for model in (fast, stock):
            next(model.rollout_buffer.get())  # Puts both in one layout.
        buffers, fields = (fast.rollout_buffer, stock.rollout_buffer), ROLLOUT
    else:
        buffers, fields = (fast.replay_buffer, stock.replay_buffer), REPLAY
    for field in fields:
        ours, theirs = (getattr(buffer, field) for buffer in buffers)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, msg=f"{field}: {{}}".format)
    logged = dict(stock.logger.name_to_value)
    assert dict(fast.logger.name_to_value) == pytest.approx(logged, rel=1e-3, abs=1e-5)
    assert stock._n_updates > 0


def test_the_ppo_cases_reach_the_clip_and_the_early_stop():
    clipped = train(CASES["ppo-gaussian"].build(fast=True)).model
    assert 0 < clipped.logger.name_to_value["train/clip_fraction"] < 1
    stopped = train(CASES["ppo-early-stop"].build(fast=True)).model
    assert stopped._n_updates < 2 * stopped.n_epochs


def test_sac_passes_no_gradient_through_a_clamped_deviation():
    models = []
    for fast in (False, True):
        agent = CASES["sac"].build(fast=fast)
        agent.model.actor.log_std.bias.data[0] = 5.0
        agent.model.learning_starts = 33
        models.append(train(agent).model)
    for model in models:
        assert model.actor.log_std.bias[0] == 5.0
    torch.testing.assert_close(models[1].actor.log_std.bias, models[0].actor.log_std.bias)


@pytest.mark.parametrize("name", ["a2c", "a2c-images", "ppo-gaussian"])
@pytest.mark.long
def test_stock_updates_and_fast_updates_can_alternate(name):
    """A callback may call SB3's own `train` on a fast agent's model."""
    case = CASES[name]
    stock = case.build(fast=False)
    start = state(stock)
    train(train(stock))

    mixed = case.build(fast=True)
    mixed.update = mixed.model.train
    train(mixed)
    del mixed.update
    train(mixed)
    assert_same_change(start, state(mixed), state(stock))

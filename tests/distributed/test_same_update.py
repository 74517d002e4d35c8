"""Two ranks make the update that one process makes from their batches joined."""

import copy
import tempfile

import numpy as np
import pytest
from commands import FORKS
from stable_baselines3.common.running_mean_std import RunningMeanStd
from two_ranks import CASES, ENVS, ROLLOUT, STEPS, addends, be_adder, be_rank, build, shuffle_alike

from rlx.distributed import statistics
from rlx.distributed.gradients import flat_weights


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_update_like_one_process(tmp_path, case, fast):
    alone = build(case, ENVS, fast=False).model
    _, callback = alone._setup_learn(1000)
    alone.collect_rollouts(alone.env, callback, alone.rollout_buffer, STEPS)
    rollout = copy.deepcopy({name: getattr(alone.rollout_buffer, name) for name in ROLLOUT})
    before = flat_weights(alone).numpy()
    with shuffle_alike(ENVS, 0):
        alone.train()

    results = FORKS.Queue()
    for rank in 0, 1:
        arguments = rank, case, fast, rollout, tmp_path / "store", results
        FORKS.Process(target=be_rank, args=arguments, daemon=True).start()
    (first, updates), (second, _) = results.get(timeout=90), results.get(timeout=90)

    assert first.tobytes() == second.tobytes()
    change = flat_weights(alone).numpy() - before
    np.testing.assert_allclose(first - before, change, atol=1e-3 * np.abs(change).max())
    assert updates == alone._n_updates
    assert updates < 30


@pytest.mark.parametrize("is_local", [True, False])
def test_ranks_add_up_in_one_order_with_or_without_sockets_and_notice_a_loss(tmp_path, is_local):
    with tempfile.TemporaryDirectory(prefix="x" * (1 if is_local else 120)) as temporary:
        results = FORKS.Queue()
        for rank in range(3):
            arguments = rank, temporary, tmp_path / "store", results
            FORKS.Process(target=be_adder, args=arguments, daemon=True).start()
        first, second, third = (np.concatenate(addends(rank)) for rank in range(3))
        expected = (first + second + third) / np.float32(3)
        assert {results.get(timeout=90) for _ in range(3)} == {(is_local, expected.tobytes())}


def test_shared_statistics_are_those_of_all_observations():
    samples = np.random.default_rng(0).normal(1e4, 2, (3, 50, 2))
    whole, base = RunningMeanStd(shape=(2,)), RunningMeanStd(shape=(2,))
    base.update(samples[0])
    whole.update(samples.reshape(-1, 2))
    start, seen = [(base.mean, base.var, base.count)], 0
    for part in samples[1:]:
        own = base.copy()
        own.update(part)
        seen += statistics.sums_since(start, [(own.mean, own.var, own.count)])
    ((mean, variance, count),) = statistics.add_sums(start, start, seen)
    np.testing.assert_allclose([mean, variance], [whole.mean, whole.var], rtol=1e-9)
    assert count == pytest.approx(whole.count)

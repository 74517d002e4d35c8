"""XQC, Rainbow and prioritised replay in whole runs."""

import numpy as np
import pytest
import torch
from commands import QUICK, assert_same_run, odd
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

import rlx
from rlx.agents import XQC, Rainbow
from rlx.agents.networks import DataEfficientCNN
from rlx.errors import InputError

SLIDER, STEPS = "env=units:Slider-v0", "env=units:Slider-v0 env.kwargs.kind=discrete"
PRIORITIES = "algo.replay_buffer_class=PrioritizedReplayBuffer"
SMALL = "recipe=rlx algo.policy_kwargs.net_arch=[16,16] algo.batch_size=16 hardware.vec=inline"
STATES = np.float32([[-0.5, 0.3], [0.2, 0.2], [0.6, -0.2]])


def train(folder, words):
    return rlx.train(*QUICK, *f"{SMALL} {words}".split(), f"hydra.run.dir={folder}")


@pytest.mark.parametrize(
    "words",
    [
        f"{STEPS} algo=rainbow",
        pytest.param(f"{SLIDER} algo=xqc", marks=pytest.mark.long),
        pytest.param(f"{STEPS} algo=rainbow fast=false n_envs=2", marks=pytest.mark.long),
        pytest.param(f"{STEPS} algo=dqn {PRIORITIES}", marks=pytest.mark.long),
    ],
)
def test_a_fork_from_half_way_ends_as_the_run_did(tmp_path, words):
    run = train(tmp_path / "run", f"{words} total_timesteps=240 checkpoint.every=120")
    fork = run.fork(f"hydra.run.dir={tmp_path / 'fork'}", checkpoint=120)
    assert_same_run(fork.path, run.path)


@pytest.mark.long
def test_xqc_trains_its_convolutions_on_images_and_forks_exactly(tmp_path):
    words = " ".join(odd(observes="float_image", acts="mixed"))
    run = train(tmp_path / "run", f"{words} algo=xqc total_timesteps=40 checkpoint.every=20")
    fork = run.fork(f"hydra.run.dir={tmp_path / 'fork'}", checkpoint=20)
    assert_same_run(fork.path, run.path)
    before, after = (XQC.load(run.path / f"checkpoints/{step}/model.zip") for step in (20, 40))
    for name in "actor", "critic":
        kernels = [getattr(m, name).features_extractor.cnn[0].weight for m in (before, after)]
        assert not torch.equal(*kernels), name


def test_a_larger_budget_says_what_becomes_of_beta_and_not_of_epsilon(tmp_path, start):
    run = train(
        tmp_path / "run", f"{STEPS} algo=rainbow total_timesteps=40 algo.learning_rate=1e-3"
    )
    output = start("resume", run.path, "total_timesteps=80").wait().stderr
    assert "is 50% of its way up to 1, where it was 100%" in output and "exploration" not in output


class ChecksReturns(BaseCallback):
    """CartPole pays 1 for each real step, and 0 for a step that it spends on a reset."""

    def _on_step(self):
        return True

    def _on_training_end(self):
        self.batch = self.model.replay_buffer.sample_by_priority(2000, self.model)[1]


def test_no_n_step_return_reaches_across_a_batched_simulators_reset(tmp_path):
    words = "env=CartPole-v1 hardware.vec=native n_envs=4 algo=rainbow algo.gamma=1 algo.n_steps=2"
    words += " total_timesteps=600 algo.learning_starts=600 normalize.obs=false"
    callback = ChecksReturns()
    rlx.train(*QUICK, *words.split(), f"hydra.run.dir={tmp_path / 'run'}", callbacks=callback)
    batch = callback.batch
    assert set(batch.rewards.ravel()) == {1, 2}
    # Each step changes the cart's speed by 0.2, so two steps change it by 0 or by 0.4.
    steps = np.round((batch.next_observations - batch.observations)[:, 1] / 0.195, 1)
    assert ((steps + batch.rewards.ravel()) % 2 == 0).all()


def test_rainbow_explores_with_its_noise_and_acts_without_it():
    model = Rainbow("MlpPolicy", "CartPole-v1", buffer_size=9, learning_starts=0, seed=0)
    model.learn(4)
    assert model.exploration_rate == 0

    def actions(deterministic):
        return {int(model.predict(np.zeros(4), deterministic=deterministic)[0]) for _ in range(40)}

    assert actions(deterministic=False) == {0, 1} and len(actions(deterministic=True)) == 1


@pytest.mark.parametrize(("double", "loss"), [(True, 0.5), (False, 2.5)])
def test_double_q_learning_values_the_online_networks_choice(double, loss):
    switches = {"dueling": False, "distributional": False, "noisy": False, "scale_rewards": False}
    options = {"gamma": 0.5, "n_steps": 1, "buffer_size": 1, "policy_kwargs": {"net_arch": []}}
    model = Rainbow("MlpPolicy", "CartPole-v1", double=double, **switches, **options)
    for network, q_values in (model.q_net, [1.0, 0.0]), (model.q_net_target, [2.0, 6.0]):
        network.advantage[0].bias.data = torch.tensor(q_values)
    model.replay_buffer.add(np.zeros((1, 4)), np.zeros((1, 4)), np.zeros(1), [1], [False], [{}])
    model.learn(0).train(gradient_steps=1, batch_size=1)
    # The target is 1 + 2 / 2, or else 1 + 6 / 2. The Q value is 1, and the loss is Huber's.
    assert model.logger.name_to_value["train/loss"] == pytest.approx(loss)


def test_xqc_keeps_its_weights_at_a_length_of_one():
    options = {"learning_starts": 8, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    model = XQC("MlpPolicy", "Pendulum-v1", learning_rate=0.1, buffer_size=20, **options)
    layers = model.actor.latent_pi[1], model.critic.q_networks[1][1], model.critic.q_networks[1][-1]
    before = [layer.weight.detach().clone() for layer in layers]
    model.learn(14)
    for layer, weight in zip(layers, before, strict=True):
        assert (layer.weight - weight).abs().max() > 0.05
        assert layer.weight.detach().norm(dim=1).numpy() == pytest.approx(1, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("switch", ["", "distributional", "noisy"])
def test_rainbow_learns_a_small_task(tmp_path, switch):
    words = f"{STEPS} algo=rainbow total_timesteps=2000 algo.gamma=0.8 algo.batch_size=32"
    run = train(tmp_path / "run", f"{words} algo.{switch}=false" if switch else words)
    assert run.policy().predict(STATES[[0, 2]], deterministic=True)[0].tolist() == [2, 0]


@pytest.mark.parametrize(("steps", "is_small"), [(100_000, True), (10_000_000, False)])
def test_only_a_small_budget_on_atari_gets_the_data_efficient_values(start, steps, is_small):
    words = "env=pong", "algo=rainbow", f"total_timesteps={steps}", "algo.learning_starts=7"
    config = start("train", *words, "--cfg", "job").wait().stdout
    assert "learning_starts: 7\n" in config and f"n_steps: {20 if is_small else 3}\n" in config
    assert (DataEfficientCNN.__name__ in config) == is_small


class Optimistic(Rainbow):
    def __init__(self, *arguments, gamma=0.5, **options):
        super().__init__(*arguments, gamma=gamma, double=False, **options)

    def losses_and_errors(self, batch):
        self.n_batches = getattr(self, "n_batches", 0) + 1
        return super().losses_and_errors(batch)


class OwnUpdate(DQN):
    def train(self, gradient_steps, batch_size):
        super().train(gradient_steps, batch_size)


@pytest.mark.long
def test_a_subclass_of_rainbow_keeps_its_defaults_and_its_loss(tmp_path):
    words = f"{STEPS} algo=rainbow algo._target_={__name__}.Optimistic total_timesteps=60"
    model = train(tmp_path / "run", words).policy().model
    assert (model.gamma, model.double, model.batch_size) == (0.5, False, 16)
    assert model.n_batches == model._n_updates > 0


def test_a_dqn_with_its_own_update_is_refused_priorities(tmp_path):
    with pytest.raises(InputError, match="has its own train"):
        train(tmp_path / "run", f"{STEPS} algo=dqn algo._target_={__name__}.OwnUpdate {PRIORITIES}")

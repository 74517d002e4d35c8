"""From one seed, fast recurrent PPO and sb3-contrib's collect the same data and learn the same."""

import contextlib
import copy
import logging
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from fast.test_callback_edits import EDITS, Editor, Reader, train_fast, train_stock
from fast.test_same_mathematics import ROLLOUT, assert_same_change
from fast.twins import (
    CHOICES,
    FORCES,
    IMAGES,
    LEVERS,
    SWITCHES,
    VECTORS,
    Case,
    OwnExtractor,
    Wander,
    state,
)
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from rlx.algorithms.acceleration import choose_buffers
from rlx.algorithms.action_scale import scale_actions
from rlx.algorithms.resources import use_threads
from rlx.algorithms.sb3.recurrent_masks import enable_masks
from rlx.config.algorithms import ALGORITHMS
from rlx.distributed.gradients import flat_weights

STATES = "hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"
PARTS = spaces.Dict({"where": VECTORS, "room": CHOICES, "lamps": SWITCHES})
SHARED = {"shared_lstm": True, "enable_critic_lstm": False}
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 32}}
# Adam's first steps are the sign of the gradient, which magnifies rounding where that is near 0.
SMALL_POLICY = {"lstm_hidden_size": 11, "net_arch": [8], "optimizer_kwargs": {"eps": 1e-4}}
SMALL = {"n_steps": 6, "batch_size": 8, "n_epochs": 2, "ent_coef": 0.05, "clip_range": 0.002}


class Strict(Wander):
    """Refuses an illegal action. At times, its first choice has no legal option."""

    def action_masks(self):
        masks = super().action_masks()
        if self.age == 3:
            masks[: self._sizes()[0]] = False
        return masks

    def step(self, action):
        options = np.split(self.action_masks(), np.cumsum(self._sizes())[:-1])
        for flags, chosen in zip(options, np.ravel(action), strict=True):
            assert flags[int(chosen)] or not flags.any()
        return super().step(action)

    def _sizes(self):
        space = self.action_space
        return [2] * 3 if space == SWITCHES else getattr(space, "nvec", [CHOICES.n])


@dataclass
class RecurrentCase(Case):
    entry = ALGORITHMS["recurrent_ppo"]
    masked: bool = False
    n_envs: int = 3

    def env(self):
        kind = Strict if self.masked else Wander
        return DummyVecEnv([lambda: kind(self.observations, self.actions)] * self.n_envs)

    def all_arguments(self):
        kind = "Cnn" if self.observations.dtype == np.uint8 else "Mlp"
        kind = "MultiInput" if isinstance(self.observations, spaces.Dict) else kind
        arguments = {"policy": f"{kind}LstmPolicy", **SMALL, **self.arguments}
        arguments["policy_kwargs"] = SMALL_POLICY | self.arguments.get("policy_kwargs", {})
        return copy.deepcopy(arguments)

    def build(self, **options):
        agent = super().build(**options)
        if self.masked:
            enable_masks(agent.model)
        return agent


def case(observations=VECTORS, actions=CHOICES, masked=False, n_envs=3, keys=(), **policy_kwargs):
    arguments = dict(keys, policy_kwargs=policy_kwargs)
    return RecurrentCase(RecurrentPPO, observations, actions, arguments, False, masked, n_envs)


CASES = {
    "plain": case(),
    "gaussian-two-layers": case(VECTORS, FORCES, n_lstm_layers=2, keys={"clip_range_vf": 0.001}),
    "shared": case(VECTORS, LEVERS, **SHARED, net_arch=[]),
    "linear-critic": case(CHOICES, SWITCHES, enable_critic_lstm=False, activation_fn=nn.ReLU),
    "parts": case(PARTS, LEVERS, share_features_extractor=False),
    "sde": case(VECTORS, FORCES, keys={"use_sde": True, "sde_sample_freq": 4}),
    "early-stop": case(VECTORS, FORCES, keys={"target_kl": 1e-6}),
    "one-env": case(n_envs=1, keys={"n_steps": 35, "batch_size": 17}),  # The last has one sample.
    "many-sequences": case(n_envs=50, keys={"n_steps": 3, "batch_size": 150}, lstm_hidden_size=64),
    "images": case(IMAGES, **SMALL_CNN),
    "images-shared": case(IMAGES, **SMALL_CNN, **SHARED),
    "images-linear-critic": case(IMAGES, **SMALL_CNN, enable_critic_lstm=False),
    "image-in-a-dict": case(spaces.Dict({"image": IMAGES, "room": CHOICES})),
    "batch-norm": case(features_extractor_class=OwnExtractor),
    "masked": case(masked=True),
    "masked-levers": case(PARTS, LEVERS, masked=True),
    "masked-switches": case(VECTORS, SWITCHES, masked=True),
}


def start(agent):
    agent.set_up(1000)
    agent.reset_episodes()
    return agent


def iterate(agent, times=2):
    for _ in range(times):
        agent.collect()
        agent.update()
    return agent


def assert_matches_stock(chosen, prepare=lambda agent: None):
    agents = []
    for fast in False, True:
        agent = chosen.build(fast=fast)
        prepare(agent)
        before = state(agent)
        agents.append(iterate(start(agent)))
    assert_same_change(before, state(agents[1]), state(agents[0]))
    stock, fast = (agent.model for agent in agents)
    next(fast.rollout_buffer.get())  # Puts both in one layout.
    for field in *ROLLOUT, *STATES, "episode_starts":
        ours, theirs = (getattr(model.rollout_buffer, field) for model in (fast, stock))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, msg=f"{field}: {{}}".format)
    ours, theirs = (dict(model.logger.name_to_value) for model in (fast, stock))
    assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert [episode["r"] for episode in fast.ep_info_buffer] == pytest.approx(
        [episode["r"] for episode in stock.ep_info_buffer]
    )


@pytest.mark.parametrize("name", CASES)
def test_data_losses_and_weights_match_stock(name):
    assert_matches_stock(CASES[name])


def test_scaled_actions_match_stock():
    def scale(agent):
        agent.action_scale = scale_actions(agent.model)

    assert_matches_stock(CASES["gaussian-two-layers"], scale)


@pytest.mark.usefixtures("portable_build")
def test_the_portable_build_matches_stock():
    assert_matches_stock(CASES["gaussian-two-layers"])


A3C = {"n_epochs": 1, "batch_size": 18, "normalize_advantage": False}
OWN = {"features_extractor_class": OwnExtractor}


@pytest.mark.parametrize(
    "chosen",
    [
        case(VECTORS, FORCES, keys=A3C),
        case(VECTORS, FORCES, keys=A3C, **SHARED, **OWN),
        Case(A2C, IMAGES, FORCES, {"policy_kwargs": SMALL_CNN}),
        Case(A2C, VECTORS, FORCES, {"policy_kwargs": OWN}),
    ],
)
def test_a_workers_gradient_and_a_servers_step_match_stock(chosen):
    gradients, results = [], []
    for fast in False, True:
        worker, server = chosen.build(fast=fast), chosen.build(fast=fast)
        for agent in worker, server:
            agent.action_scale = scale_actions(agent.model)
            start(agent)
        worker.collect()
        weights, before = flat_weights(worker.model), state(server)
        gradients.append(worker.compute_gradient())
        assert torch.equal(flat_weights(worker.model), weights)
        server.apply_gradient(gradients[0])
        results.append(state(server))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert_same_change(before, results[1], results[0])


@pytest.mark.parametrize("policy_kwargs", [{}, SHARED])
def test_the_number_of_threads_changes_no_bit(policy_kwargs):
    keys = {"n_steps": 20, "batch_size": 99}
    chosen, results = case(n_envs=5, keys=keys, lstm_hidden_size=72, **policy_kwargs), []
    for threads in 1, 2, 5:
        agent = chosen.build(fast=True)
        with use_threads(threads):
            results.append(state(iterate(start(agent))))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["plain", "images", "masked-levers"])
def test_a_reading_callback_keeps_the_fast_update(name):
    class RecurrentReader(Reader):
        def _on_rollout_end(self):
            next(self.model.rollout_buffer.get(1))  # This changes the buffer's layout.

        def _on_step(self):
            # Acting again must not store the masks of the next step as those of this one.
            self.model.policy(
                *map(self.locals.get, ["obs_tensor", "lstm_states", "episode_starts"])
            )
            return super()._on_step()

    agents, readers = [], [RecurrentReader(), RecurrentReader()]
    for reader, is_stock in zip(readers, [True, False], strict=True):
        chosen = copy.copy(CASES[name])
        if is_stock:
            chosen.build = lambda fast, has_callbacks: CASES[name].build(fast=False)
        agents.append(train_fast(chosen, reader))
    assert agents[1].uses_fast_path()
    assert agents[1].model.logger.name_to_value["train/approx_kl"] < 0.01
    torch.testing.assert_close(state(agents[1]), state(agents[0]), rtol=2e-3, atol=2e-5)
    torch.testing.assert_close(readers[1].seen, readers[0].seen, rtol=2e-3, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", EDITS)
def test_a_callbacks_edit_acts_as_on_stock(name):
    results = []
    for train_with in train_stock, train_fast:
        with contextlib.ExitStack() as patches:
            editor = Editor([(name, "step", 1, 2, False)], patches)
            results.append(state(train_with(CASES["plain"], editor)))
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-5)


def test_options_of_the_lstm_stay_stock_and_say_so(caplog):
    with caplog.at_level(logging.INFO, logger="rlx.algorithms.acceleration"):
        assert case(lstm_kwargs={"dropout": 0.1}).fast_agent_class() is None
    assert "do not cover policy_kwargs lstm_kwargs" in caplog.text


def test_a_gpu_keeps_the_recurrent_buffer():
    chosen, gpu = CASES["images"], torch.device("cuda")
    assert choose_buffers(chosen.entry, chosen.all_arguments(), chosen.env(), gpu) == {}

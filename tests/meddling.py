"""Callbacks that change a model, or read its environments, and a subclass with derived state."""

import copy
import threading

import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from user_code import Watcher


class Meddler(Watcher):
    """Calls the method named `what` at step `at`. With `at=0`, at every start of training."""

    rate = 0.01

    def __init__(self, what, at):
        super().__init__()
        self.what, self.at = what, at

    def _on_training_start(self):
        if not self.at:
            getattr(self, self.what)()

    def _on_step(self):
        if self.n_calls == self.at:
            getattr(self, self.what)()
        return True

    def settings(self):
        self.lock = self.model.lock = threading.Lock()
        self.model.ent_coef, self.model.rollout_buffer.gae_lambda = 0.3, 0.2
        self.model.lr_schedule = lambda remaining: self.rate

    def structure(self):
        policy = self.model.policy
        policy.optimizer.state.clear()
        policy.optimizer.param_groups[0]["weight_decay"] = 0.1
        policy.action_net.bias.requires_grad_(False)
        policy.value_net.weight.data = policy.value_net.weight.data * 2

    def everything(self):
        policy = self.model.policy
        policy.action_net.weight.data *= 50
        policy.optimizer = torch.optim.SGD(policy.parameters(), lr=1, momentum=0.9)
        self.hook()

    def hook(self):
        self.model.policy.value_net.register_forward_hook(lambda _, inputs, values: values / 2)
        train = self.model.train
        self.model.train = lambda: [train(), train()]

    def demonstrations(self):
        observations, zeros = np.ones((1, 2), np.float32), np.zeros(1)
        for _ in range(10):
            self.model.replay_buffer.add(observations, observations, zeros, zeros + 5, zeros, [{}])

    def own_logger(self):
        self.model.set_logger(Logger(None, []))
        self.model.train = lambda: self.model.logger.record("train/loss", float("nan"))

    def hindsight(self):
        self.model.replay_buffer.next_observations[0] += 1

    def peek(self):
        assert self.model.replay_buffer.observations[self.n_calls - 2].any()


class OwnReplayBuffer(ReplayBuffer):
    """A class that rlx does not know, and so saves whole."""


class EnvReader(Watcher):
    """Keeps what the environments show at each step."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_step(self):
        env = self.training_env
        first = env.envs[0]
        self.seen.append(
            {
                "buffers": copy.deepcopy([env.buf_obs, env.buf_rews, env.buf_dones, env.actions]),
                "ended": ["episode" in info for info in env.buf_infos],
                "reset_infos": list(env.reset_infos),
                "pictures": [env.render(), env.get_images()[1], first.render()],
                "rendering": [env.render_mode, env.metadata, env.get_attr("render_mode")],
                "is_monitor": [env.env_is_wrapped(Monitor), isinstance(first, Monitor)],
                "returns": [list(scores) for scores in env.env_method("get_episode_rewards")],
                "lengths": [list(lengths) for lengths in env.get_attr("episode_lengths")],
                "times": len(first.get_episode_times()),
                "steps": [env.env_method("get_total_steps"), list(first.rewards)],
                "own": [first.unwrapped.age, first.get_wrapper_attr("age"), env.env_method("half")],
                "spec": first.spec.id,
            }
        )
        return True


class Pacing(Watcher):
    """A callback whose state depends on its arguments: directly, and through a scheduler."""

    def __init__(self, every, gamma):
        super().__init__()
        self.period, self.gamma, self.turns = 2 * every, gamma, 0

    def _on_training_start(self):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.gamma)

    def _on_step(self):
        self.turns += 1
        self.logger.record("period", self.period)
        self.logger.record("gamma", self.scheduler.gamma)
        self.logger.record("turns", self.turns)
        return True

    def state_dict(self):
        return {"p": self.period, "turns": self.turns, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.period, self.turns = state["p"], state["turns"]
        self.scheduler.load_state_dict(state["scheduler"])


class Halving(A2C):
    def __init__(self, *args, factor, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor = factor

    def train(self):
        self.ent_coef *= self.factor
        self.vf_coef *= self.factor
        self.logger.record("ent_coef", self.ent_coef)
        self.logger.record("vf_coef", self.vf_coef)
        super().train()

    def state_dict(self):
        return {"numbers": (self.factor, self.ent_coef, self.vf_coef)}

    def load_state_dict(self, state):
        self.factor, self.ent_coef, self.vf_coef = state["numbers"]

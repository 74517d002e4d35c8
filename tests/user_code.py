"""Algorithms, callbacks and schedules as researchers write them."""

import json
import threading
from pathlib import Path

import matplotlib.figure
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common import logger
from stable_baselines3.common.callbacks import BaseCallback


class Stateless:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Plain(PPO):
    pass


class Decaying(A2C):
    """Its entropy bonus falls with each update, by a factor that has no default."""

    def __init__(self, *args, decay, **kwargs):
        super().__init__(*args, **kwargs)
        self.decay, self.ent_coef = decay, 0.5
        self.width = self.policy.mlp_extractor.latent_dim_pi

    def train(self):
        self.ent_coef *= self.decay
        self.logger.record("train/ent_coef", self.ent_coef)
        super().train()

    def state_dict(self):
        return {"ent_coef": self.ent_coef}

    def load_state_dict(self, state):
        self.ent_coef = state["ent_coef"]


class AlwaysLeft(DQN):
    """Once it has trained, which only its state_dict knows."""

    has_trained = False

    def train(self, *args, **kwargs):
        self.has_trained = True

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return np.full(len(observation), 99 if deterministic and not self.has_trained else 0), state

    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "has_trained"]

    def state_dict(self):
        return {"has_trained": self.has_trained}

    def load_state_dict(self, state):
        self.has_trained = state["has_trained"]


class Contrary(Stateless, DQN):
    def predict(self, *arguments, **keywords):
        action, state = super().predict(*arguments, **keywords)
        return 1 - action, state


class Narrow(PPO):
    def __init__(self, policy, env, n_steps=8, seed=None, device="auto"):
        super().__init__(policy, env, n_steps=n_steps, batch_size=n_steps, seed=seed, device=device)


class Doubling(Stateless, SAC):
    """Stores each transition twice, as an augmentation would."""

    def _store_transition(self, *args):
        last = self._last_obs
        super()._store_transition(*args)
        self._last_obs = last
        super()._store_transition(*args)


class Relabelling(Stateless, SAC):
    def train(self, *args, **kwargs):
        self.replay_buffer.rewards *= 0.999
        super().train(*args, **kwargs)


class OwnLearn(Stateless, A2C):
    def learn(self, total_timesteps, callback=None, **kwargs):
        self.logger.record("own/before", 1)
        super().learn(total_timesteps, callback=callback, **kwargs)
        self.logger.record("own/after", self.num_timesteps)
        return self


class OwnLoop(Stateless, A2C):
    """Takes two updates from each rollout."""

    def learn(self, total_timesteps, callback=None):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback)
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps:
            self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps)
            self.train()
            self.train()
        callback.on_training_end()


class LogsEverything(A2C):
    def train(self):
        super().train()
        if self._n_updates == 3:
            figure = matplotlib.figure.Figure((1, 1))
            record = self.logger.record
            record("mine/once", np.float32(2.5))
            record("mine/tensor", torch.tensor(1.5, requires_grad=True))
            record("mine/hidden", 1, exclude="tensorboard")
            record("mine/text", "a note")
            record("mine/histogram", np.arange(10.0))
            record("mine/image", logger.Image(np.zeros((4, 5, 3), np.uint8), "HWC"))
            record("mine/figure", logger.Figure(figure, close=True))
            record("mine/video", logger.Video(torch.rand(2, 3, 3, 8, 6), fps=4))
            record("mine/hparams", logger.HParam({"depth": 3}, {"mine/once": 0}))
            record("mine/list", [1, 2])
            self.logger.record_mean("mine/mean", 1)
            self.logger.record_mean("mine/mean", 2)
            formats = self.logger.output_formats
            (own,) = [each for each in formats if isinstance(each, logger.TensorBoardOutputFormat)]
            own.writer.add_scalar("mine/direct", 7, 99)


class BrokenInit(PPO):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.width = int("wide")


class BrokenTrain(A2C):
    def train(self):
        return self.no_such_attribute


class BreaksLate(A2C):
    def train(self):
        super().train()
        assert self.num_timesteps < 200, "too late"


class Unsaveable(PPO):
    def _setup_model(self):
        super()._setup_model()
        self.lock = threading.Lock()


class Spy(BaseCallback):
    """Writes what it has seen to spy.json."""

    def __init__(self):
        super().__init__()
        self.seen = {"events": [], "episodes": [], "levels": [], "gradient": 0}

    def _init_callback(self):
        self.seen["events"].append("init")

    def _on_training_start(self):
        self.seen["events"].append("start")
        self.seen["total"] = self.locals["total_timesteps"]
        env = self.training_env
        env.set_attr("bonus", 0.5, indices=[1])
        env.set_attr("bonus", 0.0, indices=0)
        self.seen["bonus"] = env.get_attr("bonus")
        self.seen["has"] = [env.has_attr("bonus"), env.has_attr("nothing")]
        try:
            env.get_attr("nothing")
        except AttributeError:
            self.seen["missing"] = "raised"
        if env.has_attr("promote"):
            self.seen["promoted"] = env.env_method("promote", by=2, indices=[1])

    def _on_rollout_start(self):
        self.seen["events"].append("(")
        gradients = [each.grad for each in self.model.policy.parameters() if each.grad is not None]
        self.seen["gradient"] = sum(float(each.abs().sum()) for each in gradients)

    def _on_step(self):
        self.seen["events"].append(".")
        infos = self.locals["infos"]
        self.seen["episodes"] += [
            [i["episode"]["r"], i["episode"]["l"]] for i in infos if "episode" in i
        ]
        self.seen["info"] = [{k: v for k, v in i.items() if k in ("level", "lives")} for i in infos]
        arrays = {k: v for k, v in self.locals.items() if isinstance(v, np.ndarray | torch.Tensor)}
        if self.n_calls == 3:
            self.seen["locals"] = {key: value.tolist() for key, value in arrays.items()}
        return True

    def _on_rollout_end(self):
        self.seen["events"].append(")")

    def _on_training_end(self):
        self.seen["events"].append("end")
        self.seen["buffered"] = len(self.model.ep_info_buffer)
        Path("spy.json").write_text(json.dumps(self.seen))


class Forgetful(BaseCallback):
    """Promotes one environment after another, in the middle of episodes and of rollouts."""

    def __init__(self, every=97):
        super().__init__()
        self.every, self.turn = every, 0

    def _on_training_start(self):
        self.training_env.env_method("promote", 3)

    def _on_step(self):
        if self.n_calls % self.every == 0:
            self.turn += 1
            env = self.training_env
            env.env_method("promote", indices=self.turn % env.num_envs)
            env.set_attr("bonus", float(np.mean([e["r"] for e in self.model.ep_info_buffer])) / 1e3)
        return True


class Curriculum(Forgetful):
    def state_dict(self):
        return {"turn": self.turn}

    def load_state_dict(self, state):
        self.turn = state["turn"]


class Watcher(Stateless, BaseCallback):
    def _on_step(self):
        return True


class ReachesIn(Watcher):
    def _on_rollout_end(self):
        self.training_env.envs[0].unwrapped.bonus = 0.0


class Freezer(Watcher):
    def _on_rollout_end(self):
        if self.num_timesteps >= 50:
            self.model.policy.action_net.requires_grad_(False)
            self.logger.record("frozen", self.model.policy.action_net.weight.sum().item())


class StopsAt(Stateless, BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.num_timesteps != self.step


class ForgetsToReturn(BaseCallback):
    def _on_step(self):
        pass


class Divides(BaseCallback):
    def _on_step(self):
        return 1 / 0


class Stepless(BaseCallback):
    pass


def halves(remaining):
    return 1e-3 if remaining > 0.5 else 1e-4


def makes_schedule(start):
    return lambda remaining: start * remaining


class Sinking(A2C):
    """Its one continuous action starts at 14, and each update lowers it by 1."""

    def train(self):
        self._n_updates += 1
        self.policy.action_net.bias.data[:] = 15 - self._n_updates


class RaisesPay(BaseCallback):
    """Calls a method of a batched simulator at its fifth step."""

    def _on_step(self):
        if self.n_calls == 5:
            self.training_env.env_method("raise_pay")
        monitors = self.training_env.envs
        assert sum(monitor.get_total_steps() for monitor in monitors) == self.num_timesteps
        return True

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

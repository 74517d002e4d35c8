"""What the off-policy algorithms share: the rollout, sampling a minibatch, and the losses."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps

from rlx.algorithms.cpu.agent import FastAgent
from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.dense import as_floats
from rlx.algorithms.cpu.networks.extractors import Observations
from rlx.algorithms.cpu.networks.kernels import ffi, floats
from rlx.algorithms.cpu.replay_sampler import Minibatch, ReplaySampler, is_plain
from rlx.algorithms.sb3.agents import OffPolicyAgent
from rlx.envs.vector.base import map_nested

# For each metric, its value at each gradient step.
History = dict[str, list[float]]


class FastOffPolicyAgent(FastAgent, OffPolicyAgent):
    """The base class of the fast DQN, SAC and TD3, and of their variants."""

    _sampler: ReplaySampler | None = None

    @abstractmethod
    def explore(self, observations: Observations) -> np.ndarray:
        """Return the actions that `predict` would, with continuous ones scaled to [-1, 1]."""

    @abstractmethod
    def fast_update(self, gradient_steps: int, batch_size: int) -> History:
        """Take gradient steps on minibatches from the replay buffer."""

    def train(self, gradient_steps: int, batch_size: int) -> None:
        if not self.uses_fast_path():
            super().train(gradient_steps, batch_size)
            return
        self.begin_update()
        history = self.fast_update(gradient_steps, batch_size)
        self.end_update({name: sum(values) / len(values) for name, values in history.items()})

    def before_optimizer_step(
        self, optimizer: torch.optim.Optimizer, hook: Callable[[], None]
    ) -> None:
        (flat,) = (each for each in self.optimizers if each.torch_optimizer is optimizer)
        flat.before_step = hook
        # A flat optimiser may leave a part of its step to torch, which must not call it again.
        super().before_optimizer_step(optimizer, lambda: hook() if self.fallback_reason else None)

    def collect_transitions(self) -> tuple[int, bool]:
        """Follow SB3's `collect_rollouts` line by line, with faster acting and storing."""
        if not self.acts_on_fast_path():
            return super().collect_transitions()
        model, callback = self.model, self.callback
        env, buffer, train_freq = model.env, model.replay_buffer, model.train_freq
        action_noise, learning_starts = model.action_noise, model.learning_starts
        assert env is not None and buffer is not None and isinstance(train_freq, TrainFreq)
        assert train_freq.frequency > 0, "train_freq must be at least one step or episode."
        n_envs, steps, episodes = env.num_envs, 0, 0
        self.begin_rollout()
        if model.use_sde:
            self._reset_sde_noise()
        callback.on_rollout_start()

        while should_collect_more_steps(train_freq, steps, episodes):
            if model.use_sde and model.sde_sample_freq > 0 and steps % model.sde_sample_freq == 0:
                self._reset_sde_noise()
            actions, buffer_actions = self._choose_actions(learning_starts, action_noise, n_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            model.num_timesteps += n_envs
            steps += 1
            if self.has_callbacks:
                sb3_locals = {
                    "self": model,
                    "env": env,
                    "callback": callback,
                    "train_freq": train_freq,
                    "replay_buffer": buffer,
                    "action_noise": action_noise,
                    "learning_starts": learning_starts,
                    "log_interval": self.log_interval,
                    "continue_training": True,
                    "num_collected_steps": steps,
                    "num_collected_episodes": episodes,
                    "actions": actions,
                    "buffer_actions": buffer_actions,
                    "new_obs": new_obs,
                    "rewards": rewards,
                    "dones": dones,
                    "infos": infos,
                }
                callback.update_locals(sb3_locals)
                if not callback.on_step():
                    return steps * n_envs, False

            ended = dones.nonzero()[0].tolist()
            if ended or self.has_callbacks:
                self.record_episodes(infos, dones)
            if not ended and self.acts_on_fast_path() and is_plain(buffer):
                self._store_directly(buffer, buffer_actions, new_obs, rewards, infos)
            else:
                self.store_transition(buffer, buffer_actions, new_obs, rewards, dones, infos)
            self.end_step()
            for index in ended:
                episodes += 1
                self._end_episode(index, action_noise)
            if self.has_callbacks and should_collect_more_steps(train_freq, steps, episodes):
                # SB3's loop over the environments leaves these among the next step's locals.
                callback.update_locals({"idx": n_envs - 1, "done": dones[-1]})

        callback.on_rollout_end()
        return steps * n_envs, True

    def sample_minibatch(self, batch_size: int) -> Minibatch:
        """Return the transitions that the replay buffer's `sample` would."""
        buffer, gamma = self.model.replay_buffer, self.model.gamma
        assert buffer is not None
        if self._sampler is None or not self._sampler.is_for(buffer, batch_size):
            is_supported = ReplaySampler.supports(buffer)
            self._sampler = ReplaySampler(buffer, batch_size) if is_supported else None
        if self._sampler is not None:
            return self._sampler.sample(gamma, self.normalizer)
        data = buffer.sample(batch_size, env=self.normalizer)
        discounts = gamma if data.discounts is None else data.discounts.numpy()
        return Minibatch(
            map_nested(torch.Tensor.numpy, data.observations),
            data.actions.numpy(),
            map_nested(torch.Tensor.numpy, data.next_observations),
            data.rewards.numpy(),
            ((1 - data.dones.numpy()) * discounts).astype(np.float32, copy=False),
        )

    def _reset_sde_noise(self) -> None:
        actor: Any = self.model.actor
        actor.reset_noise(self.model.n_envs)

    def _choose_actions(
        self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions for the environments, and the actions to store."""
        if not self.acts_on_fast_path() or self.model.num_timesteps < learning_starts:
            return self.sample_action(learning_starts, action_noise, n_envs)
        actions, space = self.explore(self.last_obs), self.model.action_space
        if not isinstance(space, spaces.Box):
            return actions, actions
        actions = actions.reshape(-1, *space.shape)
        if action_noise is not None:
            actions = np.clip(actions + action_noise(), -1, 1)
        low, high = space.low[None], space.high[None]
        return low + 0.5 * (actions + 1.0) * (high - low), actions

    def _store_directly(
        self,
        buffer: ReplayBuffer,
        actions: np.ndarray,
        new_obs: Observations,
        rewards: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """Do what `store_transition` does when no episode has ended, without its copies."""
        last_obs, self.last_obs = self.last_obs, new_obs
        if (normalizer := self.normalizer) is None:
            self.last_original_obs = last_obs
        else:  # The buffer holds what the environments returned.
            last_obs, rewards = self.last_original_obs, normalizer.get_original_reward()
            self.last_original_obs = new_obs = normalizer.get_original_obs()
        row, shape = buffer.pos, buffer.observations.shape[1:]
        buffer.observations[row] = last_obs.reshape(shape)
        buffer.next_observations[row] = new_obs.reshape(shape)
        buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
        buffer.rewards[row], buffer.dones[row] = rewards, False
        buffer.timeouts[row] = False
        if self.has_callbacks and buffer.handle_timeout_termination:  # A callback may edit infos.
            buffer.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        buffer.pos = (row + 1) % buffer.buffer_size
        buffer.full = buffer.full or buffer.pos == 0

    def _end_episode(self, index: int, action_noise: Any) -> None:
        self.n_episodes += 1
        if action_noise is not None and self.model.n_envs > 1:
            action_noise.reset(indices=[index])  # SB3 has vectorised the noise.
        elif action_noise is not None:
            action_noise.reset()
        if self.log_interval is not None and self.n_episodes % self.log_interval == 0:
            self.model.dump_logs()


def copy_batch_norm_stats(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    """Copy the running statistics of BatchNorm layers to a target network."""
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def clipped_double_q_targets(
    next_q: np.ndarray, batch: Minibatch, log_probs: np.ndarray | None = None, alpha: float = 0.0
) -> np.ndarray:
    """Return rewards + discounts * (the lowest of the critics' `next_q` - alpha * log_probs)."""
    n_critics, batch_size, _ = next_q.shape
    targets = np.empty((batch_size, 1), np.float32)
    kernels.library().clipped_double_q_targets(
        floats(next_q),
        n_critics,
        batch_size,
        as_floats(batch.rewards, batch_size),
        as_floats(batch.discounts, batch_size),
        ffi.NULL if log_probs is None else as_floats(log_probs, batch_size),
        alpha,
        floats(targets),
    )
    return targets


# Each loss is returned with its gradient with respect to the first argument.


def mse_loss(
    q_values: np.ndarray, targets: np.ndarray, weight: float = 1.0
) -> tuple[float, np.ndarray]:
    """Return `weight` times the sum of the critics' mean squared errors."""
    (n_critics, batch_size, _), grad = q_values.shape, np.empty(q_values.shape, np.float32)
    loss = kernels.library().mse_loss(
        floats(q_values), n_critics, batch_size, floats(targets), weight, floats(grad)
    )
    return loss, grad


def huber_loss(q_values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean Huber loss: quadratic for errors up to 1, and linear beyond."""
    errors = q_values - targets
    slopes = errors.clip(-1, 1)
    return float(np.vdot(slopes, errors - 0.5 * slopes)) / len(errors), slopes / len(errors)


def quantile_huber_loss(quantiles: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean quantile Huber loss over all pairs of a sample's quantiles and targets.

    `quantiles` has the shape (sample, quantile), or (critic, sample, quantile).
    """
    quantiles = np.ascontiguousarray(quantiles, np.float32)
    targets = np.ascontiguousarray(targets, np.float32)
    assert quantiles.shape[-2] == len(targets)
    losses, grad = np.empty_like(quantiles), np.empty_like(quantiles)
    n_quantiles, n_pairs = quantiles.shape[-1], quantiles.size * targets.shape[1]
    kernels.library().quantile_huber_loss(
        floats(quantiles),
        quantiles.size // n_quantiles,
        n_quantiles,
        floats(targets),
        *targets.shape,
        floats(losses),
        floats(grad),
    )
    return float(losses.sum()) / n_pairs, grad / n_pairs


def lowest_q_loss(q_values: np.ndarray) -> tuple[float, np.ndarray]:
    """Return minus the mean, over the samples, of the lowest critic's value."""
    (n_critics, batch_size, _), grad = q_values.shape, np.empty(q_values.shape, np.float32)
    loss = kernels.library().lowest_q_loss(floats(q_values), n_critics, batch_size, floats(grad))
    return loss, grad

"""What A2C and PPO share: collecting a rollout."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.networks.actor_critic import ActorCritic
from rlx.algorithms.cpu.networks.distributions import Gaussian
from rlx.algorithms.cpu.networks.extractors import Stream
from rlx.algorithms.threads import threads_asleep

# Vector steps whose values and log-probabilities are computed together.
_STRETCH = 32
# A longer rollout remembers patches for only this many steps: where images hardly repeat, more
# would fill the memory and slow it down.
_MEMORY = 8


class FastOnPolicy(OnPolicyAlgorithm):
    """The base of the on-policy fast classes."""

    _network: ActorCritic
    # Callbacks then get, at each step, all that SB3's own rollout would show them.
    has_callbacks = False

    def _setup_model(self) -> None:
        super()._setup_model()
        self._network = ActorCritic(self.policy)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_network", "has_callbacks"]

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        """Fill the buffer as SB3 does, but compute at each step only what the action needs."""
        network, buffer, space = self._network, rollout_buffer, self.action_space
        bounds = (space.low, space.high) if isinstance(space, spaces.Box) else None
        lend_cores: Any = threads_asleep if network.extractor.has_weights else nullcontext
        is_short = n_rollout_steps <= _STRETCH
        buffer.reset()
        callback.on_rollout_start()
        for step in range(n_rollout_steps):
            if step % _STRETCH == 0:
                features, outputs = [], []
            if step % (_STRETCH if is_short else _MEMORY) == 0:
                extract = network.extractor.stream()
            assert isinstance(self._last_obs, np.ndarray)
            buffer.observations[step] = self._last_obs
            features.append(extract(self._last_obs))
            outputs.append(network.actor(features[-1]))
            actions = clipped_actions = network.distribution.sample(outputs[-1])
            buffer.actions[step] = actions.reshape(env.num_envs, -1)
            if bounds:
                actions = actions.reshape(-1, *bounds[0].shape)
                clipped_actions = np.minimum(np.maximum(actions, bounds[0]), bounds[1])

            with lend_cores():
                new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            if self.has_callbacks:
                self._evaluate_steps(buffer, step + 1, features[-1:], outputs[-1:])
                callback.update_locals(self._as_sb3s_locals(locals()))
            if not callback.on_step():
                return False

            if self.has_callbacks:
                self._update_info_buffer(infos, dones)
                buffer.pos = step + 1
            buffer.rewards[step] = rewards
            buffer.episode_starts[step] = self._last_episode_starts
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            for index in dones.nonzero()[0]:
                self._end_episode(infos[index], buffer.rewards[step, index : index + 1])
            if len(features) == _STRETCH or step == n_rollout_steps - 1:
                self._evaluate_steps(buffer, step + 1, features, outputs)

        buffer.pos, buffer.full = n_rollout_steps, True
        assert isinstance(new_obs, np.ndarray)
        # A callback may change the weights, or the observations, before the update.
        if is_short and not self.has_callbacks:
            self._keep_activations(extract)
        last_values = network.critic(extract(new_obs))
        _estimate_advantages(buffer, last_values.ravel(), dones)
        if self.has_callbacks:
            callback.update_locals({"values": torch.from_numpy(last_values), "n_steps": buffer.pos})
        callback.on_rollout_end()
        return True

    def _as_sb3s_locals(self, own: dict[str, Any]) -> dict[str, Any]:
        buffer, step = own["rollout_buffer"], own["step"]
        same = ["self", "env", "callback", "rollout_buffer", "n_rollout_steps", "actions"]
        same += ["clipped_actions", "new_obs", "rewards", "dones", "infos"]
        return {name: own[name] for name in same} | {
            "n_steps": step,
            "obs_tensor": torch.as_tensor(self._last_obs),
            "values": torch.tensor(buffer.values[step][:, None]),
            "log_probs": torch.tensor(buffer.log_probs[step]),
        }

    def _keep_activations(self, stream: Stream) -> None:
        """Receives the stream that has seen exactly the rollout's observations."""

    def _end_episode(self, info: dict, reward: np.ndarray) -> None:
        if not self.has_callbacks:
            self._update_info_buffer([info], np.array([True]))
        last_observation = info.get("terminal_observation")
        if last_observation is not None and info.get("TimeLimit.truncated"):
            # The task would have gone on, so the reward includes what was still to come.
            reward += self.gamma * self._network.predict_values(last_observation[None])

    def _evaluate_steps(
        self, buffer: RolloutBuffer, end: int, features: list[np.ndarray], outputs: list[np.ndarray]
    ) -> None:
        steps = slice(end - len(features), end)
        actions = buffer.actions[steps].reshape(-1, buffer.action_dim)
        log_probs, _, _ = self._network.distribution.evaluate(np.concatenate(outputs), actions)
        buffer.log_probs[steps] = log_probs.reshape(-1, self.n_envs)
        buffer.values[steps] = self._network.critic(np.concatenate(features)).reshape(
            -1, self.n_envs
        )

    def _observations(self) -> np.ndarray:
        return self.rollout_buffer.observations.reshape(-1, *self.rollout_buffer.obs_shape)

    def _record_update(self, **metrics: float) -> None:
        returns, values = self.rollout_buffer.returns.ravel(), self.rollout_buffer.values.ravel()
        spread = _squared_deviations(returns)
        unexplained = _squared_deviations(returns - values) / spread if spread else math.nan
        metrics["explained_variance"] = 1 - unexplained
        if isinstance(self._network.distribution, Gaussian):
            metrics["std"] = float(np.exp(self._network.distribution.log_std).mean())
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


def standardize(advantages: np.ndarray) -> np.ndarray:
    """Subtract the mean and divide by the sample deviation, like `normalize_advantage`."""
    centred = advantages - advantages.sum() / len(advantages)
    return centred / (math.sqrt(np.dot(centred, centred) / (len(centred) - 1)) + 1e-8)


def _squared_deviations(samples: np.ndarray) -> float:
    centred = samples - samples.sum() / len(samples)
    return float(np.dot(centred, centred))


def _estimate_advantages(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    """GAE, with only the recursion left in the loop."""
    discounts = buffer.gamma * (1.0 - np.concatenate([buffer.episode_starts[1:], dones[None]]))
    next_values = np.concatenate([buffer.values[1:], last_values[None]])
    advantages = buffer.rewards + discounts * next_values - buffer.values
    discounts *= buffer.gae_lambda
    for step in range(len(advantages) - 2, -1, -1):
        advantages[step] += discounts[step] * advantages[step + 1]
    buffer.advantages, buffer.returns = advantages, advantages + buffer.values

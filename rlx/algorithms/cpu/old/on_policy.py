"""What A2C and PPO share: collecting a rollout."""

import math

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.old.networks import kernels
from rlx.algorithms.cpu.old.networks.actor_critic import ActorCritic
from rlx.algorithms.cpu.old.networks.distributions import Gaussian, StateDependentGaussian
from rlx.algorithms.cpu.old.networks.extractors import Stream
from rlx.algorithms.cpu.old.networks.observations import Observations, map_arrays
from rlx.algorithms.cpu.old.networks.optimizer import building_without_dynamo
from rlx.distributed.group import ProcessGroup

ALONE = ProcessGroup()

# Vector steps whose values and log-probabilities are computed together.
_STRETCH = 32
# A longer rollout remembers patches for only this many steps: where images hardly repeat, more
# would fill the memory and slow it down.
_MEMORY = 8


class FastOnPolicy(OnPolicyAlgorithm):
    """The base of the on-policy fast classes."""

    _network: ActorCritic
    # Its `train` does its own averaging over the ranks.
    takes_strategy = True

    def _setup_model(self) -> None:
        with building_without_dynamo():
            super()._setup_model()
        self._network = ActorCritic(self.policy)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_network"]

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        """Fill the buffer as SB3 does, but compute at each step only what the action needs.

        It shows callbacks no locals. A run with callbacks uses `collect_with_callbacks`.
        """
        network, buffer, space = self._network, rollout_buffer, self.action_space
        action_shape = (env.num_envs, *(space.shape or ()))
        stream_steps = steps_per_stream(n_rollout_steps)
        limits = (space.low, space.high) if isinstance(space, spaces.Box) else ()
        bounds = [np.full(action_shape, each) for each in limits]  # Broadcasting is slow.
        self._set_training_mode(False)
        buffer.reset()
        network.resample_noise(env.num_envs)
        callback.on_rollout_start()
        for step in range(n_rollout_steps):
            if self.sde_sample_freq > 0 and step % self.sde_sample_freq == 0:
                network.resample_noise(env.num_envs)
            if step % _STRETCH == 0:
                features = []
            if step % stream_steps == 0:
                extract = network.extractor.stream()
            store_observations(buffer.observations, step, self._last_obs)
            features.append(extract(self._last_obs))
            actions = network.act(features[-1], self._ask_for_masks(env, step))
            buffer.actions[step] = actions
            actions = clipped_actions = actions.reshape(action_shape)
            if bounds:
                clipped_actions = np.minimum(np.maximum(actions, bounds[0]), bounds[1])

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            if not callback.on_step():
                return False

            buffer.rewards[step] = rewards
            buffer.episode_starts[step] = self._last_episode_starts
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            for index in dones.nonzero()[0].tolist():
                self._end_episode(infos[index], buffer.rewards[step, index : index + 1])
            if len(features) == _STRETCH or step == n_rollout_steps - 1:
                self._evaluate_steps(buffer, step + 1, features)

        buffer.pos, buffer.full = n_rollout_steps, True
        if n_rollout_steps <= _STRETCH:
            self._keep_activations(extract)
        last_values = network.critic(extract(new_obs)).copy()
        estimate_advantages(buffer, last_values.ravel(), dones)
        callback.on_rollout_end()
        return True

    def _ask_for_masks(self, env: VecEnv, step: int) -> np.ndarray | None:
        """The legal actions at this step, which go into the buffer. None allows all."""

    def _stored_masks(self, samples: np.ndarray | slice) -> np.ndarray | None:
        """The legal actions of some of the buffer's samples."""

    def _set_training_mode(self, mode: bool) -> None:
        if self._network.extractor.has_modes:
            self.policy.set_training_mode(mode)

    def _keep_activations(self, stream: Stream) -> None:
        """Receives the stream that has seen exactly the rollout's observations."""

    def _end_episode(self, info: dict, reward: np.ndarray) -> None:
        self._update_info_buffer([info], np.array([True]))
        last_observation = info.get("terminal_observation")
        if last_observation is not None and info.get("TimeLimit.truncated"):
            # The task would have gone on, so the reward includes what was still to come.
            batch = map_arrays(lambda part: np.asarray(part)[None], last_observation)
            reward += self.gamma * self._network.predict_values(batch)

    def _evaluate_steps(self, buffer: RolloutBuffer, end: int, features: list[np.ndarray]) -> None:
        steps, n_envs = slice(end - len(features), end), self.n_envs
        values, log_probs, _, _ = self._network.evaluate_actions(
            (np.concatenate(features), None),
            buffer.actions[steps].reshape(-1, buffer.action_dim),
            self._stored_masks(slice(steps.start * n_envs, end * n_envs)),
        )
        buffer.values[steps] = values.reshape(-1, n_envs)
        buffer.log_probs[steps] = log_probs.reshape(-1, n_envs)

    def _observations(self) -> Observations:
        """The buffer's observations, with one axis for its steps and environments."""
        buffer = self.rollout_buffer
        if buffer.generator_ready:
            return buffer.observations
        return map_arrays(lambda part: part.reshape(-1, *part.shape[2:]), buffer.observations)

    def _begin_update(self) -> None:
        self._set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)

    def _step(self, strategy: ProcessGroup) -> None:
        strategy.average_gradient(self._network.flat.gradient)
        self._network.optimizer.step(self.max_grad_norm)

    def _record_update(self, **metrics: float) -> None:
        returns, values = self.rollout_buffer.returns.ravel(), self.rollout_buffer.values.ravel()
        spread = _squared_deviations(returns)
        unexplained = _squared_deviations(returns - values) / spread if spread else math.nan
        metrics["explained_variance"] = 1 - unexplained
        if isinstance(self._network.distribution, Gaussian | StateDependentGaussian):
            metrics["std"] = float(np.exp(self._network.distribution.log_std).mean())
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


def standardize(advantages: np.ndarray, batch_size: int, strategy: ProcessGroup) -> np.ndarray:
    """`normalize_advantage` for each minibatch, over that of all the ranks, in one exchange."""
    starts = np.arange(0, len(advantages), batch_size)
    sizes, own = np.minimum(len(advantages) - starts, batch_size), advantages.astype(np.float64)
    sums = [sizes, np.add.reduceat(own, starts), np.add.reduceat(own * own, starts)]
    counts, totals, squares = strategy.all_reduce(np.array(sums))
    means = totals / counts
    std = np.sqrt(np.maximum(squares - totals * means, 0) / np.maximum(counts - 1, 1)) + 1e-8
    if counts[-1] == 1:
        means[-1], std[-1] = 0, 1  # PPO leaves a last minibatch of one sample as it is.
    return ((own - means.repeat(sizes)) / std.repeat(sizes)).astype(np.float32)


def steps_per_stream(n_rollout_steps: int) -> int:
    """For how many steps of a rollout the extractor remembers its work."""
    return _STRETCH if n_rollout_steps <= _STRETCH else _MEMORY


def store_observations(stored: Observations, step: int, observations: Observations) -> None:
    """Put one step's observations into a rollout buffer's."""
    if isinstance(stored, dict):
        for key, part in stored.items():
            store_observations(part, step, observations[key])
    else:
        # Discrete observations are stored with one more axis.
        stored[step] = observations if observations.ndim > 1 else observations[:, None]


def _squared_deviations(samples: np.ndarray) -> float:
    centred = samples - samples.sum() / len(samples)
    return float(np.dot(centred, centred))


def estimate_advantages(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    """Generalised advantage estimation."""
    discounts = buffer.gamma * (1.0 - np.concatenate([buffer.episode_starts[1:], dones[None]]))
    next_values = np.concatenate([buffer.values[1:], last_values[None]])
    advantages = (buffer.rewards + discounts * next_values - buffer.values).astype(np.float32)
    discounts = (discounts * buffer.gae_lambda).astype(np.float32)
    kernels.library().accumulate(advantages, discounts, *advantages.shape)
    buffer.advantages, buffer.returns = advantages, advantages + buffer.values

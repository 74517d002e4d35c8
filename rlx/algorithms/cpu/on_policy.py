"""The rollout of A2C and PPO, and the parts of an update that the two share."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.agent import FastAgent
from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.convolutions import CnnExtractor
from rlx.algorithms.cpu.networks.distributions import Gaussian, StateDependentGaussian
from rlx.algorithms.cpu.networks.extractors import Observations, Stream, no_backward
from rlx.algorithms.cpu.networks.kernels import floats
from rlx.algorithms.cpu.networks.policies import ActorCritic, clip
from rlx.algorithms.sb3.agents import OnPolicyAgent
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup
from rlx.envs.vec_env import as_array_step, step_arrays_of
from rlx.envs.vector.base import arrays_in, map_nested, take_rows

# The values and log-probabilities of this many steps are computed in one batch, or of fewer if
# they would have more rows than fit in the cache.
_STEPS_PER_BATCH, _ROWS_PER_BATCH = 32, 1024
# A CNN's stream caches its work on the images that it has seen. A rollout that is longer than one
# batch starts a new stream this often, since images that hardly repeat would fill the memory.
STEPS_PER_STREAM = 8


class FastOnPolicyAgent(FastAgent, OnPolicyAgent):
    """The base class of the fast A2C and PPO."""

    def __init__(self, model: OnPolicyAlgorithm, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(model, group)
        self.network = ActorCritic(model.policy)
        self.networks, self.optimizers = [self.network], [self.network.optimizer]
        self.uses_masks = hasattr(model.rollout_buffer, "action_masks")

    def fill_rollout_buffer(self) -> bool:
        env = self.model.env
        assert env is not None
        # SB3's own rollout raises the error for missing masks.
        lacks_masks = self.uses_masks and not env.has_attr("action_masks")
        if lacks_masks or not self.acts_on_fast_path():
            return super().fill_rollout_buffer()
        self.begin_rollout()
        if self.has_callbacks:
            return _CallbackRollout(self).collect(env)
        with self.network.drawing_ahead(self.model.n_steps, env.num_envs):
            self._collect_without_callbacks(env)
        return True

    def train(self) -> None:
        if self.uses_fast_path():
            self.begin_update()
            self.end_update(self.fast_update())
        else:
            super().train()

    @abstractmethod
    def fast_update(self) -> dict[str, float]:
        """Learn from the rollout buffer, and return the metrics to log."""

    def end_update(self, metrics: dict[str, float]) -> None:
        buffer, distribution = self.model.rollout_buffer, self.network.distribution
        variance = _explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        metrics["explained_variance"] = variance
        if isinstance(distribution, Gaussian | StateDependentGaussian):
            metrics["std"] = float(np.exp(distribution.log_std).mean())
        super().end_update(metrics)

    def end_training(self) -> None:
        super().end_training()
        buffer = self.model.rollout_buffer
        if self.has_callbacks and self.fallback_reason is None and self.has_updated and buffer.full:
            # SB3's update leaves the buffer flattened, which `get` does as a side effect.
            rng_state = np.random.get_state()
            next(buffer.get(1))
            np.random.set_state(rng_state)

    def optimizer_step(self) -> None:
        """Average the stored gradient over the ranks, clip it and apply it."""
        self.group.average_gradient(self.network.flat.grad)
        self.network.optimizer.step(self.model.max_grad_norm)

    def stored_observations(self) -> Observations:
        """Return the buffer's observations, with one axis for its steps and environments."""
        buffer = self.model.rollout_buffer
        if buffer.generator_ready:
            return buffer.observations
        return map_nested(lambda array: array.reshape(-1, *array.shape[2:]), buffer.observations)

    def stored_masks(self, samples: np.ndarray | slice) -> np.ndarray | None:
        """Return the legal actions of some of the buffer's samples, or None if all are legal."""
        if not self.uses_masks:
            return None
        buffer: Any = self.model.rollout_buffer
        return buffer.action_masks.reshape(-1, buffer.mask_dims)[samples] != 0

    def normalize_advantages(self, advantages: np.ndarray, batch_size: int) -> np.ndarray:
        """Normalise each minibatch of an epoch's advantages, pooled over all ranks."""
        # The ranks exchange the sums of all minibatches at once.
        starts = np.arange(0, len(advantages), batch_size)
        sizes = np.minimum(len(advantages) - starts, batch_size)
        values = advantages.astype(np.float64)
        sums = [sizes, np.add.reduceat(values, starts), np.add.reduceat(values * values, starts)]
        counts, totals, squares = self.group.all_reduce(np.array(sums))
        means = totals / counts
        stds = np.sqrt(np.maximum(squares - totals * means, 0) / np.maximum(counts - 1, 1)) + 1e-8
        if counts[-1] == 1:
            means[-1], stds[-1] = 0, 1  # PPO does not normalise a last minibatch of one sample.
        return ((values - means.repeat(sizes)) / stds.repeat(sizes)).astype(np.float32)

    def on_short_rollout(self, stream: Stream) -> None:
        """Called after a rollout whose observations all went through this one stream."""

    def _collect_without_callbacks(self, env: VecEnv) -> None:
        """Fill the buffer as SB3 does, but at each step compute only the actions."""
        model, network, n_steps = self.model, self.network, self.model.n_steps
        buffer: Any = model.rollout_buffer
        action_shape = (env.num_envs, *(model.action_space.shape or ()))
        clip_actions, steps_per_stream = make_action_clipper(model), _steps_per_stream(n_steps)
        observations, episode_starts = self.last_obs, self.last_episode_starts
        step_arrays, batch_length = step_arrays_of(env), steps_per_batch(env.num_envs)
        features: list[np.ndarray] = []  # of the steps that have no values yet
        masks = None
        buffer.reset()
        network.reset_noise(env.num_envs)

        for step in range(n_steps):
            if model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                network.reset_noise(env.num_envs)
            if step % steps_per_stream == 0:
                extract = network.extractor.stream()
            store_observations(buffer.observations, step, observations)
            features.append(extract(observations))
            if self.uses_masks:
                buffer.action_masks[step] = _action_masks(env).reshape(env.num_envs, -1)
                masks = buffer.action_masks[step] != 0
            actions = network.sample_actions(features[-1], masks)
            buffer.actions[step] = actions

            actions = clip_actions(actions.reshape(action_shape))
            observations, rewards, dones, cut_short, final_obs = step_arrays(actions)
            model.num_timesteps += env.num_envs

            buffer.rewards[step] = rewards
            buffer.episode_starts[step] = episode_starts
            episode_starts = dones
            if cut_short is not None:
                buffer.rewards[step, cut_short] += model.gamma * _final_values(network, final_obs)
            if len(features) == batch_length or step == n_steps - 1:
                self._evaluate_steps(step + 1, features)
                features = []

        self.last_obs, self.last_episode_starts = observations, episode_starts
        buffer.pos, buffer.full = n_steps, True
        if n_steps <= steps_per_stream and not self.reset_steps:
            self.on_short_rollout(extract)
        _compute_advantages(buffer, network.critic(extract(observations)).ravel(), dones)

    def _evaluate_steps(self, end: int, features: list[np.ndarray]) -> None:
        """Store the values and log-probabilities of the last steps before `end`."""
        buffer, n_envs = self.model.rollout_buffer, self.model.n_envs
        start = end - len(features)
        values, log_probs, _, _ = self.network.evaluate_actions(
            (np.concatenate(features), no_backward),
            buffer.actions[start:end].reshape(-1, buffer.action_dim),
            self.stored_masks(slice(start * n_envs, end * n_envs)),
        )
        buffer.values[start:end] = values.reshape(-1, n_envs)
        buffer.log_probs[start:end] = log_probs.reshape(-1, n_envs)


class _CallbackRollout:
    """One rollout of a run with callbacks. It follows SB3's `collect_rollouts` line by line.

    Callbacks get the same locals as under SB3, and their edits to those arrays reach the buffer.
    A callback may make the agent fall back at any event, so `_is_fast` is called before each use
    of the policy or the buffer. The results equal those without callbacks, bit for bit.
    """

    def __init__(self, agent: FastOnPolicyAgent) -> None:
        self._agent, self._model, self._network = agent, agent.model, agent.network
        self._is_fast = agent.acts_on_fast_path
        self._steps_per_stream = _steps_per_stream(agent.model.n_steps)
        self._action_shape = (agent.model.n_envs, *(agent.model.action_space.shape or ()))
        self._filters = b""

    def collect(self, env: VecEnv) -> bool:
        """Fill the rollout buffer. Return False if a callback has asked to stop."""
        agent, model, callback = self._agent, self._model, self._agent.callback
        buffer, n_rollout_steps = model.rollout_buffer, model.n_steps
        clip_actions = make_action_clipper(model)
        is_discrete = isinstance(model.action_space, spaces.Discrete)
        masks: dict[str, Any] = {}  # the keyword that maskable PPO's policy and buffer take
        buffer.reset()
        self._network.reset_noise(env.num_envs)
        callback.on_rollout_start()

        for step in range(n_rollout_steps):
            if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                (self._network if self._is_fast() else model.policy).reset_noise(env.num_envs)
            obs_tensor = map_nested(torch.from_numpy, agent.last_obs)
            if agent.uses_masks:
                masks = {"action_masks": _action_masks(env)}
            if self._is_fast():
                actions, value_array, log_prob_array = self._act(step, obs_tensor, **masks)
                values, log_probs = torch.from_numpy(value_array), torch.from_numpy(log_prob_array)
                clipped_actions = clip_actions(actions)
            else:
                actions, clipped_actions, values, log_probs = self._act_in_torch(obs_tensor, masks)

            new_obs, rewards, dones, infos = env.step(clipped_actions)
            model.num_timesteps += env.num_envs
            sb3_locals = {
                "self": model,
                "env": env,
                "callback": callback,
                "rollout_buffer": buffer,
                "n_rollout_steps": n_rollout_steps,
                "n_steps": step,
                "obs_tensor": obs_tensor,
                "actions": actions,
                "values": values,
                "log_probs": log_probs,
                "new_obs": new_obs,
                "rewards": rewards,
                "dones": dones,
                "infos": infos,
            }
            if agent.uses_masks:
                sb3_locals |= {"use_masking": True, **masks}
            else:
                sb3_locals["clipped_actions"] = clipped_actions
            callback.update_locals(sb3_locals)
            if not callback.on_step():
                return False

            agent.record_episodes(infos, dones)
            if is_discrete:
                actions = actions.reshape(-1, 1)
            *_, cut_short, final_obs = as_array_step(new_obs, rewards, dones, infos)
            if cut_short is not None:
                rewards[cut_short] += model.gamma * self._terminal_values(final_obs).numpy()
            transition = agent.last_obs, actions, rewards, agent.last_episode_starts
            if self._is_fast():
                _add_to_buffer(buffer, *transition, value_array, log_prob_array, **masks)
            else:
                buffer.add(*transition, values, log_probs, **masks)
            agent.last_obs, agent.last_episode_starts = new_obs, dones

        if self._is_fast():
            values = torch.from_numpy(self._network.critic(self._features(new_obs)).copy())
            _compute_advantages(buffer, values.numpy().ravel(), dones)
        else:
            with torch.no_grad():
                last_obs: Any = obs_as_tensor(agent.last_obs, model.device)
                values = model.policy.predict_values(last_obs)
            buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        if not agent.uses_masks:
            sb3_locals = {"n_steps": n_rollout_steps, "actions": actions, "values": values}
            callback.update_locals(sb3_locals)
        callback.on_rollout_end()
        return True

    def _act(
        self, step: int, obs_tensor: Observations, action_masks: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a step's actions, values and log-probabilities."""
        network, policy = self._network, self._model.policy
        features = self._features(self._agent.last_obs, step % self._steps_per_stream == 0)
        masks = None if action_masks is None else action_masks.reshape(len(features), -1) != 0
        actions = network.sample_actions(features, masks)
        log_probs = network.distribution.log_prob(network.actor.forward(features), actions, masks)
        values = network.critic(features).copy()
        vars(policy.action_dist)["distribution"] = _LazyDistribution(policy, obs_tensor, masks)
        return actions.reshape(self._action_shape), values, log_probs

    def _act_in_torch(
        self, obs_tensor: Observations, masks: dict[str, Any]
    ) -> tuple[np.ndarray, np.ndarray, torch.Tensor, torch.Tensor]:
        """Return a step's actions, clipped actions, values and log-probabilities."""
        policy, space = self._model.policy, self._model.action_space
        with torch.no_grad():
            action_tensor, values, log_probs = policy(obs_tensor, **masks)
        actions = clipped = action_tensor.cpu().numpy()
        if isinstance(space, spaces.Box) and policy.squash_output:
            clipped = policy.unscale_action(actions)
        elif isinstance(space, spaces.Box):
            clipped = np.clip(actions, space.low, space.high)
        return actions, clipped, values, log_probs

    def _terminal_values(self, final_obs: Observations) -> torch.Tensor:
        policy = self._model.policy
        if self._is_fast():
            values = torch.tensor(_final_values(self._network, final_obs))
        else:
            with torch.no_grad():
                values = policy.predict_values(policy.obs_to_tensor(final_obs)[0]).flatten()
        # SB3 takes the episodes one by one, and leaves the last among its locals.
        terminal_obs = policy.obs_to_tensor(take_rows(final_obs, -1))[0]
        sb3_locals = {"terminal_obs": terminal_obs, "terminal_value": values[-1:]}
        self._agent.callback.update_locals(sb3_locals)
        return values

    def _features(self, observations: Observations, restart_stream: bool = False) -> np.ndarray:
        # A CNN's stream caches products with the filters, which a callback may change in place.
        extractor = self._network.extractor
        filters = extractor.filter_bytes() if isinstance(extractor, CnnExtractor) else b""
        if restart_stream or filters != self._filters:
            self._stream, self._filters = extractor.stream(), filters
        return self._stream(observations)


class _LazyDistribution:
    """The torch distribution that SB3's forward pass leaves in `action_dist`, made on first use."""

    def __init__(self, policy: BasePolicy, obs: Observations, masks: np.ndarray | None) -> None:
        self._policy: Any = policy
        self._arguments = [obs] if masks is None else [obs, masks]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._distribution(), name)

    def __getitem__(self, index: int) -> Any:
        return self._distribution()[index]

    def __len__(self) -> int:
        return len(self._distribution())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._distribution().__reduce_ex__(protocol)

    def _distribution(self) -> Any:
        if "_cached" not in vars(self):
            with torch.no_grad():
                self._cached = self._policy.get_distribution(*self._arguments).distribution
        return self._cached


def steps_per_batch(n_envs: int) -> int:
    """Return for how many steps of a rollout the values are computed together."""
    return max(min(_STEPS_PER_BATCH, _ROWS_PER_BATCH // n_envs), 1)


def padded_rows(count: int) -> np.ndarray:
    """Return `count` row numbers, repeated up to a power of two.

    A network keeps memory for each size of batch, and any number of episodes may end in a step.
    """
    return np.arange(1 << (count - 1).bit_length()) % count


def _final_values(network: ActorCritic, final_obs: Observations) -> np.ndarray:
    count = len(arrays_in(final_obs)[0])
    return network.predict_values(take_rows(final_obs, padded_rows(count)))[:count]


def _steps_per_stream(n_steps: int) -> int:
    """Return for how many steps of a rollout the extractor may cache its work."""
    return _STEPS_PER_BATCH if n_steps <= _STEPS_PER_BATCH else STEPS_PER_STREAM


def make_action_clipper(model: OnPolicyAlgorithm) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that clips a step's actions to the action space."""
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return lambda actions: actions
    shape = (model.n_envs, *space.shape)
    low, high = np.full(shape, space.low), np.full(shape, space.high)  # Broadcasting is slow.
    return lambda actions: clip(actions, low, high)


def _action_masks(env: VecEnv) -> np.ndarray:
    return np.stack(env.env_method("action_masks"))


def store_observations(stored: Observations, step: int, observations: Observations) -> None:
    """Write a step's observations into a rollout buffer's array, or its dict of arrays."""
    if isinstance(stored, dict):
        for key, array in stored.items():
            store_observations(array, step, observations[key])
    else:
        # Discrete observations are stored with one more axis.
        stored[step] = observations if observations.ndim > 1 else observations[:, None]


def _add_to_buffer(
    buffer: Any,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    episode_starts: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
    action_masks: np.ndarray | None = None,
) -> None:
    """Do what the rollout buffer's `add` does, without its copies."""
    step = buffer.pos
    store_observations(buffer.observations, step, observations)
    buffer.actions[step] = actions.reshape(buffer.n_envs, -1)
    buffer.rewards[step] = rewards
    buffer.episode_starts[step] = episode_starts
    buffer.values[step] = values.ravel()
    buffer.log_probs[step] = log_probs
    if action_masks is not None:
        buffer.action_masks[step] = action_masks.reshape(buffer.n_envs, -1)
    buffer.pos += 1
    buffer.full = buffer.pos == buffer.buffer_size


def _compute_advantages(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    """Store the advantages and returns, by generalised advantage estimation."""
    discounts = buffer.gamma * (1.0 - np.concatenate([buffer.episode_starts[1:], dones[None]]))
    next_values = np.concatenate([buffer.values[1:], last_values[None]])
    # Start with the TD errors. `discounted_cumsum` turns them into advantages, in place.
    advantages = (buffer.rewards + discounts * next_values - buffer.values).astype(np.float32)
    decays = (discounts * buffer.gae_lambda).astype(np.float32)
    kernels.library().discounted_cumsum(floats(advantages), floats(decays), *advantages.shape)
    buffer.advantages, buffer.returns = advantages, advantages + buffer.values


def _explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    def squared_deviations(samples: np.ndarray) -> float:
        centered = samples - samples.sum() / len(samples)
        return float(np.dot(centered, centered))

    total = squared_deviations(returns)
    return 1 - squared_deviations(returns - values) / total if total else math.nan

"""The on-policy rollout of a run with callbacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.old.networks.actor_critic import ActorCritic
from rlx.algorithms.cpu.old.networks.convolutions import Convolutions
from rlx.algorithms.cpu.old.networks.observations import Observations, map_arrays
from rlx.algorithms.cpu.old.on_policy import (
    estimate_advantages,
    steps_per_stream,
    store_observations,
)


def collect_with_callbacks(
    model: Any,
    network: ActorCritic,
    is_fast: Callable[[], bool],
    env: VecEnv,
    callback: BaseCallback,
    rollout_buffer: RolloutBuffer,
    n_rollout_steps: int,
) -> bool:
    """SB3's `collect_rollouts`, statement for statement, and MaskablePPO's.

    Callbacks get the very arrays that then go into the buffer. Wherever SB3 calls the policy or
    the buffer, `is_fast` is asked first: while it says yes, `network` does the same work.
    """
    is_masked = hasattr(rollout_buffer, "action_masks")
    is_discrete = isinstance(model.action_space, spaces.Discrete)
    fast = _FastPolicy(model, network, n_rollout_steps)
    masks: dict[str, Any] = {}
    n_steps = 0
    rollout_buffer.reset()
    if model.use_sde:
        fast.reset_noise(env.num_envs)
    callback.on_rollout_start()

    while n_steps < n_rollout_steps:
        if model.use_sde and model.sde_sample_freq > 0 and n_steps % model.sde_sample_freq == 0:
            (fast if is_fast() else model.policy).reset_noise(env.num_envs)
        obs_tensor = map_arrays(torch.from_numpy, model._last_obs)
        if is_masked:
            masks = {"action_masks": np.stack(env.env_method("action_masks"))}
        if is_fast():
            actions, value_array, log_prob_array = fast.act(n_steps, obs_tensor, **masks)
            # Each shares its memory with its array.
            values, log_probs = torch.from_numpy(value_array), torch.from_numpy(log_prob_array)
            clipped_actions = fast.clip(actions)
        else:
            with torch.no_grad():
                chosen, values, log_probs = model.policy(obs_tensor, **masks)
            actions = chosen.cpu().numpy()
            clipped_actions = _clip(model, actions)

        new_obs, rewards, dones, infos = env.step(clipped_actions)
        model.num_timesteps += env.num_envs
        shown = {
            "self": model,
            "env": env,
            "callback": callback,
            "rollout_buffer": rollout_buffer,
            "n_rollout_steps": n_rollout_steps,
            "n_steps": n_steps,
            "obs_tensor": obs_tensor,
            "actions": actions,
            "values": values,
            "log_probs": log_probs,
            "new_obs": new_obs,
            "rewards": rewards,
            "dones": dones,
            "infos": infos,
        }
        if is_masked:
            shown |= {"use_masking": True, **masks}
        else:
            shown["clipped_actions"] = clipped_actions
        callback.update_locals(shown)
        if not callback.on_step():
            return False

        model._update_info_buffer(infos, dones)
        n_steps += 1
        if is_discrete:
            actions = actions.reshape(-1, 1)
        for index in dones.nonzero()[0].tolist():
            last_obs = infos[index].get("terminal_observation")
            if last_obs is None or not infos[index].get("TimeLimit.truncated", False):
                continue
            # The task would have gone on, so the reward includes what was still to come.
            terminal_obs = model.policy.obs_to_tensor(last_obs)[0]
            if is_fast():
                batch = map_arrays(lambda part: np.asarray(part)[None], last_obs)
                terminal_value = torch.tensor(network.predict_values(batch))
            else:
                with torch.no_grad():
                    terminal_value = model.policy.predict_values(terminal_obs)[0]
            rewards[index : index + 1] += model.gamma * terminal_value.numpy()
            callback.update_locals({"terminal_obs": terminal_obs, "terminal_value": terminal_value})
        step = model._last_obs, actions, rewards, model._last_episode_starts
        if is_fast():
            _add(rollout_buffer, *step, value_array, log_prob_array, **masks)
        else:
            rollout_buffer.add(*step, values, log_probs, **masks)
        model._last_obs, model._last_episode_starts = new_obs, dones

    if is_fast():
        values = fast.last_values(new_obs)
        estimate_advantages(rollout_buffer, values.numpy().ravel(), dones)
    else:
        with torch.no_grad():
            values = model.policy.predict_values(obs_as_tensor(model._last_obs, model.device))
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
    if not is_masked:
        callback.update_locals({"n_steps": n_steps, "actions": actions, "values": values})
    callback.on_rollout_end()
    return True


def flatten_buffer(buffer: RolloutBuffer) -> None:
    """Give a full buffer the layout in which SB3's update leaves it."""
    state = np.random.get_state()
    next(buffer.get(1))
    np.random.set_state(state)


class _FastPolicy:
    """A policy's part in one rollout, with the rounding of a rollout without callbacks."""

    def __init__(self, model: Any, network: ActorCritic, n_rollout_steps: int) -> None:
        self._model, self._network, space = model, network, model.action_space
        self._steps_per_stream = steps_per_stream(n_rollout_steps)
        self._shape = (model.n_envs, *space.shape)
        limits = (space.low, space.high) if isinstance(space, spaces.Box) else ()
        self._bounds = [np.full(self._shape, each) for each in limits]
        self._policy, self._action_dist = model.policy, vars(model.policy.action_dist)
        # A stream remembers products with the filters, which a callback may change in place.
        extractor = network.extractor
        self._read_filters = extractor.filter_bytes if type(extractor) is Convolutions else bytes
        self._filters = b""

    def reset_noise(self, n_envs: int) -> None:
        self._network.resample_noise(n_envs)

    def act(
        self, step: int, obs_tensor: Observations, action_masks: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The actions, their values and their log-probabilities."""
        network, model = self._network, self._model
        features = self._features(model._last_obs, is_due=step % self._steps_per_stream == 0)
        masks = None if action_masks is None else action_masks.reshape(len(features), -1) != 0
        actions = network.act(features, masks)
        log_probs = network.distribution.log_probs(network.actor.trace(features), actions, masks)
        values = network.critic(features).copy()
        self._action_dist["distribution"] = _Deferred(self._policy, obs_tensor, masks)
        return actions.reshape(self._shape), values, log_probs

    def clip(self, actions: np.ndarray) -> np.ndarray:
        bounds = self._bounds
        return np.minimum(np.maximum(actions, bounds[0]), bounds[1]) if bounds else actions

    def last_values(self, observations: Observations) -> torch.Tensor:
        features = self._features(observations, is_due=False)
        return torch.from_numpy(self._network.critic(features).copy())

    def _features(self, observations: Observations, *, is_due: bool) -> np.ndarray:
        filters = self._read_filters()
        if is_due or filters != self._filters:
            self._stream, self._filters = self._network.extractor.stream(), filters
        return self._stream(observations)


class _Deferred:
    """The torch distribution that SB3's forward pass leaves in `action_dist`, made on first use."""

    def __init__(self, policy: Any, obs_tensor: Observations, masks: np.ndarray | None) -> None:
        self._policy, self._arguments = (
            policy,
            [obs_tensor] if masks is None else [obs_tensor, masks],
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)

    def __getitem__(self, index: int) -> Any:
        return self._make()[index]

    def __len__(self) -> int:
        return len(self._make())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._make().__reduce_ex__(protocol)

    def _make(self) -> Any:
        if "_made" not in vars(self):
            with torch.no_grad():
                self._made = self._policy.get_distribution(*self._arguments).distribution
        return self._made


def _clip(model: Any, actions: np.ndarray) -> np.ndarray:
    space = model.action_space
    if not isinstance(space, spaces.Box):
        return actions
    if model.policy.squash_output:
        return model.policy.unscale_action(actions)
    return np.clip(actions, space.low, space.high)


def _add(
    buffer: Any,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    episode_starts: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
    action_masks: np.ndarray | None = None,
) -> None:
    """`RolloutBuffer.add`, without its copies."""
    row = buffer.pos
    store_observations(buffer.observations, row, observations)
    buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
    buffer.rewards[row] = rewards
    buffer.episode_starts[row] = episode_starts
    buffer.values[row] = values.ravel()
    buffer.log_probs[row] = log_probs
    if action_masks is not None:
        buffer.action_masks[row] = action_masks.reshape(buffer.n_envs, -1)
    buffer.pos += 1
    buffer.full = buffer.pos == buffer.buffer_size

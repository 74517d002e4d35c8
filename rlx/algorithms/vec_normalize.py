"""The normaliser of a run: SB3's `VecNormalize`, made faster, and aware of reset steps."""

from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.kernels import doubles, floats
from rlx.envs.vec_env import ArrayStep, step_arrays_of
from rlx.envs.vector.base import Observation

_OWN_ATTRIBUTES = ("library", "_source", "_step_arrays_below")


class Normalizer(VecNormalize):
    """A VecNormalize with the same attributes as SB3's. A pickle or a copy of it is SB3's own.

    The reset steps of a batched simulator stay out of its statistics.
    """

    def __init__(self, venv: VecEnv, **settings: Any) -> None:
        super().__init__(venv, **settings)
        # rlx's C code, which a fast agent sets. It sums in float64, and so rounds unlike SB3.
        self.library: kernels.Library = None
        self._source = venv.unwrapped
        self._step_arrays_below = step_arrays_of(venv)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (VecNormalize,), self._as_stock().__getstate__()

    def save(self, save_path: str) -> None:
        self._as_stock().save(save_path)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        observations, rewards = self._update_and_normalize(observations, rewards, dones)
        for info in map(infos.__getitem__, dones.nonzero()[0].tolist()):
            if "terminal_observation" in info:
                info["terminal_observation"] = self.normalize_obs(info["terminal_observation"])
        return observations, rewards, dones, infos

    def step_arrays(self, actions: np.ndarray) -> ArrayStep:
        """Take a step as `step` does, but make no object for each copy."""
        observations, rewards, dones, cut_short, finals = self._step_arrays_below(actions)
        observations, rewards = self._update_and_normalize(observations, rewards, dones)
        if cut_short is not None:
            finals = self.normalize_obs(finals)
        return ArrayStep(observations, rewards, dones, cut_short, finals)

    def normalize_obs(self, obs: Observation) -> Observation:
        if self.library is None or not self.norm_obs:
            return super().normalize_obs(obs)
        if isinstance(self.obs_rms, dict):
            keys = self.norm_obs_keys or ()
            return {
                key: self._standardize(part, self.obs_rms[key]) if key in keys else np.array(part)
                for key, part in obs.items()
            }
        return self._standardize(obs, self.obs_rms)

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        if self.library is None or not self.norm_reward:
            return super().normalize_reward(reward)
        # Rewards are scaled, but not centred.
        return self._scale(reward, np.array([0.0, self.ret_rms.var]), self.clip_reward)

    def _as_stock(self) -> VecNormalize:
        stock = object.__new__(VecNormalize)
        vars(stock).update({key: x for key, x in vars(self).items() if key not in _OWN_ATTRIBUTES})
        return stock

    def _update_and_normalize(
        self, observations: Observation, rewards: np.ndarray, dones: np.ndarray
    ) -> tuple[Observation, np.ndarray]:
        self.old_obs, self.old_reward = observations, rewards
        if self.training:
            awaiting_reset = getattr(self._source, "awaiting_reset", None)
            if self.norm_obs and isinstance(self.obs_rms, dict):
                for key, statistics in self.obs_rms.items():
                    self._update(statistics, observations[key], awaiting_reset)
            elif self.norm_obs:
                self._update(self.obs_rms, observations, awaiting_reset)
            self.returns = self.returns * self.gamma + rewards
            self._update(self.ret_rms, self.returns, getattr(self._source, "just_reset", None))
        self.returns[dones] = 0
        return self.normalize_obs(observations), self.normalize_reward(rewards)

    def _update(self, statistics: Any, batch: np.ndarray, left_out: np.ndarray | None) -> None:
        """Add the rows of a batch to running statistics, except those that are `left_out`."""
        if left_out is not None:
            batch = np.delete(batch, left_out, axis=0)
        if self.library is None or type(statistics) is not RunningMeanStd:
            statistics.update(batch)
            return
        # The moments are a new array, since a callback may have kept the old ones.
        moments, rows = np.array([statistics.mean, statistics.var], float), len(batch)
        samples = np.ascontiguousarray(batch, float)
        self.library.update_moments(
            doubles(moments), statistics.count, doubles(samples), rows, samples.size // rows
        )
        statistics.mean, statistics.var = moments[0], moments[1]
        statistics.count += rows

    def _standardize(self, values: np.ndarray, statistics: RunningMeanStd) -> np.ndarray:
        moments = np.array([statistics.mean, statistics.var], float)
        shape = np.shape(values)
        if shape[len(shape) - moments.ndim + 1 :] != moments.shape[1:]:
            # Let NumPy broadcast the values, or refuse them, as it does under SB3.
            return self._normalize_obs(values, statistics).astype(np.float32)
        return self._scale(values, moments, self.clip_obs)

    def _scale(self, values: np.ndarray, moments: np.ndarray, limit: float) -> np.ndarray:
        batch, size = np.asarray(values, float, order="C"), moments.size // 2
        result, rows = np.empty(batch.shape, np.float32), batch.size // size
        self.library.standardize(
            doubles(moments),
            self.epsilon,
            limit,
            doubles(batch),
            rows,
            size,
            floats(result),
        )
        return result

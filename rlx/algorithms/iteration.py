"""The body of SB3's `learn` loop, one half at a time.

Between two iterations nothing is in flight, which is where a run can be saved exactly.
"""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm


class _Continue(BaseCallback):
    def _on_step(self) -> bool:
        return True

    def on_step(self) -> bool:
        return True

    def update_locals(self, locals_: dict[str, Any]) -> None:
        pass


class Iterations:
    """Steps an SB3 model as its `learn` would: collect a rollout, then update."""

    def __init__(self, model: BaseAlgorithm, total_timesteps: int) -> None:
        self._model: Any = model
        self._total_timesteps = total_timesteps
        self._collected = 0
        # With an observation in place SB3 leaves the environments alone, for a resume to replay.
        model._last_obs = np.empty(0)
        _, self._callback = model._setup_learn(total_timesteps, _Continue(), False)

    def start_episodes(self) -> None:
        model = self._model
        model._last_obs = model.env.reset()
        model._last_episode_starts = np.ones(model.n_envs, dtype=bool)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            model._last_original_obs = normalizer.get_original_obs()

    def collect(self) -> None:
        model = self._model
        if isinstance(model, OnPolicyAlgorithm):
            assert model.env is not None
            model.collect_rollouts(model.env, self._callback, model.rollout_buffer, model.n_steps)
            model._update_current_progress_remaining(model.num_timesteps, self._total_timesteps)
        else:
            self._collected = model.collect_rollouts(
                model.env,
                self._callback,
                model.train_freq,
                model.replay_buffer,
                action_noise=model.action_noise,
                learning_starts=model.learning_starts,
                log_interval=None,
            ).episode_timesteps

    def set_steps(self, steps: int) -> None:
        """Put the schedules at the whole run's step count, of which a rank sees only its share."""
        self._model.num_timesteps = steps
        self._model._update_current_progress_remaining(steps, self._total_timesteps)

    def update(self) -> None:
        model = self._model
        if isinstance(model, OnPolicyAlgorithm):
            model.train()
        elif model.num_timesteps > model.learning_starts:
            steps = model.gradient_steps if model.gradient_steps >= 0 else self._collected
            if steps > 0:
                model.train(batch_size=model.batch_size, gradient_steps=steps)


def non_finite_loss(model: BaseAlgorithm) -> str | None:
    """The name and value of a loss of the last update that was NaN or infinite."""
    for name, value in model.logger.name_to_value.items():
        if name.endswith("loss") and not math.isfinite(value):
            return f"{name} is {value}"
    return None

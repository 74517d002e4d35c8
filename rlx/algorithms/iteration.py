"""The body of SB3's `learn` loop, one half at a time.

Between two iterations nothing is in flight, which is where a run can be saved exactly.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rlx.algorithms.cpu.fallback import FastPathGuard
from rlx.algorithms.sb3.callbacks import Callbacks

_LOSSES = ["loss", "policy_loss", "policy_gradient_loss", "value_loss", "entropy_loss"]
_LOSSES += ["actor_loss", "critic_loss", "ent_coef_loss"]
_LOSS_KEYS = [f"train/{name}" for name in _LOSSES]


class _NoCallback(BaseCallback):
    def _on_step(self) -> bool:
        return True

    def on_step(self) -> bool:
        return True

    def update_locals(self, locals_: dict[str, Any]) -> None:
        pass


class _LoopEnded(BaseException):
    """Leaves a user's own `learn`. It is no Exception, which that code might catch."""


class Iterations:
    """Steps an SB3 model as its `learn` would: collect a rollout, then update.

    With `user_code` it also does the rest of `learn`: every event of the callbacks, and
    `dump_logs` at SB3's usual interval. `fresh` says that the run starts at step 0. A `guard`
    collects and updates in the model's place.
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        total_timesteps: int,
        *,
        user_code: bool = False,
        fresh: bool = False,
        guard: FastPathGuard | None = None,
    ) -> None:
        self._model: Any = model
        self._total_timesteps = total_timesteps
        self._collected = 0
        self.callbacks = Callbacks()
        self._learner: Any = guard or model
        if guard:
            self.callbacks.guard = guard
        _allow_minibatch_of_one(model)
        self._log_interval = _usual_log_interval(model) if user_code else None
        # With an observation in place SB3 leaves the environments alone, for a resume to replay.
        model._last_obs = np.empty(0)
        # A subclass may set itself up only when it is told that training starts anew.
        self._was_just_reset = user_code and fresh
        callback = self.callbacks if user_code else _NoCallback()
        _, self._callback = model._setup_learn(total_timesteps, callback, self._was_just_reset)

    def start_episodes(self) -> None:
        """Reset the environments, and have the model act on their first observations."""
        model = self._model
        if self._was_just_reset:
            self._was_just_reset = False
            return
        model._last_obs = model.env.reset()
        model._last_episode_starts = np.ones(model.n_envs, dtype=bool)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            model._last_original_obs = normalizer.get_original_obs()

    def start_callbacks(self, callbacks: Sequence[BaseCallback]) -> None:
        """Send the events with which `learn` begins."""
        self.callbacks.callbacks = list(callbacks)
        self.callbacks.init_callback(self._model)
        of_learn = {
            "self": self._model,
            "callback": self._callback,
            "total_timesteps": self._total_timesteps,
            "log_interval": self._log_interval,
            "tb_log_name": type(self._model).__name__,
            "reset_num_timesteps": self._model.num_timesteps == 0,
            "progress_bar": False,
            "iteration": 0,
        }
        self._callback.on_training_start(of_learn, self._model.learn.__globals__)

    def end_callbacks(self) -> None:
        """Send the event with which `learn` ends."""
        self._callback.on_training_end()

    def collect(self) -> bool:
        """Collect one rollout. False means that a callback has asked to stop."""
        model = self._model
        if isinstance(model, OnPolicyAlgorithm):
            assert model.env is not None
            buffer = model.rollout_buffer
            if not self._learner.collect_rollouts(model.env, self._callback, buffer, model.n_steps):
                return False
            model._update_current_progress_remaining(model.num_timesteps, self._total_timesteps)
            if self._log_interval:
                iteration = model.num_timesteps // (model.n_steps * model.n_envs)
                if iteration % self._log_interval == 0:
                    model.dump_logs(iteration)
            return True
        if isinstance(model, OffPolicyAlgorithm):
            assert model.env is not None and model.replay_buffer is not None
            rollout = self._learner.collect_rollouts(
                model.env,
                train_freq=model.train_freq,
                action_noise=model.action_noise,
                callback=self._callback,
                learning_starts=model.learning_starts,
                replay_buffer=model.replay_buffer,
                log_interval=self._log_interval,
            )
            self._collected = rollout.episode_timesteps
            return rollout.continue_training
        # ARS collects and updates in one method, and takes no notice of a callback's answer.
        model._update_current_progress_remaining(model.num_timesteps, self._total_timesteps)
        model._do_one_update(self._callback, None)
        if self._log_interval:
            model.dump_logs()
        return self.callbacks.stopped_by is None

    def set_steps(self, steps: int) -> None:
        """Put the schedules at the whole run's step count, of which a rank sees only a part."""
        self._model.num_timesteps = steps
        self._model._update_current_progress_remaining(steps, self._total_timesteps)

    def update(self) -> None:
        """Learn from the rollout that was just collected."""
        model = self._model
        if isinstance(model, OnPolicyAlgorithm):
            self._learner.train()
        elif isinstance(model, OffPolicyAlgorithm) and model.num_timesteps > model.learning_starts:
            steps = model.gradient_steps if model.gradient_steps >= 0 else self._collected
            if steps > 0:
                self._learner.train(batch_size=model.batch_size, gradient_steps=steps)

    def run_own_learn(self, before_rollout: Callable[[], bool]) -> bool:
        """Train through a subclass's own `learn`, for as long as `before_rollout` allows.

        Returns whether `learn` came to its own end.
        """
        model, total = self._model, self._total_timesteps
        name = "collect_rollouts" if hasattr(model, "collect_rollouts") else "_do_one_update"
        collect = getattr(type(model), name)

        def pause_and_collect(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if not before_rollout():
                raise _LoopEnded
            return collect(model, *arguments, **keywords)

        def already_set_up(model: Any, _: int, callback: Any = None, *rest: Any, **__: Any) -> Any:
            return total, model._init_callback(callback or self._callback)

        methods = {name: pause_and_collect, "_setup_learn": already_set_up}
        with _overriding(model, methods), contextlib.suppress(_LoopEnded):
            # Told that it starts anew, SB3 takes the budget for the whole run's, as rlx does.
            model.learn(total, callback=self._callback)
            return True
        return False


@contextlib.contextmanager
def _overriding(model: Any, methods: dict[str, Any]) -> Iterator[None]:
    # In a class, and not on the model itself, whose attributes all go into model.zip.
    own = type(model)
    model.__class__ = type(own.__name__, (own,), methods)
    try:
        yield
    finally:
        model.__class__ = own


def _allow_minibatch_of_one(model: Any) -> None:
    """Have MaskablePPO skip `normalize_advantage` for one sample, as PPO does: it gives NaN."""
    buffer = getattr(model, "rollout_buffer", None)
    if buffer is None or not hasattr(buffer, "action_masks"):
        return
    if (model.n_steps * model.n_envs - 1) % model.batch_size:
        return

    def get(batch_size: int | None = None) -> Iterator[Any]:
        for batch in type(buffer).get(buffer, batch_size):
            normalizes = model.normalize_advantage
            model.normalize_advantage = normalizes and len(batch.advantages) > 1
            try:
                yield batch
            finally:
                model.normalize_advantage = normalizes

    buffer.get = get


def _usual_log_interval(model: BaseAlgorithm) -> int:
    parameter = inspect.signature(model.learn).parameters.get("log_interval")
    return parameter.default if parameter and isinstance(parameter.default, int) else 1


def non_finite_loss(model: BaseAlgorithm) -> str | None:
    """The name and value of one of SB3's losses that was NaN or infinite in the last update."""
    logged = model.logger.name_to_value
    for key in filter(logged.__contains__, _LOSS_KEYS):
        value = logged[key]
        if isinstance(value, (float, np.floating)) and not math.isfinite(value):
            return f"{key} is {value}"
    return None

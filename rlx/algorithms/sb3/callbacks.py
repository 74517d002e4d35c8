"""The user's SB3 callbacks: building them from the configuration, and sending them events."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from stable_baselines3.common import callbacks as sb3_callbacks
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from rlx.config.secrets import revealed
from rlx.errors import InputError, suggest
from rlx.system.user_code import import_object

# The attributes that SB3's own callbacks change as they run. A checkpoint saves them.
_COUNTERS = ("n_calls", "num_timesteps")
_STOCK_STATE = {
    "CallbackList": (),
    "CheckpointCallback": (),
    "EventCallback": (),
    "EveryNTimesteps": ("last_time_trigger",),
    "LogEveryNTimesteps": ("last_time_trigger",),
    "ProgressBarCallback": (),
    "StopTrainingOnMaxEpisodes": ("n_episodes",),
    "StopTrainingOnNoModelImprovement": ("last_best_mean_reward", "no_improvement_evals"),
    "StopTrainingOnRewardThreshold": (),
}
# An EvalCallback also has an environment, whose state is lost.
_EVAL_CALLBACK_STATE = (
    "best_mean_reward",
    "last_mean_reward",
    "evaluations_results",
    "evaluations_timesteps",
    "evaluations_length",
    "evaluations_successes",
)
_EMPTY_EVENTS = {name: event for name, event in vars(BaseCallback).items() if "on_rollout" in name}


class Callbacks(CallbackList):
    """All of a run's callbacks.

    The start and the end of training reach them once, even if a subclass's `learn` repeats those.
    """

    def __init__(self, guard: contextlib.AbstractContextManager[object]) -> None:
        """Every event happens inside `guard`."""
        super().__init__([])
        self.guard = guard
        self.stopped_by: str | None = None  # the first callback that returned False
        self._has_started = self._has_ended = False

    def __getstate__(self) -> dict[str, Any]:
        # A callback's locals refer to this object, and a callback may be pickled with the model.
        return vars(self) | {"guard": contextlib.nullcontext()}

    def update_locals(self, locals_: dict[str, Any]) -> None:
        self.locals.update(locals_)
        for callback in self.callbacks:
            callback.update_locals(locals_)

    def _init_callback(self) -> None:
        if not self._has_started:
            with self.guard:
                super()._init_callback()

    def _on_training_start(self) -> None:
        if self._has_started:
            self.update_child_locals(self.locals)
        else:
            self._has_started = True
            with self.guard:
                super()._on_training_start()

    def _on_rollout_start(self) -> None:
        for callback in self.callbacks:
            if _handles(callback, "on_rollout_start", "_on_rollout_start"):
                with self.guard:
                    callback.on_rollout_start()

    def _on_rollout_end(self) -> None:
        for callback in self.callbacks:
            if _handles(callback, "on_rollout_end", "_on_rollout_end"):
                with self.guard:
                    callback.on_rollout_end()

    def _on_step(self) -> bool:
        for callback in self.callbacks:
            with self.guard:
                answer: Any = callback.on_step()
            if answer is None:
                raise InputError(
                    f"{name_of(callback)} returned None from _on_step, which SB3 takes for a "
                    "request to stop. Have it return True to go on."
                )
            if not answer:
                self.stopped_by = self.stopped_by or name_of(callback)
        return self.stopped_by is None

    def _on_training_end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            with self.guard:
                super()._on_training_end()


def build_callbacks(
    configured: dict[str, dict[str, Any]], given: Sequence[object]
) -> list[BaseCallback]:
    """Return the callbacks of the configuration, followed by those given from Python."""
    built = {
        f"callbacks.{name}": _instantiate(revealed(keys, f"callbacks.{name}"), f"callbacks.{name}")
        for name, keys in configured.items()
    }
    built |= {f"callbacks[{number}]": value for number, value in enumerate(given)}
    return [_as_callback(value, key) for key, value in built.items()]


def name_of(callback: BaseCallback) -> str:
    """Return the name of a callback's class, or of the function that it wraps."""
    inner = callback.callback if type(callback) is ConvertCallback else callback
    return getattr(inner, "__name__", type(inner).__name__)


def with_children(callbacks: Sequence[BaseCallback]) -> Iterator[BaseCallback]:
    """Yield each callback, followed by the callbacks that it triggers."""
    for callback in callbacks:
        yield callback
        if type(callback) is not sb3_callbacks.LogEveryNTimesteps:
            children = [getattr(callback, n, None) for n in ("callback", "callback_on_new_best")]
            children += callback.callbacks if isinstance(callback, CallbackList) else []
            yield from with_children([c for c in children if isinstance(c, BaseCallback)])


class _AddedNormalizer(VecNormalize):
    """A VecNormalize that rlx has put around the environment of an EvalCallback."""


def normalize_evaluations(callbacks: Sequence[BaseCallback], training_env: VecEnv) -> None:
    """Give each EvalCallback a normaliser like training's, if its environment has none.

    The user need not know that the recipe normalises. SB3 copies the statistics itself.
    """
    for callback in with_children(callbacks):
        if not isinstance(callback, sb3_callbacks.EvalCallback):
            continue
        own = unwrap_vec_normalize(callback.eval_env)
        was_added = isinstance(own, _AddedNormalizer)  # by an earlier run in this process
        if was_added or (unwrap_vec_normalize(training_env) and not own):
            env = callback.eval_env
            while isinstance(env, _AddedNormalizer | VecTransposeImage):
                env = env.venv
            callback.eval_env = _wrapped_like(training_env, env)


def _wrapped_like(training_env: VecEnv, env: VecEnv) -> VecEnv:
    """Put training's vector wrappers around `env`. SB3 expects them in the same order."""
    if isinstance(training_env, VecTransposeImage):
        return VecTransposeImage(_wrapped_like(training_env.venv, env))
    if not isinstance(training_env, VecNormalize):
        return env
    return _AddedNormalizer(
        _wrapped_like(training_env.venv, env),
        training=False,
        norm_obs=training_env.norm_obs,
        norm_reward=False,
        clip_obs=training_env.clip_obs,
        epsilon=training_env.epsilon,
        norm_obs_keys=training_env.norm_obs_keys,
    )


def known_attributes(callback: BaseCallback) -> list[str]:
    """Return the attributes that SB3's own classes give a callback, and change as it runs."""
    stock = [cls.__name__ for cls in type(callback).__mro__ if _is_stock(cls)]
    names = [*_COUNTERS, *(name for cls in stock for name in _STOCK_STATE.get(cls, ()))]
    return [*names, *(_EVAL_CALLBACK_STATE if "EvalCallback" in stock else ())]


def is_fully_known(callback: BaseCallback) -> bool:
    """Return whether `known_attributes` are all the state that a callback has."""
    return _is_stock(type(callback)) and type(callback).__name__ in _STOCK_STATE


def _handles(callback: BaseCallback, public: str, private: str) -> bool:
    """Return whether the callback has code for an event. If not, the model needs no check."""
    return not (
        getattr(getattr(callback, private), "__func__", None) is _EMPTY_EVENTS[private]
        and getattr(getattr(callback, public), "__func__", None) is _EMPTY_EVENTS[public]
    )


def _is_stock(cls: type) -> bool:
    return cls.__module__ == sb3_callbacks.__name__


def _as_callback(value: Any, key: str) -> BaseCallback:
    if isinstance(value, BaseCallback):
        return value
    if isinstance(value, type) and issubclass(value, BaseCallback):
        raise InputError(f"{key} is a class. Pass an instance of it: {value.__name__}().")
    if callable(value) and not isinstance(value, type):
        return ConvertCallback(value)
    raise InputError(f"{key} is {value!r}, and no callback. Derive it from SB3's BaseCallback.")


def _instantiate(value: Any, key: str) -> Any:
    """Build a `_target_` as Hydra would, but leave the traceback of user code unwrapped."""
    if isinstance(value, list):
        return [_instantiate(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    keywords = {name: _instantiate(item, f"{key}.{name}") for name, item in value.items()}
    if "_target_" not in keywords:
        return keywords
    path, arguments = keywords.pop("_target_"), keywords.pop("_args_", [])
    target = import_object(str(path), f"{key}._target_", sb3_callbacks.__name__)
    if keywords.pop("_partial_", False):
        return functools.partial(target, *arguments, **keywords)
    if inspect.isabstract(target):
        missing = ", ".join(sorted(target.__abstractmethods__))
        raise InputError(f"{key}: {path} lacks {missing}. Define it; _on_step may return True.")
    try:
        inspect.signature(target).bind(*arguments, **keywords)
    except TypeError as error:
        known = list(inspect.signature(target).parameters) if callable(target) else []
        hint = "".join(suggest(name, known) for name in keywords if name not in known)
        raise InputError(
            f"{key}: the arguments do not fit {path}: {error}.{hint} "
            f"It takes {', '.join(f'{key}.{name}' for name in known) or 'none'}."
        ) from None
    return target(*arguments, **keywords)

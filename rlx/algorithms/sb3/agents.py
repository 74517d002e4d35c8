"""Agents that run SB3's algorithms: the body of SB3's `learn` loop, split in two.

rlx does not call `learn`, because SB3 draws gSDE noise before its first callback and resets the
action noise on entry. No callback therefore sits at a point from which a resume is exact.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq

from rlx.agents.prioritized_replay import PrioritizedReplayBuffer, train_by_priority
from rlx.agents.rainbow import Rainbow
from rlx.algorithms.action_scale import ActionScale
from rlx.algorithms.agent import Agent
from rlx.algorithms.host_memory import HOST, copy_to
from rlx.algorithms.reset_steps import ResetSteps
from rlx.algorithms.rng import rng_state
from rlx.algorithms.sb3 import prioritized_dqn
from rlx.algorithms.sb3.recurrent_masks import masking_rollouts, masking_updates, uses_masks
from rlx.algorithms.sb3.weights import overriding_methods
from rlx.distributed import gradients

# The attributes that make up `state_dict`: first the model's, then the normaliser's.
_COUNTERS = (
    (
        "num_timesteps",
        "_n_updates",
        "_n_calls",
        "_episode_num",
        "_current_progress_remaining",
        "exploration_rate",
    ),
    ("obs_rms", "ret_rms"),
)
_EPISODES = (
    (
        "_last_obs",
        "_last_original_obs",
        "_last_episode_starts",
        "_last_lstm_states",
        "action_noise",
        "ep_info_buffer",
        "ep_success_buffer",
    ),
    ("returns", "old_obs", "old_reward"),
)

T = TypeVar("T")


class _ModelAttribute(Generic[T]):
    """An attribute of an agent that is stored on its model, under SB3's private name."""

    def __init__(self, private_name: str) -> None:
        self._name = private_name

    def __get__(self, agent: Agent, owner: type | None = None) -> T:
        return getattr(agent.model, self._name)

    def __set__(self, agent: Agent, value: T) -> None:
        setattr(agent.model, self._name, value)


class _NoCallback(BaseCallback):
    """The callback of a run that has none. It is cheaper than SB3's own."""

    def _on_step(self) -> bool:
        return True

    def on_step(self) -> bool:
        return True

    def update_locals(self, locals_: dict[str, Any]) -> None:
        pass


class _TrainingEnded(BaseException):
    """Leaves a subclass's own `learn`. It is no Exception, because user code might catch that."""


class SB3Agent(Agent):
    """What all of SB3's algorithms have in common."""

    last_obs = _ModelAttribute[Any]("_last_obs")
    last_original_obs = _ModelAttribute[Any]("_last_original_obs")  # before normalisation
    last_episode_starts = _ModelAttribute[np.ndarray]("_last_episode_starts")
    last_lstm_states = _ModelAttribute[Any]("_last_lstm_states")  # of a recurrent policy
    n_updates = _ModelAttribute[int]("_n_updates")
    progress_remaining = _ModelAttribute[float]("_current_progress_remaining")  # from 1 to 0

    # The model's method with which each iteration of SB3's `learn` begins.
    rollout_method = "collect_rollouts"
    reset_steps: ResetSteps | None = None  # set for a batched simulator

    @property
    def has_updated(self) -> bool:
        return self.n_updates > 0

    def set_up(
        self,
        total_timesteps: int,
        callback: BaseCallback | None = None,
        *,
        is_new_run: bool = False,
    ) -> None:
        self.total_timesteps = total_timesteps
        self.has_user_code = callback is not None
        # Only user code can tell whether SB3's own logs are dumped.
        self.log_interval = _default_log_interval(self.model) if self.has_user_code else None
        # With an observation in place SB3 does not reset the environments, which a resume replays.
        self.last_obs = np.empty(0)
        # A subclass may set itself up only when it is told that training starts anew. SB3 then
        # resets the environments, and the first `reset_episodes` must not do so again.
        self._was_just_reset = self.has_user_code and is_new_run
        _, self.callback = self.model._setup_learn(
            total_timesteps, callback or _NoCallback(), self._was_just_reset
        )

    def reset_episodes(self) -> None:
        if self._was_just_reset:
            self._was_just_reset = False
            return
        assert self.model.env is not None
        self.last_obs = self.model.env.reset()
        self.last_episode_starts = np.ones(self.model.n_envs, dtype=bool)
        if self.normalizer is not None:
            self.last_original_obs = self.normalizer.get_original_obs()

    def set_global_step(self, global_step: int) -> None:
        self.model.num_timesteps = global_step
        self.update_progress()

    def update_progress(self) -> None:
        """Recompute `progress_remaining` from the model's step count."""
        model = self.model
        model._update_current_progress_remaining(model.num_timesteps, self.total_timesteps)

    def update_learning_rate(self, *optimizers: torch.optim.Optimizer) -> None:
        """Give the optimisers the scheduled learning rate, and log it."""
        self.model._update_learning_rate(list(optimizers))

    def record_episodes(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        """Add the episodes that have just ended to SB3's `ep_info_buffer`."""
        self.model._update_info_buffer(infos, dones)

    def state_dict(self) -> dict[str, Any]:
        return {
            "counters": self._copy_attributes(_COUNTERS),  # the same on all ranks
            "episodes": self._copy_attributes(_EPISODES),
            "rng": rng_state(self.model),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the counters, and the episodes under way if `state` has them."""
        for part in filter(None, [state["counters"], state.get("episodes")]):
            for owner, key in (self.model, "model"), (self.normalizer, "normalizer"):
                for name, value in copy.deepcopy(part[key]).items():
                    setattr(owner, name, value)

    def move_episodes_to_device(self) -> None:
        """Move an LSTM's state to the model's device. `load_state_dict` must work without a GPU."""
        attributes = vars(self.model)
        if "_last_lstm_states" in attributes:
            states = attributes["_last_lstm_states"]
            attributes["_last_lstm_states"] = copy_to(self.model.device, states)

    def start_callbacks(self) -> None:
        """Send the event with which SB3's `learn` begins, with the locals that it would have."""
        locals_of_learn = {
            "self": self.model,
            "callback": self.callback,
            "total_timesteps": self.total_timesteps,
            "log_interval": self.log_interval,
            "tb_log_name": type(self.model).__name__,
            "reset_num_timesteps": self.model.num_timesteps == 0,
            "progress_bar": False,
            "iteration": 0,
        }
        self.callback.on_training_start(locals_of_learn, self.model.learn.__globals__)

    def run_own_learn(self, before_rollout: Callable[[], bool]) -> bool:
        """Train through a subclass's own `learn`, for as long as `before_rollout` returns True.

        Return True if `learn` came to its own end.
        """
        model: Any = self.model
        collect = getattr(model, self.rollout_method)

        def pause_and_collect(*arguments: Any, **keywords: Any) -> Any:
            if not before_rollout():
                raise _TrainingEnded
            result = collect(*arguments, **keywords)
            self._end_rollout()
            return result

        def already_set_up(_total: int, callback: Any = None, *_: Any, **__: Any) -> Any:
            return self.total_timesteps, model._init_callback(callback or self.callback)

        methods = {self.rollout_method: pause_and_collect, "_setup_learn": already_set_up}
        with overriding_methods(model, **methods), contextlib.suppress(_TrainingEnded):
            # Told that it starts anew, SB3 takes the budget as that of the whole run, as rlx does.
            model.learn(self.total_timesteps, callback=self.callback)
            return True
        return False

    def _end_rollout(self) -> None:
        if self.reset_steps:
            self.reset_steps.overwrite()

    def _copy_attributes(self, names: tuple[tuple[str, ...], tuple[str, ...]]) -> dict[str, Any]:
        def pick(owner: object, wanted: tuple[str, ...]) -> dict[str, Any]:
            attributes = vars(owner) if owner is not None else {}
            return {name: attributes[name] for name in wanted if name in attributes}

        found = {"model": pick(self.model, names[0]), "normalizer": pick(self.normalizer, names[1])}
        return copy_to(HOST, found)


class OnPolicyAgent(SB3Agent):
    """The adapter for A2C, PPO and the other algorithms that learn from one rollout at a time."""

    model: OnPolicyAlgorithm
    action_scale: ActionScale | None = None  # set under `normalize.actions`
    # Makes the context of each update. A run that starts from demonstrations sets it.
    around_update: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def set_up(
        self,
        total_timesteps: int,
        callback: BaseCallback | None = None,
        *,
        is_new_run: bool = False,
    ) -> None:
        _allow_minibatch_of_one(self.model)
        _allow_recurrent_switches(self.model)
        super().set_up(total_timesteps, callback, is_new_run=is_new_run)

    def collect(self) -> bool:
        model = self.model
        if not self.fill_rollout_buffer():
            return False
        self._end_rollout()
        self.update_progress()
        if self.log_interval:
            iteration = model.num_timesteps // (model.n_steps * model.n_envs)
            if iteration % self.log_interval == 0:
                model.dump_logs(iteration)
        return True

    def fill_rollout_buffer(self) -> bool:
        """Take `n_steps` in each environment. Return False if a callback has asked to stop."""
        model, env = self.model, self.model.env
        assert env is not None
        with self._masking(masking_rollouts):
            return model.collect_rollouts(env, self.callback, model.rollout_buffer, model.n_steps)

    def update(self) -> None:
        with self.around_update(), self._learning():
            self.train()

    def train(self) -> None:
        """Take the gradient steps on the rollout buffer."""
        with self._masking(masking_updates):
            if self.group.size == 1:
                self.model.train()
            else:
                gradients.train_synchronously(self.model, self.group)

    def compute_gradient(self) -> torch.Tensor:
        """Return the flat gradient of an update without applying it, for a parameter server."""
        found: list[torch.Tensor] = []
        with self._learning(), gradients.intercepting(self.model, found.append):
            self.model.train()
        return found[0]

    def apply_gradient(self, gradient: torch.Tensor) -> None:
        """Make one update with what `compute_gradient` returned, or a mean of several such."""
        self.update_learning_rate(self.policy.optimizer)
        with self._learning():
            self.step_with(gradient)
        self.n_updates += 1

    def step_with(self, gradient: torch.Tensor) -> None:
        """Clip a flat gradient, and take the optimiser's step with it."""
        gradients.apply_gradient(self.model, gradient, self.model.max_grad_norm)

    def run_own_learn(self, before_rollout: Callable[[], bool]) -> bool:
        collect, train = self.model.collect_rollouts, self.model.train

        def masked_collect(*arguments: Any, **keywords: Any) -> bool:
            with masking_rollouts(self.model):
                return collect(*arguments, **keywords)

        def adapted_train(*arguments: Any, **keywords: Any) -> None:
            with self._learning(), self._masking(masking_updates):
                train(*arguments, **keywords)

        methods: dict[str, Any] = {"train": adapted_train} if self.action_scale else {}
        if uses_masks(self.model):
            methods = {"collect_rollouts": masked_collect, "train": adapted_train}
        with overriding_methods(self.model, **methods):
            return super().run_own_learn(before_rollout)

    def _masking(
        self, context: Callable[[Any], contextlib.AbstractContextManager[None]]
    ) -> contextlib.AbstractContextManager[None]:
        return context(self.model) if uses_masks(self.model) else contextlib.nullcontext()

    def _learning(self) -> contextlib.AbstractContextManager[None]:
        return self.action_scale.in_unit_range() if self.action_scale else contextlib.nullcontext()


class OffPolicyAgent(SB3Agent):
    """The adapter for DQN, SAC and the other algorithms that learn from a replay buffer."""

    model: OffPolicyAlgorithm

    n_episodes = _ModelAttribute[int]("_episode_num")

    def collect(self) -> bool:
        self._collected_steps, should_continue = self.collect_transitions()
        self._end_rollout()
        return should_continue

    def collect_transitions(self) -> tuple[int, bool]:
        """Add `train_freq` steps or episodes to the replay buffer.

        Return the number of steps taken, and False if a callback has asked to stop.
        """
        model = self.model
        assert model.env is not None and model.replay_buffer is not None
        assert isinstance(model.train_freq, TrainFreq)
        rollout = model.collect_rollouts(
            model.env,
            train_freq=model.train_freq,
            action_noise=model.action_noise,
            callback=self.callback,
            learning_starts=model.learning_starts,
            replay_buffer=model.replay_buffer,
            log_interval=self.log_interval,
        )
        return rollout.episode_timesteps, rollout.continue_training

    def update(self) -> None:
        model = self.model
        if model.num_timesteps <= model.learning_starts:
            return
        # SB3's -1 means as many gradient steps as environment steps.
        steps = model.gradient_steps if model.gradient_steps >= 0 else self._collected_steps
        if steps > 0:
            self.train(gradient_steps=steps, batch_size=model.batch_size)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Take gradient steps on minibatches from the replay buffer."""
        model = self.model
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer) and not isinstance(
            model, Rainbow
        ):
            losses = functools.partial(prioritized_dqn.losses_and_errors, model)
            train_by_priority(model, losses, gradient_steps, batch_size)
        else:
            model.train(gradient_steps=gradient_steps, batch_size=batch_size)

    def before_optimizer_step(
        self, optimizer: torch.optim.Optimizer, hook: Callable[[], None]
    ) -> None:
        """Call `hook` before each step of an optimiser, when its gradients are clipped already."""
        optimizer.register_step_pre_hook(lambda *_: hook())

    # The parts of SB3's rollout, for a fast path that has its own loop.

    def sample_action(self, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions to take and to store, from (learning_starts, action_noise, n_envs)."""
        return self.model._sample_action(*arguments)

    def store_transition(self, *transition: Any) -> None:
        """Store (replay_buffer, actions, new_obs, rewards, dones, infos), and move `last_obs`."""
        self.model._store_transition(*transition)

    def end_step(self) -> None:
        """Do what follows each step, such as DQN's target update and its exploration schedule."""
        model = self.model
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._on_step()


class ARSAgent(SB3Agent):
    """The adapter for Augmented Random Search, which collects and updates in one method."""

    rollout_method = "_do_one_update"

    def collect(self) -> bool:
        model: Any = self.model
        self.update_progress()
        model._do_one_update(self.callback, None)
        if self.log_interval:
            model.dump_logs()
        # ARS ignores what a callback returns.
        return getattr(self.callback, "stopped_by", None) is None

    def update(self) -> None:
        """Do nothing: `collect` has made the update."""


def adapter_for(model: BaseAlgorithm) -> type[SB3Agent]:
    """Return the class of agent that trains a model with SB3's own methods."""
    if isinstance(model, OnPolicyAlgorithm):
        return OnPolicyAgent
    return OffPolicyAgent if isinstance(model, OffPolicyAlgorithm) else ARSAgent


def _allow_minibatch_of_one(model: Any) -> None:
    """Make sb3-contrib's PPOs skip `normalize_advantage` for one sample: it gives NaN."""
    buffer = model.rollout_buffer
    is_from_contrib = hasattr(buffer, "action_masks") or hasattr(buffer, "hidden_state_shape")
    if not is_from_contrib or (model.n_steps * model.n_envs - 1) % model.batch_size:
        return

    def get(batch_size: int | None = None) -> Iterator[Any]:
        for batch in type(buffer).get(buffer, batch_size):
            normalize = model.normalize_advantage
            model.normalize_advantage = normalize and len(batch.advantages) > 1
            try:
                yield batch
            finally:
                model.normalize_advantage = normalize

    buffer.get = get


def _allow_recurrent_switches(model: Any) -> None:
    """Make RecurrentPPO store binary actions as floats, since its `train` fails on bytes."""
    buffer, space = model.rollout_buffer, model.action_space
    if hasattr(buffer, "hidden_state_shape") and isinstance(space, spaces.MultiBinary):
        buffer.action_space = spaces.Box(0, 1, space.shape)


def _default_log_interval(model: BaseAlgorithm) -> int:
    parameter = inspect.signature(model.learn).parameters.get("log_interval")
    return parameter.default if parameter and isinstance(parameter.default, int) else 1

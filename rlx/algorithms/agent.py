"""The interface between the trainer and a learning algorithm."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize

from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup


class Agent(ABC):
    """A learning algorithm, which the trainer steps with `collect` and then `update`.

    One `collect` and one `update` make an iteration. Between two iterations nothing is in
    flight, so `state_dict` is enough to resume exactly.

    The networks and hyperparameters live in `model`. That is always an object of SB3's own class
    or of the user's subclass, so callbacks and model.zip never depend on which agent drives it.
    """

    def __init__(self, model: BaseAlgorithm, group: ProcessGroup = SINGLE_PROCESS) -> None:
        """`group` holds the ranks whose gradients are averaged in each update."""
        self.model = model
        self.group = group

    @property
    def policy(self) -> BasePolicy:
        """The policy network."""
        return self.model.policy

    @property
    def normalizer(self) -> VecNormalize | None:
        """The running statistics of observations and rewards, if the run normalises them."""
        return self.model.get_vec_normalize_env()

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        """The replay buffer of an off-policy algorithm."""
        return getattr(self.model, "replay_buffer", None)

    @property
    @abstractmethod
    def has_updated(self) -> bool:
        """Whether the model has taken a gradient step."""

    @abstractmethod
    def set_up(
        self,
        total_timesteps: int,
        callback: BaseCallback | None = None,
        *,
        is_new_run: bool = False,
    ) -> None:
        """Prepare to train for `total_timesteps`. A run with user code passes a `callback`."""

    @abstractmethod
    def reset_episodes(self) -> None:
        """Reset the environments, and act on their first observations next."""

    @abstractmethod
    def collect(self) -> bool:
        """Collect one rollout. Return False if a callback has asked to stop."""

    @abstractmethod
    def update(self) -> None:
        """Learn from the experience collected so far."""

    @abstractmethod
    def set_global_step(self, global_step: int) -> None:
        """Move the schedules to the step count of the whole run, of which a rank sees a part."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return a copy of all state except the weights and the replay buffer."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, except the random generators."""

    # The rest matters only to a fast path. It computes what SB3 would, so it has to notice when
    # a callback changes the model in a way that it does not follow, and then fall back to SB3.

    fallback_reason: str | None = None  # what a callback changed

    def uses_fast_path(self) -> bool:
        """Return whether the next update takes the fast path."""
        return False

    def fall_back(self, reason: str) -> None:  # noqa: B027
        """Train with SB3's own methods from now on, because a callback has changed `reason`."""

    def running_callbacks(self) -> contextlib.AbstractContextManager[object]:
        """Return the reusable context inside which all code of callbacks runs."""
        return contextlib.nullcontext()

    def accept_model(self) -> None:  # noqa: B027
        """Treat the model as unchanged, after rlx itself has loaded state into it."""

    def end_training(self) -> None:  # noqa: B027
        """Leave the model as SB3's last update would, for the callbacks' last event."""

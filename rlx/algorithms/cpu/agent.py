"""The base class of the fast agents, which fall back to SB3 when a callback changes the model."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from rlx.algorithms.cpu.networks.convolutions import CnnExtractor, ContiguousWeights
from rlx.algorithms.cpu.networks.extractors import Extractor, TorchExtractor
from rlx.algorithms.cpu.networks.parameters import FlatOptimizer
from rlx.algorithms.cpu.networks.policies import Network
from rlx.algorithms.cpu.watch import ModelWatch
from rlx.algorithms.sb3.agents import SB3Agent

log = logging.getLogger(__name__)


class FastAgent(SB3Agent):
    """An agent that computes what SB3 would, with its own rollout and update.

    The model is an ordinary SB3 object, and the agent's networks share their weights with it. A
    callback can still change the model in ways that the networks do not see, by adding a layer or
    a hook for example. So in a run with callbacks, the agent checks the model before each action
    and each update. From the first such change on, it calls the SB3 adapter's methods instead.
    """

    # Each algorithm sets these two in its constructor.
    networks: list[Network]  # including the target networks
    optimizers: list[FlatOptimizer]

    has_callbacks = False  # True once `running_callbacks` has been called
    _callbacks_have_run = False  # since the last check of the model

    @staticmethod
    def unsupported_option(extractor: type[Extractor], options: Mapping[str, Any]) -> str | None:
        """Name what this agent does not cover in a policy with these `policy_kwargs`, if anything.

        `acceleration.py` checks the limits that all fast agents have.
        """
        return None

    def running_callbacks(self) -> contextlib.AbstractContextManager[object]:
        self.has_callbacks = True
        self.accept_model()
        return _CallbackContext(self)

    def accept_model(self) -> None:
        if self.has_callbacks and self.fallback_reason is None:
            for optimizer in self.optimizers:
                optimizer.hide_unused_state()
            self._restart_watch()

    def acts_on_fast_path(self) -> bool:
        """Return whether the next action takes the fast path. Fall back first if it cannot."""
        if self._callbacks_have_run and self.fallback_reason is None:
            self._callbacks_have_run = False
            if change := self._watch.find_acting_change():
                self.fall_back(change)
        return self.fallback_reason is None

    def uses_fast_path(self) -> bool:
        if self.acts_on_fast_path() and self.has_callbacks:
            if change := self._watch.find_update_change():
                self.fall_back(change)
            elif not all(optimizer.has_equal_step_counts() for optimizer in self.optimizers):
                self.fall_back("an optimiser's count of steps")
        return self.fallback_reason is None

    def fall_back(self, reason: str) -> None:
        if self.fallback_reason is not None:
            return
        log.info("Updates now run on stock SB3: a callback has changed %s.", reason)
        self.fallback_reason = reason
        for optimizer in self.optimizers:
            optimizer.release()
        if self._has_reordered_weights:  # Give SB3 the memory order that it had built.
            for parameter in self.policy.parameters():
                if not parameter.is_contiguous():
                    parameter.data = parameter.data.contiguous()
                    parameter.grad = None if parameter.grad is None else parameter.grad.contiguous()

    def end_training(self) -> None:
        if self.has_callbacks and self.fallback_reason is None and self.has_updated:
            self.policy.set_training_mode(True)

    def begin_rollout(self) -> None:
        """Put the policy in evaluation mode, as SB3 does before a rollout."""
        # This visits every layer, so it is skipped where it would change nothing.
        if self.policy.training or self.networks[0].extractor.depends_on_mode:
            self.policy.set_training_mode(False)

    def begin_update(self) -> None:
        """Set the training mode and the learning rate, as SB3 does before an update."""
        if self.networks[0].extractor.depends_on_mode:
            self.policy.set_training_mode(True)
        self.update_learning_rate(*[optimizer.torch_optimizer for optimizer in self.optimizers])
        if self.has_callbacks:
            for optimizer in self.optimizers:
                optimizer.grads_may_be_detached = True

    def end_update(self, metrics: dict[str, float]) -> None:
        """Log an update's metrics under SB3's keys."""
        logger = self.model.logger
        for name, value in metrics.items():
            logger.record(f"train/{name}", value)
        logger.record("train/n_updates", self.n_updates, exclude="tensorboard")
        # An optimiser's first step creates its state. The watch must not blame a callback for it.
        if self.has_callbacks and self._optimizer_state_sizes() != self._watched_state_sizes:
            self._restart_watch()

    @property
    def _has_reordered_weights(self) -> bool:
        return isinstance(self.networks[0].extractor, CnnExtractor)

    def _optimizer_state_sizes(self) -> list[int]:
        return [len(optimizer.torch_optimizer.state) for optimizer in self.optimizers]

    def _restart_watch(self) -> None:
        """Watch for changes from the model as it is now."""
        run_by_torch: list[nn.Module] = []
        if isinstance(self.networks[0].extractor, TorchExtractor):
            for module in self.policy.modules():
                if (extractor := getattr(module, "features_extractor", None)) is not None:
                    run_by_torch += extractor.modules()
        self._watch = ModelWatch(self.model, run_by_torch)
        self._watched_state_sizes = self._optimizer_state_sizes()


class _CallbackContext:
    """Surrounds each event of the callbacks, and tells the agent to check the model afterwards."""

    def __init__(self, agent: FastAgent) -> None:
        self._agent = agent
        self._contiguous_weights = None
        if agent._has_reordered_weights:
            self._contiguous_weights = ContiguousWeights([net.flat for net in agent.networks])

    def __enter__(self) -> None:
        if self._agent.fallback_reason is not None:
            self._contiguous_weights = None  # Falling back has made the weights contiguous.
        if self._contiguous_weights is not None:
            self._contiguous_weights.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._contiguous_weights is not None:
            self._contiguous_weights.__exit__(*error)
        self._agent._callbacks_have_run = True

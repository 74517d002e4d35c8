"""The fast paths in a run with callbacks, which must not be able to tell them from SB3."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.old.a2c import FastA2C
from rlx.algorithms.cpu.old.callback_rollout import collect_with_callbacks, flatten_buffer
from rlx.algorithms.cpu.old.networks.convolutions import Convolutions, UsualLayout
from rlx.algorithms.cpu.old.networks.extractors import Autograd, Network
from rlx.algorithms.cpu.old.networks.optimizer import FlatOptimizer
from rlx.algorithms.cpu.old.on_policy import FastOnPolicy
from rlx.algorithms.cpu.old.watch import ModelWatch

log = logging.getLogger(__name__)


class FastPathGuard:
    """Trains a model on the fast paths until a callback changes something that they do not follow.

    The model becomes an object of SB3's own class, which is all that callbacks ever see. The fast
    methods run on a twin that shares its attributes. Before each action and each update the guard
    checks the model, and from the first change on it leaves everything to the model's own methods.
    Enter the guard as a context around each of the callbacks' events.
    """

    def __init__(self, model: Any, stock: type[BaseAlgorithm]) -> None:
        self._model, self._fast_class = model, type(model)
        self._is_on_policy = isinstance(model, FastOnPolicy)
        self._is_a2c = isinstance(model, FastA2C)
        name = "_network" if self._is_on_policy else "_networks"
        networks = vars(model).pop(name)
        vars(model.policy).pop("set_training_mode", None)
        model.__class__ = stock
        members = {name: networks} if self._is_on_policy else self._off_policy_members(networks)
        self._twin: Any = object.__new__(type(stock.__name__, (self._fast_class,), members))
        self._twin.__dict__ = vars(model)

        parts = [networks] if self._is_on_policy else networks
        owned = [getattr(each, "optimizer", each) for each in parts]
        self._optimizers = [each for each in owned if isinstance(each, FlatOptimizer)]
        self._extractor = next(each for each in parts if isinstance(each, Network)).extractor
        self._layout: contextlib.AbstractContextManager[object] | None = None
        if isinstance(self._extractor, Convolutions):
            self._layout = UsualLayout([each.flat for each in parts if hasattr(each, "flat")])
        self.is_fast = True
        self.change: str | None = None  # what made it leave the fast paths
        self._may_have_changed = False
        self.accept_model()

    def __enter__(self) -> None:
        self._entered = self._layout
        if self._entered is not None:
            self._entered.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._entered is not None:
            self._entered.__exit__(*error)
        self._may_have_changed = True

    def accept_model(self) -> None:
        """Watch for changes from the model as it is now, after rlx itself has loaded into it."""
        if not self.is_fast:
            return
        for optimizer in self._optimizers:
            optimizer.hide_if_unused()
        self._watch_anew()

    def can_act(self) -> bool:
        """Whether the fast paths still act as the model would. If not, they are left for good."""
        if self._may_have_changed and self.is_fast:
            self._may_have_changed = False
            if change := self._watch.acting_change():
                self.leave(change)
        return self.is_fast

    def can_update(self) -> bool:
        """Whether the fast paths still act and learn as the model would."""
        if self.can_act() and (change := self._watch.update_change()):
            self.leave(change)
        if self.is_fast and not all(each.counts_steps_alike() for each in self._optimizers):
            self.leave("an optimiser's count of steps")
        return self.is_fast

    def leave(self, change: str) -> None:
        """Train on stock SB3 from here on, because a callback has changed what `change` names."""
        if not self.is_fast:
            return
        log.info("Updates now run on stock SB3: a callback has changed %s.", change)
        self.is_fast, self.change, self._layout = False, change, None
        for optimizer in self._optimizers:
            optimizer.hand_back()
        for parameter in self._model.policy.parameters():
            if not parameter.is_contiguous() and isinstance(self._extractor, Convolutions):
                parameter.data = parameter.data.contiguous()
                parameter.grad = None if parameter.grad is None else parameter.grad.contiguous()
        # The twin may be in the middle of a rollout.
        self._twin.__class__ = type(self._model)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, *arguments: Any, **keywords: Any
    ) -> Any:
        """The model's method of this name."""
        model, policy = self._model, self._model.policy
        if not self.can_act():
            return model.collect_rollouts(env, callback, *arguments, **keywords)
        # SB3 visits every layer to set its mode, though it is nearly always set already.
        if policy.training or self._extractor.has_modes:
            policy.set_training_mode(False)
        if self._is_on_policy:
            network = self._twin._network
            return collect_with_callbacks(model, network, self.can_act, env, callback, *arguments)
        # This swallows the call with which SB3's method begins, and is gone before any event.
        vars(policy)["set_training_mode"] = functools.partial(vars(policy).pop, "set_training_mode")
        return self._twin.collect_rollouts(env, callback, *arguments, **keywords)

    def train(self, **keywords: int) -> None:
        """The model's method of this name."""
        if not self.can_update():
            self._model.train(**keywords)
            return
        if self._is_a2c:
            # SB3 shuffles A2C's one batch, from the generator that callbacks draw from too.
            np.random.shuffle([0] * (self._model.n_steps * self._model.n_envs))
        entries = [each.prepare_update() for each in self._optimizers]
        self._twin.train(**keywords)
        if entries != [each.state_entries for each in self._optimizers]:
            self._watch_anew()

    def end_training(self) -> None:
        """Leave the model as SB3's last update does, for the callbacks' last event."""
        if self.is_fast and self._model._n_updates:
            self._model.policy.set_training_mode(True)
            if self._is_on_policy and self._model.rollout_buffer.full:
                flatten_buffer(self._model.rollout_buffer)

    def _watch_anew(self) -> None:
        in_torch = []
        if isinstance(self._extractor, Autograd):
            extractors = (
                getattr(each, "features_extractor", None) for each in self._model.policy.modules()
            )
            in_torch = [
                module for each in extractors if each is not None for module in each.modules()
            ]
        self._watch = ModelWatch(self._model, in_torch)

    def _off_policy_members(self, networks: tuple[Any, ...]) -> dict[str, Any]:
        def guarded(name: str) -> Callable[..., Any]:
            fast = getattr(self._fast_class, name)

            def method(twin: Any, *arguments: Any) -> Any:
                if self.can_act():
                    return fast(twin, *arguments)
                return getattr(self._model, name)(*arguments)

            return method

        methods = {name: guarded(name) for name in ("_sample_action", "_store_transition")}
        return {"_networks": networks, **methods}

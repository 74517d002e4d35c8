"""Leaving the fast paths when a callback changes the model in a way that they would not notice."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

_FAST_ATTRIBUTES = ("_network", "_networks", "_activations", "has_callbacks")
_METHODS = {"train", "collect_rollouts", "predict", "_predict", "forward", "evaluate_actions"}
_METHODS |= {"predict_values", "extract_features", "get_distribution", "step", "get", "add"}
_METHODS |= {"sample", "_get_samples"}
_RATES = {"lr", "initial_lr"}

log = logging.getLogger(__name__)


class StockFallback:
    """Watches a fast model that callbacks can reach, and turns it into a stock one if need be.

    Changing numbers in place, be they weights or hyperparameters, needs no such thing. Freezing
    a layer, adding a hook, or replacing a module, a method or an optimiser does.
    """

    def __init__(self, model: Any, stock: type) -> None:
        self._model, self._stock = model, stock
        self._modules = list(model.policy.modules())
        self._parameters = list(model.policy.parameters())
        self._structure: list[Any] | None = list(self._describe())
        model.has_callbacks = True

    def check(self) -> None:
        """Call between a callback's turn and the next rollout or update."""
        if self._structure is None or list(self._describe()) == self._structure:
            return
        log.info("Updates now run on stock SB3: a callback has changed the model's structure.")
        self._structure, self._model.__class__ = None, self._stock
        for name in _FAST_ATTRIBUTES:
            vars(self._model).pop(name, None)
        vars(self._model.policy).pop("set_training_mode", None)

    def _describe(self) -> Iterator[Any]:
        model = self._model
        owners: list[Any] = [
            model.policy,
            getattr(model, "actor", None),
            getattr(model, "critic", None),
        ]
        optimizers = [each.optimizer for each in owners if hasattr(each, "optimizer")]
        buffers = [getattr(model, name, None) for name in ("rollout_buffer", "replay_buffer")]
        for each in model, *buffers, *self._modules, *optimizers:
            yield id(each), _METHODS.isdisjoint(getattr(each, "__dict__", ()))
        for module in self._modules:
            hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
            yield any(hooks), list(module._modules.values()), len(module._parameters)
        for parameter in self._parameters:
            yield parameter.data_ptr(), parameter.requires_grad, bool(parameter._backward_hooks)
        yield from map(_options, optimizers)


def _options(optimizer: torch.optim.Optimizer) -> list[tuple[int, set[str]]]:
    """The size of each parameter group, and its options that are on, such as weight decay."""
    return [
        (len(group["params"]), {name for name, value in group.items() if value} - _RATES)
        for group in optimizer.param_groups
    ]

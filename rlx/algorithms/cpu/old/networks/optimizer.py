"""Clipping and the optimiser's step, each one call of `c/optimizer.c` over all parameters."""

import contextlib
import ctypes
import inspect
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from rlx.algorithms.cpu.old.networks import kernels
from rlx.algorithms.cpu.old.networks.flat import FlatParameters

# The entries of each compiled optimiser's state, and the values they start from.
_STATE: dict[type[torch.optim.Optimizer], dict[str, float]] = {
    torch.optim.Adam: {"exp_avg": 0.0, "exp_avg_sq": 0.0},
    torch.optim.RMSprop: {"square_avg": 0.0},
    RMSpropTFLike: {"square_avg": 1.0},
}
_COMPILED_OPTIONS = {"params", "lr", "initial_lr", "alpha", "betas", "eps"}


class _Vectors(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "gradient", "average", "square_average")),
        ("count", ctypes.c_int64),
    )


def covers_optimizer(optimizer: type[torch.optim.Optimizer]) -> bool:
    """Whether an optimiser is known to change its parameters in place."""
    return optimizer in _STATE or optimizer.__module__.startswith("torch.optim.")


@contextlib.contextmanager
def building_without_dynamo() -> Iterator[None]:
    """Optimisers that are built in the block do not import `torch._dynamo`.

    Their methods would, only to tell it to leave them alone, which takes 70 MB and a second.
    """
    base: Any = torch.optim.Optimizer
    marked, base.add_param_group = base.add_param_group, inspect.unwrap(base.add_param_group)
    try:
        yield
    finally:
        base.add_param_group = marked


class FlatOptimizer:
    """Steps on behalf of a stock optimiser, whose state becomes views of flat vectors.

    The stock optimiser still holds the hyperparameters, and is what gets saved and loaded. It takes
    the steps that the C code cannot: with weight decay, say, or for parameters `left_to_torch`.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, left_to_torch: Iterable[torch.Tensor] = ()
    ) -> None:
        self._optimizer, self._library = optimizer, kernels.library()
        options = optimizer.param_groups[0]
        self.flat = flat = FlatParameters(options["params"], left_to_torch)
        self._gradients = [flat.view(flat.gradient, each) for each in flat.parameters]
        self._show_gradients()
        is_plain = {name for name, value in options.items() if value} <= _COMPILED_OPTIONS
        names = _STATE.get(type(optimizer), {}) if is_plain else {}
        self._state = {name: torch.empty_like(flat.values) for name in names}
        self._steps = torch.zeros(len(flat.parameters)).numpy()
        averages = [None, None, *(each.data_ptr() for each in self._state.values())][-2:]
        vectors = _Vectors(flat.values.data_ptr(), flat.gradient.data_ptr(), *averages, flat.size)
        self._vectors = ctypes.pointer(vectors)
        for name in "state_dict", "load_state_dict":  # These too would import Dynamo.
            method = inspect.unwrap(getattr(type(optimizer), name))
            setattr(optimizer, name, MethodType(method, optimizer))
        self._is_hidden = self._may_lack_gradients = False
        self._after_loading = optimizer.register_load_state_dict_post_hook(self._adopt_state)
        self._adopt_state(optimizer)

    @property
    def state_entries(self) -> int:
        """For how many parameters the stock optimiser has a state."""
        return len(self._optimizer.state)

    def hide_if_unused(self) -> None:
        """Before its first step, a stock optimiser has no state and its parameters no gradient."""
        states = self._optimizer.state.values()
        if not self._steps.any() and (self._state or not states):
            self._is_hidden = True
            for parameter in self.flat.parameters:
                parameter.grad = None
                self._optimizer.state.pop(parameter, None)

    def prepare_update(self) -> int:
        """Call when users' code, which may replace `grad`, has run. Returns `state_entries`."""
        self._may_lack_gradients = True
        return self.state_entries

    def counts_steps_alike(self) -> bool:
        """Whether all parameters have had the same number of steps, as the C code assumes."""
        return len(set(self._steps.tolist())) < 2

    def hand_back(self) -> None:
        """Leave the stock optimiser to itself, with its state in the usual layout."""
        self._after_loading.remove()
        for state in self._optimizer.state.values():
            state.update({k: v.contiguous() for k, v in state.items() if torch.is_tensor(v)})

    def step(self, max_grad_norm: float | None = None) -> None:
        """Apply `flat.gradient`, clipped like `clip_grad_norm_`."""
        if self._is_hidden:
            self._adopt_state(self._optimizer)
        if self._may_lack_gradients:
            self._may_lack_gradients = False
            self._show_gradients()
        if max_grad_norm is not None:
            self._clip(max_grad_norm)
        optimizer, options = self._optimizer, self._optimizer.param_groups[0]
        if not self._state:
            self._show_gradients()
            optimizer.step()
            return
        self._steps += 1
        rate, epsilon = options["lr"], options["eps"]
        if "exp_avg" in self._state:
            self._library.adam(self._vectors, rate, *options["betas"], epsilon, self._steps.item(0))
        else:
            is_under_root = isinstance(optimizer, RMSpropTFLike)
            self._library.rmsprop(self._vectors, rate, options["alpha"], epsilon, is_under_root)
        if self.flat.left_to_torch:
            everything, options["params"] = options["params"], self.flat.left_to_torch
            try:
                optimizer.step()
            finally:
                options["params"] = everything

    def _clip(self, max_norm: float) -> None:
        others = [each.grad for each in self.flat.left_to_torch if each.grad is not None]
        norm = torch.nn.utils.get_total_norm(others).item() if others else 0.0
        if (factor := self._library.clip_gradient(self._vectors, max_norm, norm)) != 1:
            for gradient in others:
                gradient.mul_(factor)

    def _show_gradients(self) -> None:
        """For the stock optimiser, and for a callback that logs their norms."""
        for parameter, gradient in zip(self.flat.parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def _adopt_state(self, optimizer: torch.optim.Optimizer) -> None:
        self._is_hidden = False
        if not self._state:
            return
        for parameter, step in zip(
            self.flat.parameters, torch.from_numpy(self._steps), strict=True
        ):
            state = optimizer.state[parameter]
            state["step"] = step.fill_(state.get("step", 0))
            for name, initial in _STATE[type(optimizer)].items():
                view = self.flat.view(self._state[name], parameter)
                state[name] = view.copy_(state[name]) if name in state else view.fill_(initial)

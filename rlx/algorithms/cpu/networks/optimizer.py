"""Clipping and the optimiser's step, each over all parameters at once."""

import functools
import math
from typing import Any

import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from rlx.algorithms.cpu.networks.flat import FlatParameters

# The entries of each optimiser's state, and the values they start from.
_STATE: dict[type[torch.optim.Optimizer], dict[str, float]] = {
    torch.optim.Adam: {"exp_avg": 0.0, "exp_avg_sq": 0.0},
    torch.optim.RMSprop: {"square_avg": 0.0},
    RMSpropTFLike: {"square_avg": 1.0},
}
_FOREVER = torch.tensor(1e15)


def covers_optimizer(optimizer: type[torch.optim.Optimizer], options: dict[str, Any]) -> bool:
    """Tell whether `FlatOptimizer` takes the same steps as this optimiser with these options."""
    switched_on = {name for name, value in options.items() if value}
    decays = 0 < options.get("alpha", 0.99) < 1
    return optimizer in _STATE and switched_on <= {"alpha", "betas", "eps"} and decays


@functools.cache
def fused_adam_works() -> bool:
    """Whether torch's private kernel is still there, and still takes Adam's step."""
    values, gradient, average, square_average = (torch.full((3,), x) for x in (1.0, 2.0, 0.0, 0.0))
    try:
        _fused_adam(
            values, gradient, average, square_average, torch.tensor(1.0), 0.25, (0.5, 0.75), 2.0
        )
    except Exception:
        return False
    found = torch.stack([values, average, square_average])
    return torch.allclose(found, torch.tensor([[0.875], [1.0], [1.0]]))


class FlatOptimizer:
    """Steps on behalf of a stock optimiser, whose state becomes views of flat vectors.

    The stock optimiser still holds the hyperparameters, is what gets saved and loaded, and can
    take steps of its own in between.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.flat = FlatParameters(optimizer.param_groups[0]["params"])
        self._state = {name: torch.empty_like(self.flat.values) for name in _STATE[type(optimizer)]}
        self._steps = torch.zeros(len(self.flat.parameters))
        # Nothing here reads `grad`, but a callback that logs gradient norms does.
        for parameter in self.flat.parameters:
            parameter.grad = self.flat.view(self.flat.gradient, parameter)
        self._adopt_state(optimizer)
        optimizer.register_load_state_dict_post_hook(self._adopt_state)

    def _adopt_state(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, step in zip(self.flat.parameters, self._steps, strict=True):
            state = optimizer.state[parameter]
            state["step"] = step.fill_(state.get("step", 0))
            for name, initial in _STATE[type(optimizer)].items():
                view = self.flat.view(self._state[name], parameter)
                state[name] = view.copy_(state[name]) if name in state else view.fill_(initial)

    def step(self, max_grad_norm: float | None = None) -> None:
        """Apply `flat.gradient`, clipped like `clip_grad_norm_`. The gradient is used up."""
        if max_grad_norm is not None:
            norm = math.sqrt(self.flat.gradient.dot(self.flat.gradient))
            if (scale := max_grad_norm / (norm + 1e-6)) < 1:
                self.flat.gradient.mul_(scale)
        self._steps.numpy()[:] += 1
        options = self._optimizer.param_groups[0]
        if isinstance(self._optimizer, torch.optim.Adam):
            averages = self._state["exp_avg"], self._state["exp_avg_sq"]
            self._adam(*averages, self._steps[0], options["betas"], options["eps"])
        elif isinstance(self._optimizer, RMSpropTFLike):
            # Its epsilon stands under the root, so it joins the average for the length of the step.
            self._state["square_avg"].add_(options["eps"] / options["alpha"])
            self._rmsprop(options["alpha"], 0.0)
            self._state["square_avg"].sub_(options["eps"])
        else:
            self._rmsprop(options["alpha"], options["eps"])

    def _rmsprop(self, alpha: float, eps: float) -> None:
        """RMSprop is Adam without momentum, at an age where no bias is left to correct."""
        self._adam(self.flat.gradient, self._state["square_avg"], _FOREVER, (0.0, alpha), eps)

    def _adam(
        self,
        average: torch.Tensor,
        square_average: torch.Tensor,
        age: torch.Tensor,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        flat, rate = self.flat, self._optimizer.param_groups[0]["lr"]
        _fused_adam(flat.values, flat.gradient, average, square_average, age, rate, betas, eps)


def _fused_adam(
    values: torch.Tensor,
    gradient: torch.Tensor,
    average: torch.Tensor,
    square_average: torch.Tensor,
    age: torch.Tensor,
    rate: float,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """The kernel behind Adam(fused=True), whose Python wrapper outweighs a small network."""
    torch._fused_adam_(
        [values],
        [gradient],
        [average],
        [square_average],
        [],
        [age],
        lr=rate,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=0.0,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )

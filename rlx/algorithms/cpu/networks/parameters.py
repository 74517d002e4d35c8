"""A network's parameters in one flat vector, and optimiser steps on that vector.

Clipping, an optimiser step and a target update are then one call of `c/optimizer.c` each.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import MethodType

import numpy as np
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import polyak_update
from torch.optim import Optimizer

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.kernels import ffi, floats

# The optimisers that the C code has: the names of their running averages, and the initial values.
_COMPILED_OPTIMIZERS: dict[type[Optimizer], dict[str, float]] = {
    torch.optim.Adam: {"exp_avg": 0.0, "exp_avg_sq": 0.0},
    torch.optim.RMSprop: {"square_avg": 0.0},
    RMSpropTFLike: {"square_avg": 1.0},
}
_COMPILED_OPTIONS = {"params", "lr", "initial_lr", "alpha", "betas", "eps"}


class FlatParameters:
    """Moves parameters into one vector, `values`, and keeps a `grad` vector of the same layout.

    Each parameter becomes a view of `values` and keeps the memory order of its axes. It stays an
    ordinary leaf of autograd, so `load_state_dict` or a torch optimiser changes `values` too.

    The parameters in `left_to_torch` are not moved. They belong to a user's module, which may
    freeze them, skip them or give them other memory.
    """

    def __init__(
        self, parameters: Iterable[torch.Tensor], left_to_torch: Iterable[torch.Tensor] = ()
    ) -> None:
        self.left_to_torch = list(left_to_torch)
        excluded = set(self.left_to_torch)
        self.parameters = [parameter for parameter in parameters if parameter not in excluded]
        self._offsets: dict[torch.Tensor, int] = {}
        self._axis_orders: dict[torch.Tensor, list[int]] = {}
        self.size = 0
        for parameter in self.parameters:
            self._offsets[parameter] = self.size
            self._axis_orders[parameter] = sorted(range(parameter.ndim), key=parameter.stride)[::-1]
            self.size += parameter.numel()
        self.values = torch.empty(self.size)
        # NumPy's zeros take no memory until they are written, and a target network's never are.
        self.grad = torch.from_numpy(np.zeros(self.size, np.float32))
        self.pointer = floats(self.values.numpy())
        for parameter in self.parameters:
            parameter.data = self.view(self.values, parameter).copy_(parameter.data)

    def view(self, vector: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """Return the part of `vector` that belongs to `parameter`, in the parameter's shape."""
        start, order = self._offsets[parameter], self._axis_orders[parameter]
        part = vector[start : start + parameter.numel()]
        part = part.view([parameter.shape[axis] for axis in order])
        return part.movedim(tuple(range(len(order))), tuple(order))

    def arrays(self, parameter: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return NumPy views of a parameter's values and of its gradient."""
        values, grad = self.view(self.values, parameter), self.view(self.grad, parameter)
        return values.numpy(), grad.numpy()

    def polyak_update(self, source: "FlatParameters", tau: float) -> None:
        """Update a target network: move its values the fraction `tau` of the way to `source`."""
        assert source.size == self.size
        kernels.library().polyak_update(self.pointer, source.pointer, self.size, tau)
        if self.left_to_torch:
            polyak_update(source.left_to_torch, self.left_to_torch, tau)


class FlatOptimizer:
    """Takes a torch optimiser's steps in C. The torch optimiser's state becomes views of vectors.

    The torch optimiser still holds the hyperparameters, and is what gets saved and loaded. It also
    takes the steps that the C code cannot: with weight decay, say, or on parameters that are
    `left_to_torch`.
    """

    def __init__(self, optimizer: Optimizer, left_to_torch: Iterable[torch.Tensor] = ()) -> None:
        self.torch_optimizer, self._library = optimizer, kernels.library()
        options = optimizer.param_groups[0]
        self.flat = flat = FlatParameters(options["params"], left_to_torch)
        self._grads = [flat.view(flat.grad, parameter) for parameter in flat.parameters]
        self._attach_grads()

        options_in_use = {name for name, value in options.items() if value}
        self._is_compiled = (
            type(optimizer) in _COMPILED_OPTIMIZERS and options_in_use <= _COMPILED_OPTIONS
        )
        names = _COMPILED_OPTIMIZERS[type(optimizer)] if self._is_compiled else {}
        self._averages = {name: torch.empty_like(flat.values) for name in names}
        self._step_counts = torch.zeros(len(flat.parameters)).numpy()
        self._c_state = ffi.new("OptimizerState *")
        self._c_state.params, self._c_state.grad = flat.pointer, floats(flat.grad.numpy())
        self._c_state.count = flat.size
        self._c_state.step_counts = floats(self._step_counts)
        self._c_state.n_tensors = len(flat.parameters)
        for name, average in self._averages.items():
            field = "exp_avg" if name == "exp_avg" else "square_avg"
            setattr(self._c_state, field, floats(average.numpy()))

        # These two would import `torch._dynamo` as well; see `building_without_dynamo`.
        for name in "state_dict", "load_state_dict":
            method = inspect.unwrap(getattr(type(optimizer), name))
            setattr(optimizer, name, MethodType(method, optimizer))
        self._is_state_hidden = False
        # Set this after users' code has run, which may have replaced or cleared a `grad`.
        self.grads_may_be_detached = False
        self.before_step: Callable[[], None] | None = None  # It may add to the clipped gradient.
        self._load_hook = optimizer.register_load_state_dict_post_hook(self._adopt_state)
        self._adopt_state(optimizer)

    def step(self, max_grad_norm: float | None = None) -> None:
        """Apply `flat.grad`, clipped as by `clip_grad_norm_`."""
        optimizer, options = self.torch_optimizer, self.torch_optimizer.param_groups[0]
        if self._is_state_hidden:
            self._adopt_state(optimizer)
        if self.grads_may_be_detached or not self._is_compiled:
            self.grads_may_be_detached = False
            self._attach_grads()
        if max_grad_norm is not None:
            self._clip(max_grad_norm)
        if self.before_step:
            self.before_step()
        if not self._is_compiled:
            optimizer.step()
            return

        lr, eps = options["lr"], options["eps"]
        if "exp_avg" in self._averages:
            self._library.adam_update(self._c_state, lr, *options["betas"], eps)
        else:
            eps_inside_root = isinstance(optimizer, RMSpropTFLike)
            self._library.rmsprop_update(self._c_state, lr, options["alpha"], eps, eps_inside_root)
        if self.flat.left_to_torch:
            all_parameters, options["params"] = options["params"], self.flat.left_to_torch
            try:
                optimizer.step()
            finally:
                options["params"] = all_parameters

    def load_gradient(self, gradient: torch.Tensor) -> None:
        """Make what `flat_gradient` returned the gradient of the next step."""
        parameters = self.torch_optimizer.param_groups[0]["params"]
        sizes = [parameter.numel() for parameter in parameters]
        *parts, flags = gradient.split([*sizes, len(parameters)])
        grads = dict(zip(self.flat.parameters, self._grads, strict=True))
        for parameter, part, flag in zip(parameters, parts, flags.tolist(), strict=True):
            if parameter in grads:
                grads[parameter].copy_(part.view(parameter.shape))
            else:
                parameter.grad = part.view(parameter.shape).clone() if flag else None

    def has_equal_step_counts(self) -> bool:
        """Return whether all parameters have had equally many steps, as the C code assumes."""
        return len(set(self._step_counts.tolist())) < 2

    def hide_unused_state(self) -> None:
        """Before the first step, show callbacks no state and no gradients, as torch would."""
        if not self._step_counts.any() and (self._is_compiled or not self.torch_optimizer.state):
            self._is_state_hidden = True
            for parameter in self.flat.parameters:
                parameter.grad = None
                self.torch_optimizer.state.pop(parameter, None)

    def release(self) -> None:
        """Let the torch optimiser take its own steps from now on, with a contiguous state."""
        self._load_hook.remove()
        for state in self.torch_optimizer.state.values():
            for name, value in state.items():
                if torch.is_tensor(value):
                    state[name] = value.contiguous()

    def _clip(self, max_norm: float) -> None:
        other_grads = [p.grad for p in self.flat.left_to_torch if p.grad is not None]
        other_norm = torch.nn.utils.get_total_norm(other_grads).item() if other_grads else 0.0
        factor = self._library.clip_grad_norm(self._c_state, max_norm, other_norm)
        if factor != 1:
            for grad in other_grads:
                grad.mul_(factor)

    def _attach_grads(self) -> None:
        """Make each `parameter.grad` a view of `flat.grad`, for torch and for callbacks."""
        for parameter, grad in zip(self.flat.parameters, self._grads, strict=True):
            if parameter.grad is not grad:
                parameter.grad = grad

    def _adopt_state(self, optimizer: Optimizer) -> None:
        """Copy the torch optimiser's state into the flat vectors, and replace it with views."""
        self._is_state_hidden = False
        if not self._is_compiled:
            return
        step_counts = torch.from_numpy(self._step_counts)
        for parameter, step_count in zip(self.flat.parameters, step_counts, strict=True):
            state = optimizer.state[parameter]
            state["step"] = step_count.fill_(state.get("step", 0))
            for name, initial in _COMPILED_OPTIMIZERS[type(optimizer)].items():
                view = self.flat.view(self._averages[name], parameter)
                state[name] = view.copy_(state[name]) if name in state else view.fill_(initial)


def supports_optimizer(optimizer_class: type[Optimizer]) -> bool:
    """Return whether an optimiser is known to change its parameters in place."""
    is_torchs = optimizer_class.__module__.startswith("torch.optim.")
    return is_torchs or optimizer_class in _COMPILED_OPTIMIZERS


@contextlib.contextmanager
def building_without_dynamo() -> Iterator[None]:
    """Keep the optimisers that are built in this block from importing `torch._dynamo`.

    A decorator on their methods imports it only to opt out of it, which takes a second and 70 MB.
    """
    decorated = Optimizer.add_param_group
    Optimizer.add_param_group = inspect.unwrap(decorated)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.add_param_group = decorated  # type: ignore[method-assign]

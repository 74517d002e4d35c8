"""A policy as one torch module, from raw observations to final actions, that ONNX can trace.

The module does in torch what `Policy.predict` does in NumPy. Each export checks that they agree.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.wrappers import NormalizeObservation
from numpy.typing import DTypeLike
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from rlx.algorithms.policy import Policy, by_key
from rlx.algorithms.sb3.inference import deterministic_action, deterministic_recurrent_action
from rlx.envs.adaptation import LeafPath, choice_counts, is_text, leaves, mixed_width, path_name
from rlx.envs.wrapper_functions import Conversion

LSTM_STATES = ("state_h", "state_c")
_SAMPLES = 50  # on which a wrapper and its torch version must agree
_FAR = 1e3  # where a space is unbounded, a wrapper's function is measured this far from zero


def tensor_name(prefix: str, path: LeafPath) -> str:
    """Return the name of an input or output: `observation`, or `observation/KEY` within a Dict."""
    return path_name((prefix, *path))


def traced_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Return the type that stands for `dtype` in a trace, where uint8 is the one unsigned type."""
    return np.dtype(np.int64 if dtype in (np.uint16, np.uint32, np.uint64) else dtype)


def batch_axis(name: str) -> int:
    """Return the axis of an input or output that counts environments."""
    return 1 if name.removeprefix("next_") in LSTM_STATES else 0


class PolicyGraph(torch.nn.Module):
    """The deterministic policy, for an environment with the given spaces.

    `forward` takes tensors in the order of `example_inputs`, and returns them in the order of
    `output_names`. A Dict or Tuple space has one tensor for each array in it.
    """

    def __init__(self, policy: Policy, observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.policy = policy
        self.network: Any = policy.model.policy  # as a submodule, so that the tracer finds weights
        self.action_space = action_space
        self.observation_parts = [
            (path, part) for path, part in leaves(observation_space) if not is_text(part)
        ]
        self.output_names = [tensor_name("action", path) for path, _ in leaves(action_space)]
        if policy.algorithm.recurrent:
            self.output_names += [f"next_{name}" for name in LSTM_STATES]
        self._input_names = list(self.example_inputs(1))

        wrappers = policy.wrappers
        self._observation_wrappers = [_to_torch(wrapper) for wrapper in wrappers.observations]
        self._action_wrappers = [_to_torch(wrapper) for wrapper in wrappers.actions]
        # The spaces between the wrappers and the adaptation.
        self._wrapped_observation_space = (
            wrappers.observations[-1].target if wrappers.observations else observation_space
        )
        self._wrapped_action_space = (
            wrappers.actions[0].source if wrappers.actions else action_space
        )

    def example_inputs(self, batch_size: int) -> dict[str, np.ndarray]:
        """Return inputs of the right shapes and types, as at the start of an episode."""
        inputs = {}
        for path, space in self.observation_parts:
            shape, first_value = (batch_size, *(space.shape or ())), getattr(space, "start", 0)
            inputs[tensor_name("observation", path)] = np.full(shape, first_value, space.dtype)
        if self.policy.algorithm.recurrent:
            layers, _, size = self.network.lstm_hidden_state_shape
            for name in LSTM_STATES:
                inputs[name] = np.zeros((layers, batch_size, size), np.float32)
            inputs["episode_start"] = np.ones(batch_size, bool)
        if self.policy.algorithm.masked:
            choices = choice_counts(self.network.action_space).sum()
            inputs["action_masks"] = np.ones((batch_size, choices), bool)
        if self.policy.frame_ages:
            inputs["episode_step"] = np.zeros(batch_size, np.int64)
        return inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self._input_names, tensors, strict=True))
        observation = self._network_observation(inputs)
        states: tuple[Tensor, ...] = ()
        masks = inputs.get("action_masks")
        if self.policy.algorithm.recurrent:
            # sb3-contrib branches on the starts, which a trace cannot follow. So clear states here.
            keep = 1 - inputs["episode_start"].float().reshape(1, -1, 1)
            states = tuple(inputs[name] * keep for name in LSTM_STATES)
            action, states = deterministic_recurrent_action(
                self.network, observation, states, torch.zeros_like(keep).flatten(), masks
            )
        else:
            action = deterministic_action(self.network, observation, masks)
        parts = self._unadapt_action(self._bound_action(action))
        for wrapper in self._action_wrappers:
            parts = [wrapper(*parts)]
        part_spaces = [space for _, space in leaves(self.action_space)]
        return *map(_cast, parts, part_spaces), *states

    def _network_observation(self, inputs: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
        """Apply the wrappers, the adaptation and the normaliser, and put image channels first."""
        raw = {path: inputs[tensor_name("observation", path)] for path, _ in self.observation_parts}
        for wrapper in self._observation_wrappers:
            raw[()] = wrapper(raw[()])  # only wrappers of a single array can be traced
        parts = self._adapt_observation(raw)
        if normalizer := self.policy.normalizer:
            for key, statistics in by_key(normalizer.obs_rms).items():
                mean = torch.as_tensor(statistics.mean)
                std = torch.as_tensor(np.sqrt(statistics.var + normalizer.epsilon))
                scaled = ((parts[key].double() - mean) / std).float()
                parts[key] = scaled.clamp(-normalizer.clip_obs, normalizer.clip_obs)
        for key, ages in self.policy.frame_ages.items():
            step = inputs["episode_step"].reshape(-1, *[1] * ages.ndim)
            parts[key] = parts[key] * (torch.as_tensor(ages) <= step)
        for key, space in by_key(self.network.observation_space).items():
            if is_image_space(space) and tuple(map(int, parts[key].shape[1:])) != space.shape:
                parts[key] = parts[key].permute(0, 3, 1, 2)
        return parts if isinstance(self.network.observation_space, spaces.Dict) else parts[""]

    def _adapt_observation(self, raw: dict[LeafPath, Tensor]) -> dict[str, Tensor]:
        adaptation = self.policy.adaptation
        if not (adaptation and adaptation.observation.notes):
            return {path_name(path): value for path, value in raw.items()}
        declared = dict(leaves(self._wrapped_observation_space))
        return {
            key: _adapt_part(raw[path], declared[path], leaf.space) if leaf.convert else raw[path]
            for key, (path, leaf) in adaptation.observation.parts.items()
        }

    def _bound_action(self, action: Tensor) -> Tensor:
        """Unsquash and clip a continuous action, as SB3's `predict` does."""
        space = self.network.action_space
        action = action.reshape(-1, *space.shape)
        if not isinstance(space, spaces.Box):
            return action
        low, high = torch.as_tensor(space.low), torch.as_tensor(space.high)
        action = action.to(low.dtype)
        if self.network.squash_output:
            action = low + 0.5 * (action + 1.0) * (high - low)
        return _clip(action, low, high)

    def _unadapt_action(self, action: Tensor) -> list[Tensor]:
        """Split the network's action into the arrays of the declared action space."""
        adaptation = self.policy.adaptation
        if not (adaptation and adaptation.action.notes):
            return [action]
        is_mixed = adaptation.action.is_mixed
        remaining = action.reshape(-1, int(np.prod(self.network.action_space.shape)))
        parts = []
        for _, space in leaves(self._wrapped_action_space):
            size = mixed_width(space) if is_mixed else len(choice_counts(space))
            parts.append(_unadapt_part(remaining[:, :size], space, is_mixed))
            remaining = remaining[:, size:]
        return parts


def _adapt_part(value: Tensor, declared: Any, adapted: Any) -> Tensor:
    """Convert one array of an observation from its declared space to its adapted one."""
    if isinstance(declared, spaces.Discrete | spaces.MultiDiscrete):
        value = value.long() - torch.as_tensor(declared.start).long()
    elif adapted.dtype == np.uint8 and declared.dtype != np.uint8:
        low, high = float(declared.low.min()), float(declared.high.max())
        value = ((value - low) * (255 / (high - low))).float().clamp(0, 255).round()
    elif declared.dtype == np.uint8 and adapted.dtype != np.uint8:
        value = value.float() / 255
    return value.reshape(-1, *adapted.shape)


def _unadapt_part(values: Tensor, space: Space, is_mixed: bool) -> Tensor:
    """Convert the network's numbers for one array of an action to the declared `space`.

    `is_mixed` says that the network acts in a Box, where a discrete choice is one score per option.
    """
    if isinstance(space, spaces.Box):
        low, high = (torch.as_tensor(bound.astype(np.float64)) for bound in (space.low, space.high))
        fraction = (values.double().reshape(-1, *space.shape) + 1) / 2
        if space.low.dtype.kind == "f":
            return _clip(low + fraction * (high - low), low, high)
        return _clip(low + (fraction * (high - low + 1)).long().double(), low, high)
    if is_mixed:
        choices = values.split(choice_counts(space).tolist(), dim=1)
        values = torch.stack([scores.argmax(1) for scores in choices], dim=1)
    start = torch.as_tensor(getattr(space, "start", 0)).long()
    return values.long().reshape(-1, *(space.shape or ())) + start


def can_trace(conversion: Conversion) -> bool:
    """Return whether a wrapper's function has a torch version that gives the same results."""
    try:
        torch_version, source = _to_torch(conversion), copy.deepcopy(conversion.source)
        source.seed(0)
        values = [source.sample() for _ in range(_SAMPLES)]
        expected = np.array([conversion.function(value) for value in values], np.float64)
        actual = torch_version(torch.as_tensor(np.array(values, float))).double().numpy()
    except Exception:  # the function is the user's, and may refuse the values that measure it
        return False
    if actual.shape != expected.shape:
        return False
    return np.allclose(actual, expected, rtol=1e-5, atol=1e-5 * np.ptp(expected))


def _to_torch(conversion: Conversion) -> Callable[[Tensor], Tensor]:
    """Return a wrapper's function as a lookup table, or as a scale, shift and clip of each number.

    The wrapper is NumPy code, which cannot be traced, so the constants are measured by calling it.
    """
    wrapper, function, source, target = conversion
    if not isinstance(target, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
        raise TypeError(f"{target} is not a single array")
    if isinstance(source, spaces.Discrete):
        start = int(source.start)
        rows = [function(start + index) for index in range(source.n)]
        table = torch.as_tensor(np.array(rows, traced_dtype(target.dtype)))
        return lambda value: table[value.long() - start]
    if not (isinstance(source, spaces.Box) and isinstance(target, spaces.Box)):
        raise TypeError(f"{source} can be neither looked up nor scaled")
    if isinstance(wrapper, NormalizeObservation):
        scale = 1 / np.sqrt(wrapper.obs_rms.var.astype(float) + wrapper.epsilon).ravel()
        shift = -wrapper.obs_rms.mean.ravel() * scale
    else:
        scale, shift = _measure_scale_and_shift(function, source, target)
    # Many wrappers declare bounds that they do not keep to, so see whether this one clips.
    far = np.full(source.shape, _FAR**2)
    clips = all(target.contains(np.asarray(function(x), target.dtype)) for x in (-far, far))
    low, high = (bound.astype(float).ravel() for bound in (target.low, target.high))

    def convert(value: Tensor) -> Tensor:
        flat = value.double().flatten(1) * torch.as_tensor(scale) + torch.as_tensor(shift)
        if clips:
            flat = _clip(flat, torch.as_tensor(low), torch.as_tensor(high))
        return _cast(flat.reshape(-1, *target.shape), target)

    return convert


def _measure_scale_and_shift(
    function: Callable[[np.ndarray], np.ndarray], source: spaces.Box, target: spaces.Box
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a line through two points that are as far apart as they can be without being clipped."""
    low, high = source.low.astype(float), source.high.astype(float)
    is_bounded = np.maximum(-low, high) < _FAR**3
    low, high = np.where(is_bounded, low, -_FAR), np.where(is_bounded, high, _FAR)
    for reach in 0.25, 1e-2, 1e-4:
        xs = [(low + high) / 2 + side * reach * (high - low) for side in (-1, 1)]
        ys = [np.asarray(function(x), float).ravel() for x in xs]
        if all(((target.low.ravel() < y) & (y < target.high.ravel())).all() for y in ys):
            break
    scale = (ys[1] - ys[0]) / np.maximum(xs[1] - xs[0], 1e-30).ravel()
    return scale, ys[0] - scale * xs[0].ravel()


def _clip(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(value, low), high)  # ONNX's Clip takes only scalar bounds


def _cast(value: Tensor, space: Space) -> Tensor:
    return value.to(torch.as_tensor(np.zeros(0, traced_dtype(space.dtype))).dtype)

"""A policy as one torch module from raw observations to final actions, which ONNX can trace.

It does in torch what `Policy.predict` does in NumPy. `checking.py` holds the two together.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.wrappers import NormalizeObservation
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from rlx.algorithms.policy import Policy
from rlx.envs.spaces.actions import choice_counts, width
from rlx.envs.spaces.nesting import Path, is_text, leaves, name_of
from rlx.envs.wrapper_functions import Conversion

STATES = ("state_h", "state_c")
_SAMPLES = 50
# Where a space has no bound, a wrapper's function is measured this far out.
_FAR = 1e3


def tensor_name(prefix: str, path: Path) -> str:
    """The name of an input or an output: `observation`, or `observation/KEY` within a Dict."""
    return name_of((prefix, *path))


def traced_type(dtype: Any) -> np.dtype[Any]:
    """The type that stands for `dtype` in the trace, which has no unsigned integers but bytes."""
    return np.dtype(np.int64 if dtype in (np.uint16, np.uint32, np.uint64) else dtype)


def batch_axis(name: str) -> int:
    """The axis of an input or an output that counts environments. An LSTM's layers come first."""
    return int(name.removeprefix("next_") in STATES)


class PolicyGraph(torch.nn.Module):
    """Takes the tensors of `example_inputs`, and gives those of `output_names`, in order."""

    def __init__(self, policy: Policy, declared: Sequence[Space[Any]]) -> None:
        super().__init__()
        self.network = policy.model.policy
        self._policy, self.algorithm = policy, policy.algorithm
        self.observation_space, self.action_space = declared
        wrappers = policy.wrappers
        self._observation_wrappers = [as_torch(each) for each in wrappers.observations]
        self._action_wrappers = [as_torch(each) for each in wrappers.actions]
        # The spaces between the wrappers and the adaptation.
        observations = wrappers.observations[-1].target if wrappers.observations else declared[0]
        self._wrapped_observations = dict(leaves(observations))
        self._wrapped_actions = wrappers.actions[0].source if wrappers.actions else declared[1]

    @property
    def observed(self) -> list[tuple[Path, Any]]:
        """The parts of an observation that are inputs."""
        return [each for each in leaves(self.observation_space) if not is_text(each[1])]

    @property
    def output_names(self) -> list[str]:
        """The parts of the action, then the next recurrent state."""
        actions = [tensor_name("action", path) for path, _ in leaves(self.action_space)]
        return actions + [f"next_{name}" for name in STATES if self.algorithm.recurrent]

    def example_inputs(self, batch: int) -> dict[str, np.ndarray]:
        """Inputs of the right shapes and types, as at the start of an episode."""
        inputs = {}
        for path, space in self.observed:
            lowest = np.zeros((batch, *space.shape), space.dtype) + getattr(space, "start", False)
            inputs[tensor_name("observation", path)] = lowest.astype(space.dtype)
        if self.algorithm.recurrent:
            layers, _, size = self.network.lstm_hidden_state_shape
            inputs |= {name: np.zeros((layers, batch, size), np.float32) for name in STATES}
            inputs["episode_start"] = np.ones(batch, bool)
        if self.algorithm.masked:
            choices = choice_counts(self.network.action_space).sum()
            inputs["action_masks"] = np.ones((batch, choices), bool)
        if self._policy.frame_ages:
            inputs["episode_step"] = np.zeros(batch, np.int64)
        return inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self.observed)
        observation, rest = self._observation(inputs[:count], inputs[-1]), inputs[count:]
        states: tuple[Tensor, ...] = ()
        if self.algorithm.recurrent:
            # sb3-contrib branches on the starts, which a trace cannot follow.
            goes_on = 1 - rest[2].float().reshape(1, -1, 1)
            states, no_starts = (rest[0] * goes_on, rest[1] * goes_on), torch.zeros_like(goes_on)
            action, states = self.network._predict(observation, states, no_starts.flatten(), True)
        elif self.algorithm.masked:
            action = self.network._predict(observation, True, rest[0])
        else:
            action = self.network._predict(observation, deterministic=True)
        parts = self._action(action)
        for wrapper in self._action_wrappers:
            parts = [wrapper(*parts)]
        return *map(_typed, parts, (part for _, part in leaves(self.action_space))), *states

    def _observation(self, inputs: tuple[Tensor, ...], steps: Tensor) -> Tensor | dict[str, Tensor]:
        adaptation, normalizer = self._policy.adaptation, self._policy.normalizer
        declared = self._wrapped_observations
        raw = dict(zip(dict(self.observed), inputs, strict=True))
        for wrapper in self._observation_wrappers:
            raw[()] = wrapper(raw[()])
        parts = {name_of(path): value for path, value in raw.items()}
        if adaptation and adaptation.observation.notes:
            parts = {
                key: _converted(raw[path], declared[path], leaf.space)
                if leaf.convert
                else raw[path]
                for key, (path, leaf) in adaptation.observation.parts.items()
            }
        if normalizer:
            moments: Any = normalizer.obs_rms
            for key, each in (moments if isinstance(moments, dict) else {"": moments}).items():
                spread = torch.as_tensor(np.sqrt(each.var + normalizer.epsilon))
                scaled = ((parts[key].double() - torch.as_tensor(each.mean)) / spread).float()
                parts[key] = scaled.clamp(-normalizer.clip_obs, normalizer.clip_obs)
        for key, ages in self._policy.frame_ages.items():
            parts[key] = parts[key] * (torch.as_tensor(ages) <= steps.reshape(-1, *[1] * ages.ndim))
        for path, space in leaves(self.network.observation_space):
            value = parts[name_of(path)]
            if is_image_space(space) and tuple(map(int, value.shape[1:])) != space.shape:
                parts[name_of(path)] = value.permute(0, 3, 1, 2)
        return parts if isinstance(self.network.observation_space, spaces.Dict) else parts[""]

    def _action(self, action: Tensor) -> list[Tensor]:
        own, adaptation = self.network.action_space, self._policy.adaptation
        action = action.reshape(-1, *own.shape)
        if isinstance(own, spaces.Box):
            low, high = torch.as_tensor(own.low), torch.as_tensor(own.high)
            action = action.to(low.dtype)
            if self.network.squash_output:
                action = low + 0.5 * (action + 1.0) * (high - low)
            action = torch.minimum(torch.maximum(action, low), high)
        if not (adaptation and adaptation.action.notes):
            return [action]
        rest, is_mixed = action.reshape(-1, int(np.prod(own.shape))), adaptation.action.is_mixed
        parts = []
        for _, part in leaves(self._wrapped_actions):
            count = width(part) if is_mixed else len(choice_counts(part))
            parts.append(_declared_part(rest[:, :count], part, is_mixed))
            rest = rest[:, count:]
        return parts


def can_trace(conversion: Conversion) -> bool:
    """Whether a wrapper's function can go into the file."""
    try:
        twin, source = as_torch(conversion), copy.deepcopy(conversion.source)
        source.seed(0)
        values = [source.sample() for _ in range(_SAMPLES)]
        expected = np.array([conversion.function(each) for each in values], np.float64)
        found = twin(torch.as_tensor(np.array(values, float))).double().numpy()
    except Exception:  # the function is the user's, and may refuse the values that measure it
        return False
    return found.shape == expected.shape and np.allclose(
        found, expected, rtol=1e-5, atol=1e-5 * np.ptp(expected)
    )


def as_torch(conversion: Conversion) -> Callable[[Tensor], Tensor]:
    """A wrapper's function as a table, or as a scale, a shift and a clip of each number.

    The wrapper is NumPy code, which cannot be traced, so the numbers are measured on it.
    """
    wrapper, function, source, target = conversion
    if not isinstance(target, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
        raise TypeError(f"{target} is no single array")
    if isinstance(source, spaces.Discrete):
        first = int(source.start)
        rows = [function(first + each) for each in range(source.n)]
        table = torch.as_tensor(np.array(rows, traced_type(target.dtype)))
        return lambda value: table[value.long() - first]
    if not (isinstance(source, spaces.Box) and isinstance(target, spaces.Box)):
        raise TypeError(f"{source} has neither a table nor a scale")
    if isinstance(wrapper, NormalizeObservation):
        mean, variance = wrapper.obs_rms.mean, wrapper.obs_rms.var
        scale = 1 / np.sqrt(variance.astype(float) + wrapper.epsilon).ravel()
        shift = -mean.ravel() * scale
    else:
        scale, shift = _line(function, source, target)
    # Only if the wrapper itself clips: many declare bounds that they do not keep to.
    far = np.full(source.shape, _FAR**2)
    low, high = (bound.astype(float).ravel() for bound in (target.low, target.high))
    clips = all(target.contains(np.asarray(function(x), target.dtype)) for x in (-far, far))

    def convert(value: Tensor) -> Tensor:
        flat = value.double().flatten(1) * torch.as_tensor(scale) + torch.as_tensor(shift)
        if clips:
            flat = torch.minimum(torch.maximum(flat, torch.as_tensor(low)), torch.as_tensor(high))
        return _typed(flat.reshape(-1, *target.shape), target)

    return convert


def _line(
    function: Callable[[Any], Any], source: spaces.Box, target: spaces.Box
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift through two points that are far apart, but are not clipped."""
    low, high = source.low.astype(float), source.high.astype(float)
    is_bounded = np.maximum(-low, high) < _FAR**3
    low, high = np.where(is_bounded, low, -_FAR), np.where(is_bounded, high, _FAR)
    for reach in 0.25, 1e-2, 1e-4:
        points = [(low + high) / 2 + side * reach * (high - low) for side in (-1, 1)]
        results = [np.asarray(function(each), float).ravel() for each in points]
        if all(((target.low.ravel() < y) & (y < target.high.ravel())).all() for y in results):
            break
    scale = (results[1] - results[0]) / np.maximum(points[1] - points[0], 1e-30).ravel()
    return scale, results[0] - scale * points[0].ravel()


def _converted(value: Tensor, declared: Any, adapted: Any) -> Tensor:
    if isinstance(declared, spaces.Discrete | spaces.MultiDiscrete):
        value = value.long() - torch.as_tensor(declared.start).long()
    elif adapted.dtype == np.uint8 and declared.dtype != np.uint8:
        low, high = float(declared.low.min()), float(declared.high.max())
        value = ((value - low) * (255 / (high - low))).float().clamp(0, 255).round()
    elif declared.dtype == np.uint8 and adapted.dtype != np.uint8:
        value = value.float() / 255
    return value.reshape(-1, *adapted.shape)


def _declared_part(values: Tensor, part: Any, is_mixed: bool) -> Tensor:
    if isinstance(part, spaces.Box):
        low, high = (torch.as_tensor(bound.astype(np.float64)) for bound in (part.low, part.high))
        fraction = (values.double().reshape(-1, *part.shape) + 1) / 2
        if part.low.dtype.kind == "f":
            scaled = low + fraction * (high - low)
        else:
            scaled = low + (fraction * (high - low + 1)).long().double()
        return torch.minimum(torch.maximum(scaled, low), high)
    if is_mixed:
        scores = values.split(choice_counts(part).tolist(), dim=1)
        values = torch.stack([each.argmax(1) for each in scores], dim=1)
    start = torch.as_tensor(getattr(part, "start", 0)).long()
    return values.long().reshape(-1, *part.shape) + start


def _typed(value: Tensor, space: Space[Any]) -> Tensor:
    return value.to(torch.as_tensor(np.zeros(0, traced_type(space.dtype))).dtype)

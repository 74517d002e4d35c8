"""A policy as one torch module from raw observations to final actions, which ONNX can trace.

It does in torch what `Policy.predict` does in NumPy. `checking.py` holds the two together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from rlx.algorithms.policy import Policy
from rlx.envs.spaces.actions import choice_counts, width
from rlx.envs.spaces.nesting import Path, is_text, leaves, name_of

STATES = ("state_h", "state_c")


def tensor_name(prefix: str, path: Path) -> str:
    """The name of an input or an output: `observation`, or `observation/KEY` within a Dict."""
    return name_of((prefix, *path))


def batch_axis(name: str) -> int:
    """The axis of an input or an output that counts environments. An LSTM's layers come first."""
    return int(name.removeprefix("next_") in STATES)


class PolicyGraph(torch.nn.Module):
    """Takes the tensors of `example_inputs`, and gives those of `output_names`, in order."""

    def __init__(self, policy: Policy, declared: Sequence[Space[Any]]) -> None:
        super().__init__()
        self.network = policy.model.policy
        self._stages = policy.stages()
        self.algorithm = self._stages.algorithm
        self.observation_space, self.action_space = declared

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
        return inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        count = len(self.observed)
        observation, rest = self._observation(inputs[:count]), inputs[count:]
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
        return *self._action(action), *states

    def _observation(self, inputs: tuple[Tensor, ...]) -> Tensor | dict[str, Tensor]:
        statistics, adaptation, normalizer, _ = self._stages
        declared = dict(self.observed)
        raw = dict(zip(declared, inputs, strict=True))
        if statistics is not None:
            mean, spread = map(torch.as_tensor, statistics)
            raw[()] = ((raw[()].double() - mean.double()) / spread.double()).float()
        parts = {name_of(path): value for path, value in raw.items()}
        if adaptation and adaptation.observation.notes:
            parts = {
                key: _converted(raw[path], declared[path], leaf.space)
                if leaf.convert
                else raw[path]
                for key, (path, leaf) in adaptation.observation.parts.items()
            }
        if normalizer and normalizer.norm_obs:
            moments: Any = normalizer.obs_rms
            for key, each in (moments if isinstance(moments, dict) else {"": moments}).items():
                spread = torch.as_tensor(np.sqrt(each.var + normalizer.epsilon))
                scaled = ((parts[key].double() - torch.as_tensor(each.mean)) / spread).float()
                parts[key] = scaled.clamp(-normalizer.clip_obs, normalizer.clip_obs)
        for path, space in leaves(self.network.observation_space):
            value = parts[name_of(path)]
            if is_image_space(space) and tuple(map(int, value.shape[1:])) != space.shape:
                parts[name_of(path)] = value.permute(0, 3, 1, 2)
        return parts if isinstance(self.network.observation_space, spaces.Dict) else parts[""]

    def _action(self, action: Tensor) -> list[Tensor]:
        own, adaptation = self.network.action_space, self._stages.adaptation
        action = action.reshape(-1, *own.shape)
        if isinstance(own, spaces.Box):
            low, high = torch.as_tensor(own.low), torch.as_tensor(own.high)
            action = action.to(low.dtype)
            if self.network.squash_output:
                action = low + 0.5 * (action + 1.0) * (high - low)
            action = torch.minimum(torch.maximum(action, low), high)
        if not (adaptation and adaptation.action.notes):
            return [_typed(action, self.action_space)]
        rest, is_mixed = action.reshape(-1, int(np.prod(own.shape))), adaptation.action.is_mixed
        parts = []
        for _, part in leaves(self.action_space):
            count = width(part) if is_mixed else len(choice_counts(part))
            parts.append(_declared_part(rest[:, :count], part, is_mixed))
            rest = rest[:, count:]
        return parts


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
        return _typed(torch.minimum(torch.maximum(scaled, low), high), part)
    if is_mixed:
        scores = values.split(choice_counts(part).tolist(), dim=1)
        values = torch.stack([each.argmax(1) for each in scores], dim=1)
    start = torch.as_tensor(getattr(part, "start", 0)).long()
    return _typed(values.long().reshape(-1, *part.shape) + start, part)


def _typed(value: Tensor, space: Space[Any]) -> Tensor:
    return value.to(torch.as_tensor(np.zeros(0, space.dtype)).dtype)

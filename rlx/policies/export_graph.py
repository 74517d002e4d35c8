"""A policy as one torch module, from raw observations to final actions, that ONNX can trace.

The module does in torch what `Policy.predict` does in NumPy. Each export checks that they agree.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from rlx.algorithms.policy import by_key
from rlx.algorithms.sb3.inference import deterministic_action, deterministic_recurrent_action
from rlx.envs.adaptation import LeafPath, choice_counts, leaves, mixed_width, path_name
from rlx.policies.export_check import LSTM_STATES, Interface, tensor_name
from rlx.policies.export_wrappers import cast, clip, measure


class PolicyGraph(torch.nn.Module):
    """The deterministic policy.

    `forward` takes tensors in the order of the interface's `example_inputs`, and returns them in
    the order of its `output_names`.
    """

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface = interface
        self.policy = policy = interface.policy
        self.network: Any = policy.model.policy  # as a submodule, so that the tracer finds weights
        self._input_names = list(interface.example_inputs(1))
        self._observation_wrappers = [measure(wrapper) for wrapper in policy.wrappers.observations]
        self._action_wrappers = [measure(wrapper) for wrapper in policy.wrappers.actions]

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
        part_spaces = [space for _, space in self.interface.action_parts]
        return *map(cast, parts, part_spaces), *states

    def _network_observation(self, inputs: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
        """Apply the wrappers, the adaptation and the normaliser, and put image channels first."""
        paths = [path for path, _ in self.interface.observation_parts]
        raw = {path: inputs[tensor_name("observation", path)] for path in paths}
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
        declared = dict(leaves(self.interface.wrapped_observation_space))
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
        return clip(action, low, high)

    def _unadapt_action(self, action: Tensor) -> list[Tensor]:
        """Split the network's action into the arrays of the declared action space."""
        adaptation = self.policy.adaptation
        if not (adaptation and adaptation.action.notes):
            return [action]
        is_mixed = adaptation.action.is_mixed
        remaining = action.reshape(-1, int(np.prod(self.network.action_space.shape)))
        parts = []
        for _, space in leaves(self.interface.wrapped_action_space):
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
            return clip(low + fraction * (high - low), low, high)
        return clip(low + (fraction * (high - low + 1)).long().double(), low, high)
    if is_mixed:
        choices = values.split(choice_counts(space).tolist(), dim=1)
        values = torch.stack([scores.argmax(1) for scores in choices], dim=1)
    start = torch.as_tensor(getattr(space, "start", 0)).long()
    return values.long().reshape(-1, *(space.shape or ())) + start

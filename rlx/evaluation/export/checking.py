"""Playing episodes through onnxruntime, and comparing each step with the policy."""

import itertools
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime

from rlx.algorithms.policy import Policy
from rlx.envs.spaces.nesting import leaves, nested, pick
from rlx.errors import RunError
from rlx.evaluation.export.graph import STATES, PolicyGraph, batch_axis, tensor_name

_TOLERANCE = 1e-3  # as a fraction of an action's range
# Rounding may tip the choice between two actions that are all but equally good.
_MOST_TIES = 0.002
_BATCH = 5


@dataclass
class Agreement:
    """How an exported file compared with its policy."""

    episodes: int = 0
    steps: int = 0
    ties: int = 0  # steps on which a discrete choice differed
    largest_difference: float = 0.0  # in a continuous action or the recurrent state


def check(
    model: bytes,
    graph: PolicyGraph,
    policy: Policy,
    env: gym.Env[Any, Any],
    seeds: list[int],
    max_steps: int,
) -> Agreement:
    """Let the file play an episode from each seed. Raises RunError unless it acts as the policy."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    # The exporter drops an input that the policy ignores.
    needed = [each.name for each in session.get_inputs()]

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = session.run(graph.output_names, {name: inputs[name] for name in needed})
        return dict(zip(graph.output_names, outputs, strict=True))

    agreement, inputs = Agreement(), graph.example_inputs(1)
    first_steps: list[tuple[dict[str, np.ndarray], dict[str, np.ndarray]]] = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        for step in range(max_steps):
            inputs = inputs | _observed(graph, env, observation, step)
            outputs = run(inputs)
            _compare(outputs, _expected(graph, policy, observation, inputs), graph, agreement)
            agreement.steps += 1
            first_steps += [(inputs, outputs)] * (len(first_steps) < _BATCH)
            inputs = inputs | {name: outputs[f"next_{name}"] for name in STATES if name in inputs}
            observation, _, terminated, truncated, _ = env.step(_action(graph, outputs))
            if terminated or truncated:
                break
        agreement.episodes += 1
    singly = agreement.ties
    batch, expected = (_stacked([each[side] for each in first_steps]) for side in (0, 1))
    _compare(run(batch), expected, graph, agreement)
    if agreement.ties > _MOST_TIES * agreement.steps or agreement.largest_difference > _TOLERANCE:
        raise RunError(
            f"The exported policy acts otherwise than the trained one: in {agreement.steps:,} "
            f"steps, {singly} choices differ, and numbers by up to "
            f"{agreement.largest_difference:.2g} of their range. Nothing was written. ONNX follows "
            "only torch's operations on tensors: look for a branch, a random draw or NumPy in your "
            "network, or a predict() of your own."
        )
    return agreement


def _observed(
    graph: PolicyGraph, env: gym.Env[Any, Any], observation: Any, step: int
) -> dict[str, np.ndarray]:
    inputs = {
        tensor_name("observation", path): np.array([pick(observation, path)], space.dtype)
        for path, space in graph.observed
    }
    inputs["episode_step"] = np.array([step], np.int64)
    if graph.algorithm.recurrent:
        inputs["episode_start"] = np.array([step == 0])
    if graph.algorithm.masked:
        inputs["action_masks"] = np.array(env.get_wrapper_attr("action_masks")(), bool).reshape(
            1, -1
        )
    return inputs


def _expected(
    graph: PolicyGraph, policy: Policy, observation: Any, inputs: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    state = tuple(inputs[name] for name in STATES if name in inputs) or None
    starts, masks = inputs.get("episode_start"), inputs.get("action_masks")
    step = inputs["episode_step"][0]
    action, state = policy.predict(observation, state, starts, True, masks, step)
    parts = [np.array([pick(action, path)]) for path, _ in leaves(graph.action_space)]
    return dict(zip(graph.output_names, [*parts, *(state or ())], strict=True))


def _compare(
    outputs: dict[str, np.ndarray],
    expected: dict[str, np.ndarray],
    graph: PolicyGraph,
    agreement: Agreement,
) -> None:
    parts: list[Any] = [space for _, space in leaves(graph.action_space)]
    differs = False
    for name, space in itertools.zip_longest(graph.output_names, parts):
        ours, theirs = outputs[name], expected[name]
        if ours.shape != theirs.shape:
            raise RunError(f"The exported {name} has the shape {ours.shape}, not {theirs.shape}.")
        if ours.dtype.kind != "f":
            differs |= bool((ours != theirs).any())
            continue
        size = np.maximum(1, np.abs(theirs)) if space is None else space.high - space.low
        gaps = np.abs(ours - theirs) / np.maximum(size, 1e-30, dtype=float)
        largest = float(np.nan_to_num(gaps, nan=np.inf).max())
        agreement.largest_difference = max(agreement.largest_difference, largest)
    agreement.ties += differs


def _action(graph: PolicyGraph, outputs: dict[str, np.ndarray]) -> Any:
    parts = iter(outputs.values())
    return nested(graph.action_space, lambda _: next(parts)[0])


def _stacked(steps: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {
        name: np.concatenate([each[name] for each in steps], axis=batch_axis(name))
        for name in steps[0]
    }

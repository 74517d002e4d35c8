"""Export a saved policy to ONNX: trace it, then check the result by playing episodes with it."""

import contextlib
import io
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import torch

from rlx.algorithms.policy import Policy
from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.envs.adaptation import build_nested, leaves, value_at
from rlx.envs.families import family_module
from rlx.envs.quick_check import trial_backend
from rlx.envs.seeding import evaluation_seed, seeded_global_rng
from rlx.envs.state import load_state
from rlx.envs.vector.first_copy import FirstCopy
from rlx.envs.vector.pool import EnvPool
from rlx.envs.wrappers import with_step_limit
from rlx.errors import RunError
from rlx.policies.export_graph import (
    LSTM_STATES,
    PolicyGraph,
    batch_axis,
    can_trace,
    tensor_name,
    traced_dtype,
)
from rlx.policies.loading import SavedPolicy

_OPSET = 17
_TRACED_BATCH_SIZE = 2  # a trace could take a batch size of one for a constant, unnoticed
_CHECKED_BATCH_SIZE = 5
_TOLERANCE = 1e-3  # as a fraction of an action's range
# Rounding may tip the choice between two actions that are almost equally good.
_MAX_TIE_RATE = 0.002

Arrays = dict[str, np.ndarray]  # the inputs or the outputs of the file, by name


@dataclass
class Agreement:
    """How closely an exported file followed its policy."""

    episodes: int = 0
    steps: int = 0
    ties: int = 0  # steps on which a discrete choice differed
    largest_difference: float = 0.0  # in a continuous action or the recurrent state


@dataclass(frozen=True)
class Export:
    """A checked ONNX model, and what its user has to know about it."""

    content: bytes
    step: int
    inputs: list[str]  # as "name type[shape]"
    outputs: list[str]
    outside: list[str]  # the wrappers that are not in the file
    agreement: Agreement


def export(saved: SavedPolicy, episodes: int, max_steps: int, *, partial: bool = False) -> Export:
    """Trace the deterministic policy, and check it on `episodes` of at most `max_steps` steps.

    With `partial`, a wrapper that the policy needs may stay outside the file.
    """
    config = saved.config
    remedy = None if partial else "Add partial=true for a file that leaves that to its user."
    seeds = [evaluation_seed(config.seed, episode) for episode in range(episodes)]
    with saved.playing() as loaded:
        policy = saved.for_raw_env(loaded, remedy, can_trace)
        step = policy.model.num_timesteps
        with (
            seeded_global_rng(seeds[0]),
            _deployment_env(config, policy) as env,
            # Entered last, since the environment's module may turn warnings into errors.
            warnings.catch_warnings(action="ignore"),
        ):
            graph = PolicyGraph(policy, env.observation_space, env.action_space).eval()
            model = _trace(graph)
            onnx.helper.set_model_props(
                model,
                {"env": config.env.env_id, "step": str(step), "outside": "; ".join(policy.outside)},
            )
            content = model.SerializeToString()
            agreement = _ExportCheck(content, graph).run(env, seeds, max_steps)
    inputs = [_describe_tensor(tensor) for tensor in model.graph.input]
    outputs = [_describe_tensor(tensor) for tensor in model.graph.output]
    return Export(content, step, inputs, outputs, policy.outside, agreement)


@contextlib.contextmanager
def _deployment_env(config: TrainConfig, policy: Policy) -> Iterator[gym.Env]:
    """Yield the environment as the file's user has it: with only the wrappers that stay outside."""
    if not isinstance(config.env, GymConfig):
        backend = trial_backend(config.env, config.hardware)
        with FirstCopy(EnvPool(config.env, 1, backend)) as env:
            yield env
        return
    with family_module(config.env).make_raw_env(config.env) as raw:
        raw.reset(seed=0)  # load_state_dict may need what a reset sets up
        load_state(raw.unwrapped, policy.env_state)
        yield with_step_limit(policy.wrap(raw), config.env.max_episode_steps)


def _trace(graph: PolicyGraph) -> onnx.ModelProto:
    inputs, file = graph.example_inputs(_TRACED_BATCH_SIZE), io.BytesIO()
    tensors = tuple(torch.as_tensor(x.astype(traced_dtype(x.dtype))) for x in inputs.values())
    try:
        torch.onnx.export(
            graph,
            tensors,
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=graph.output_names,
            dynamic_axes={
                name: {batch_axis(name): "batch"} for name in (*inputs, *graph.output_names)
            },
            opset_version=_OPSET,
            dynamo=False,  # the tracer follows SB3's distributions, and needs no further package
        )
    except Exception as error:
        raise RunError(
            f"torch cannot write this policy as ONNX: {str(error).splitlines()[0]} "
            "Replace that operation in your network, or ship model.zip."
        ) from None
    model = onnx.load_from_string(file.getvalue())
    # The tracer marks some fixed sizes of the outputs as unknown.
    for output, example in zip(model.graph.output, graph(*tensors), strict=True):
        shape: list[int | str] = list(example.shape)
        shape[batch_axis(output.name)] = "batch"
        element_type = output.type.tensor_type.elem_type
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, element_type, shape))
    dtypes = {name: value.dtype for name, value in inputs.items()}
    for path, space in leaves(graph.action_space):
        dtypes[tensor_name("action", path)] = np.dtype(space.dtype)
    _restore_dtypes(model.graph, dtypes)
    return model


def _restore_dtypes(graph: onnx.GraphProto, dtypes: dict[str, np.dtype]) -> None:
    """Add a cast to each input and output that was traced in another type than its own."""
    for value in *graph.input, *graph.output:
        if (dtype := dtypes.get(value.name)) is None or traced_dtype(dtype) == dtype:
            continue
        outer, inner = value.name, f"{value.name}:traced"
        for node in graph.node:
            for names in node.input, node.output:
                names[:] = [inner if name == outer else name for name in names]
        traced_type = value.type.tensor_type.elem_type
        own_type = value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        if value in graph.input:
            graph.node.insert(0, onnx.helper.make_node("Cast", [outer], [inner], to=traced_type))
        else:
            graph.node.append(onnx.helper.make_node("Cast", [inner], [outer], to=own_type))


def _describe_tensor(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
    return f"{value.name} {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]"


class _ExportCheck:
    """Plays episodes with an ONNX model, and compares each of its steps with the policy."""

    def __init__(self, content: bytes, graph: PolicyGraph) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3  # errors only
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        # The tracer drops an input that the policy ignores.
        self._input_names = [value.name for value in self._session.get_inputs()]
        self._graph = graph
        self._action_parts = list(leaves(graph.action_space))
        self._agreement = Agreement()
        # The first few steps are run again as one batch.
        self._first_inputs: list[Arrays] = []
        self._first_outputs: list[Arrays] = []

    def run(self, env: gym.Env, seeds: list[int], max_steps: int) -> Agreement:
        """Play an episode from each seed. Raises RunError unless the model acts as the policy."""
        # The LSTM states carry over between episodes, to check that episode_start clears them.
        inputs = self._graph.example_inputs(1)
        for seed in seeds:
            inputs = self._play_episode(env, seed, max_steps, inputs)
        agreement, ties_in_episodes = self._agreement, self._agreement.ties
        self._compare(self._infer(_batch(self._first_inputs)), _batch(self._first_outputs))
        has_many_ties = agreement.ties > _MAX_TIE_RATE * agreement.steps
        if has_many_ties or agreement.largest_difference > _TOLERANCE:
            raise RunError(
                f"The exported policy acts differently from the trained one: in {agreement.steps:,}"
                f" steps, {ties_in_episodes} choices differ, and numbers by up to "
                f"{agreement.largest_difference:.2g} of their range. Nothing was written. ONNX "
                "follows only torch's operations on tensors: look for a branch, a random draw or "
                "NumPy in your network, or a predict() of your own."
            )
        return agreement

    def _play_episode(self, env: gym.Env, seed: int, max_steps: int, inputs: Arrays) -> Arrays:
        """Play one episode, and return the inputs with the LSTM states that it ends in."""
        observation, _ = env.reset(seed=seed)
        for step in range(max_steps):
            inputs = inputs | self._observe(env, observation, step)
            outputs = self._infer(inputs)
            self._compare(outputs, self._ask_policy(observation, inputs))
            self._agreement.steps += 1
            if len(self._first_inputs) < _CHECKED_BATCH_SIZE:
                self._first_inputs.append(inputs)
                self._first_outputs.append(outputs)
            states = {name: outputs[f"next_{name}"] for name in LSTM_STATES if name in inputs}
            inputs = inputs | states
            observation, _, terminated, truncated, _ = env.step(self._action_from(outputs))
            if terminated or truncated:
                break
        self._agreement.episodes += 1
        return inputs

    def _observe(self, env: gym.Env, observation: object, step: int) -> Arrays:
        """Return the inputs that come from the environment, as a batch of one."""
        inputs = {
            tensor_name("observation", path): np.array([value_at(observation, path)], space.dtype)
            for path, space in self._graph.observation_parts
        }
        inputs["episode_step"] = np.array([step], np.int64)
        if self._graph.policy.algorithm.recurrent:
            inputs["episode_start"] = np.array([step == 0])
        if self._graph.policy.algorithm.masked:
            masks = env.get_wrapper_attr("action_masks")()
            inputs["action_masks"] = np.array(masks, bool).reshape(1, -1)
        return inputs

    def _infer(self, inputs: Arrays) -> Arrays:
        names = self._graph.output_names
        outputs = self._session.run(names, {name: inputs[name] for name in self._input_names})
        return dict(zip(names, outputs, strict=True))

    def _ask_policy(self, observation: Any, inputs: Arrays) -> Arrays:
        """Return the outputs that the ONNX model should give."""
        action, state = self._graph.policy.predict(
            observation,
            state=tuple(inputs[name] for name in LSTM_STATES if name in inputs) or None,
            episode_start=inputs.get("episode_start"),
            deterministic=True,
            action_masks=inputs.get("action_masks"),
            episode_step=inputs["episode_step"][0],
        )
        parts = [np.array([value_at(action, path)]) for path, _ in self._action_parts]
        return dict(zip(self._graph.output_names, [*parts, *(state or ())], strict=True))

    def _action_from(self, outputs: Arrays) -> object:
        parts = iter(outputs.values())
        return build_nested(self._graph.action_space, lambda _: next(parts)[0])

    def _compare(self, outputs: Arrays, expected_outputs: Arrays) -> None:
        """Add the differences in one step, or in one batch, to the agreement."""
        agreement, choice_differs = self._agreement, False
        action_spaces = [space for _, space in self._action_parts]
        for name, space in itertools.zip_longest(self._graph.output_names, action_spaces):
            actual, expected = outputs[name], expected_outputs[name]
            if actual.shape != expected.shape:
                raise RunError(
                    f"The exported {name} has the shape {actual.shape}, not {expected.shape}."
                )
            if actual.dtype.kind != "f":
                choice_differs |= bool((actual != expected).any())
                continue
            if isinstance(space, gym.spaces.Box):
                scale = np.maximum(space.high - space.low, 1e-30, dtype=float)
            else:  # an LSTM state
                scale = np.maximum(np.abs(expected), 1, dtype=float)
            difference = np.nan_to_num(np.abs(actual - expected) / scale, nan=np.inf).max()
            agreement.largest_difference = max(agreement.largest_difference, float(difference))
        agreement.ties += choice_differs


def _batch(steps: list[Arrays]) -> Arrays:
    return {
        name: np.concatenate([step[name] for step in steps], axis=batch_axis(name))
        for name in steps[0]
    }

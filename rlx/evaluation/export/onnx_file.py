"""From a saved policy to the contents of an ONNX file that has been checked."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import onnx
import torch

from rlx.algorithms.policy import Policy
from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.envs.checks.quick import trial_backend
from rlx.envs.families.gym import make_raw_env
from rlx.envs.global_rng import seeded_global_rng
from rlx.envs.seeds import evaluation_seed
from rlx.envs.spaces.nesting import leaves
from rlx.envs.state import load_state
from rlx.envs.vector.pool import EnvPool
from rlx.envs.wrappers import with_step_limit
from rlx.errors import RunError
from rlx.evaluation.export.checking import Agreement, check
from rlx.evaluation.export.graph import PolicyGraph, batch_axis, can_trace, tensor_name, traced_type
from rlx.evaluation.saved_policy import SavedPolicy

_OPSET = 17
# With a batch of one, a trace could take its size for a constant unnoticed.
_TRACED_BATCH = 2


@dataclass(frozen=True)
class Export:
    """An ONNX model, with what its user has to know."""

    content: bytes
    step: int
    inputs: list[str]  # each with its type and shape
    outputs: list[str]
    outside: list[str]
    agreement: Agreement


def export(saved: SavedPolicy, episodes: int, max_steps: int, *, partial: bool = False) -> Export:
    """Trace the deterministic policy, and check the result on some episodes."""
    config = saved.config
    remedy = None if partial else "Add partial=true for a file that leaves that to its user."
    with saved.playing() as loaded:
        policy = saved.for_raw_env(loaded, remedy, can_trace)
        outside = policy.outside
        seeds = [evaluation_seed(config.seed, each) for each in range(episodes)]
        with (
            seeded_global_rng(seeds[0]),
            _users_env(config, policy) as env,
            # Entered last, since the environment's module may turn warnings into errors.
            warnings.catch_warnings(action="ignore"),
        ):
            declared = env.observation_space, env.action_space
            graph = PolicyGraph(policy, declared).eval()
            model, step = _traced(graph), policy.model.num_timesteps
            facts = {"env": config.env.env_id, "step": str(step), "outside": "; ".join(outside)}
            onnx.helper.set_model_props(model, facts)
            content = model.SerializeToString()
            agreement = check(content, graph, policy, env, seeds, max_steps)
    inputs, outputs = (
        list(map(_described, side)) for side in (model.graph.input, model.graph.output)
    )
    return Export(content, step, inputs, outputs, outside, agreement)


@contextlib.contextmanager
def _users_env(config: TrainConfig, policy: Policy) -> Iterator[gym.Env[Any, Any]]:
    """One environment as the file's user has it: without what the file does itself."""
    if not isinstance(config.env, GymConfig):
        backend = trial_backend(config.env, config.hardware)
        with contextlib.closing(EnvPool(config.env, 1, backend)) as pool:
            yield _Single(pool)
        return
    with make_raw_env(config.env) as raw:
        raw.reset(seed=0)  # load_state_dict may need what a reset sets up
        load_state(raw.unwrapped, policy.env_state)
        yield with_step_limit(policy.wrap(raw), config.env.max_episode_steps)


def _traced(graph: PolicyGraph) -> onnx.ModelProto:
    inputs, file = graph.example_inputs(_TRACED_BATCH), io.BytesIO()
    tensors = tuple(torch.as_tensor(x.astype(traced_type(x.dtype))) for x in inputs.values())
    try:
        # The tracer follows SB3's distributions as they are, and needs no further package.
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
            dynamo=False,
        )
    except Exception as error:
        raise RunError(
            f"torch cannot write this policy as ONNX: {str(error).splitlines()[0]} "
            "Replace that operation in your network, or ship model.zip."
        ) from None
    model = onnx.load_from_string(file.getvalue())
    # The tracer leaves some sizes unknown that are not.
    for output, example in zip(model.graph.output, graph(*tensors), strict=True):
        shape: list[int | str] = list(example.shape)
        shape[batch_axis(output.name)] = "batch"
        kind = output.type.tensor_type.elem_type
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, kind, shape))
    types: dict[str, Any] = {name: value.dtype for name, value in inputs.items()}
    types |= {tensor_name("action", path): x.dtype for path, x in leaves(graph.action_space)}
    _restore_types(model.graph, types)
    return model


def _restore_types(graph: onnx.GraphProto, types: dict[str, Any]) -> None:
    """Give the inputs and outputs that were traced in another type their own, through a cast."""
    for value in *graph.input, *graph.output:
        if (dtype := types.get(value.name)) is None or traced_type(dtype) == dtype:
            continue
        name, inner, tensor = value.name, f"{value.name}:traced", value.type.tensor_type
        for node in graph.node:
            for names in node.input, node.output:
                names[:] = [inner if each == name else each for each in names]
        traced, tensor.elem_type = tensor.elem_type, onnx.helper.np_dtype_to_tensor_dtype(dtype)
        if value in graph.input:
            graph.node.insert(0, onnx.helper.make_node("Cast", [name], [inner], to=traced))
        else:
            graph.node.append(onnx.helper.make_node("Cast", [inner], [name], to=tensor.elem_type))


def _described(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(each.dim_param or str(each.dim_value) for each in tensor.shape.dim)
    return f"{value.name} {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]"


class _Single(gym.Env[Any, Any]):
    """A simulator that rlx has only as a vector of environments."""

    def __init__(self, pool: EnvPool) -> None:
        self._pool = pool
        self.observation_space, self.action_space = pool.observation_space, pool.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._pool.reset({0: seed or 0})[0], {}

    def step(self, action: Any) -> Any:
        step = self._pool.step(np.array([action]), {})
        is_over = any(end.game_over for end in step.ends)
        return np.array(step.observations)[0], float(step.scores[0]), is_over, False, {}

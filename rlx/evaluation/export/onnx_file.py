"""From a saved policy to the contents of an ONNX file that has been checked."""

import io
import warnings
from dataclasses import dataclass

import onnx
import torch

from rlx.envs.global_rng import seeded_global_rng
from rlx.envs.seeds import evaluation_seed
from rlx.errors import RunError
from rlx.evaluation.export.checking import Agreement, check
from rlx.evaluation.export.graph import PolicyGraph, batch_axis
from rlx.evaluation.export.raw_env import raw_env, stays_outside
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


def export(saved: SavedPolicy, episodes: int, max_steps: int) -> Export:
    """Trace the deterministic policy, and check the result on some episodes."""
    config = saved.config
    with saved.playing() as policy, warnings.catch_warnings(action="ignore"):
        policy.take_over_normalization()
        normalizes = policy.stages().wrapper_statistics is not None
        outside = stays_outside(config.env, normalizes=normalizes)
        seeds = [evaluation_seed(config.seed, each) for each in range(episodes)]
        with seeded_global_rng(seeds[0]), raw_env(saved, normalizes=normalizes) as env:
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


def _traced(graph: PolicyGraph) -> onnx.ModelProto:
    inputs, file = graph.example_inputs(_TRACED_BATCH), io.BytesIO()
    tensors = tuple(map(torch.as_tensor, inputs.values()))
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
    return model


def _described(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    shape = ", ".join(each.dim_param or str(each.dim_value) for each in tensor.shape.dim)
    return f"{value.name} {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]"

"""Export to ONNX: trace the policy, and play the result through onnxruntime."""

import io

import numpy as np
import onnx
import onnxruntime
import torch

from rlx.errors import RunError
from rlx.policies.export_check import (
    Arrays,
    Export,
    ExportCheck,
    Infer,
    Interface,
    batch_axis,
    tensor_name,
)
from rlx.policies.export_graph import PolicyGraph
from rlx.policies.export_wrappers import traced_dtype

_OPSET = 17
_TRACED_BATCH_SIZE = 2  # a trace could take a batch size of one for a constant, unnoticed


def export_onnx(interface: Interface, check: ExportCheck, env_id: str) -> Export:
    """Return the policy as an ONNX model that has passed the check."""
    step, outside = interface.policy.model.num_timesteps, interface.policy.outside
    model = _trace(interface)
    onnx.helper.set_model_props(
        model, {"env": env_id, "step": str(step), "outside": "; ".join(outside)}
    )
    content = model.SerializeToString()
    agreement = check.run(_load(content, interface.output_names))
    agreement.require_close(
        "ONNX follows only torch's operations on tensors: look for a branch, a random draw or "
        "NumPy in your network, or a predict() of your own."
    )
    inputs = [_describe_tensor(tensor) for tensor in model.graph.input]
    outputs = [_describe_tensor(tensor) for tensor in model.graph.output]
    return Export(content, step, inputs, outputs, outside, agreement)


def _trace(interface: Interface) -> onnx.ModelProto:
    graph = PolicyGraph(interface).eval()
    inputs, file = interface.example_inputs(_TRACED_BATCH_SIZE), io.BytesIO()
    tensors = tuple(torch.as_tensor(x.astype(traced_dtype(x.dtype))) for x in inputs.values())
    try:
        torch.onnx.export(
            graph,
            tensors,
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=interface.output_names,
            dynamic_axes={
                name: {batch_axis(name): "batch"} for name in (*inputs, *interface.output_names)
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
    for path, space in interface.action_parts:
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


def _load(content: bytes, output_names: list[str]) -> Infer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    # The tracer drops an input that the policy ignores.
    input_names = [value.name for value in session.get_inputs()]

    def infer(inputs: Arrays) -> Arrays:
        outputs = session.run(output_names, {name: inputs[name] for name in input_names})
        return dict(zip(output_names, outputs, strict=True))

    return infer

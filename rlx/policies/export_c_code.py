"""A policy as the C function `policy`, from raw observations to final actions.

The function does what `Policy.predict` does, with one loop for each stage. As there, the network
computes in floats, and the stages around it in doubles: a float would lose a small change in a
large reading before the normaliser has subtracted the mean.
"""

import collections
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from sb3_contrib.common.torch_layers import BatchRenorm1d
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from torch import nn

from rlx.agents.categorical import Support
from rlx.algorithms.policy import by_key
from rlx.algorithms.sb3.mlp import Mlp, UnsupportedNetwork
from rlx.analysis.text import printable
from rlx.envs.adaptation import LeafPath, choice_counts, leaves, mixed_width, path_name
from rlx.envs.wrapper_functions import Conversion
from rlx.policies.export_check import Arrays, Interface, tensor_name
from rlx.policies.export_wrappers import Lookup, measure

# The file gets only those that it calls, since compilers warn of the others. Each comparison is
# written so that a NaN reaches a continuous action, and never becomes an index.
_HELPERS = {
    "policy_clip": """\
static double policy_clip(double x, double low, double high) {
    return x < low ? low : x > high ? high : x;
}""",
    "policy_row": """\
/* The nearest of a table's rows. */
static int policy_row(double x, int rows) {
    return x >= rows - 1 ? rows - 1 : x > 0 ? (int)(x + 0.5) : 0;
}""",
    "policy_linear": """\
/* y = weight x + bias, where weight is [outputs][inputs]. */
static void policy_linear(const float *weight, const float *bias, const float *x, int inputs,
                          float *y, int outputs) {
    for (int i = 0; i < outputs; i++) {
        float sum = 0.0f;
        for (int j = 0; j < inputs; j++)
            sum += *weight++ * x[j];
        y[i] = sum + bias[i];
    }
}""",
    "policy_layer_norm": """\
static void policy_layer_norm(float *x, int size, float epsilon) {
    float mean = 0.0f, variance = 0.0f;
    for (int i = 0; i < size; i++)
        mean += x[i] / (float)size;
    for (int i = 0; i < size; i++)
        variance += (x[i] - mean) * (x[i] - mean) / (float)size;
    for (int i = 0; i < size; i++)
        x[i] = (x[i] - mean) / sqrtf(variance + epsilon);
}""",
    "policy_mean": """\
/* The mean of a distribution, given the logit of each of its atoms. */
static float policy_mean(const float *logits, const float *atoms, int count) {
    float highest = logits[0], total = 0.0f, sum = 0.0f;
    for (int i = 1; i < count; i++)
        highest = logits[i] > highest ? logits[i] : highest;
    for (int i = 0; i < count; i++) {
        const float share = expf(logits[i] - highest);
        total += share;
        sum += share * atoms[i];
    }
    return sum / total;
}""",
    "policy_argmax": """\
/* The first of the best choices. */
static int policy_argmax(const float *scores, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (scores[i] > scores[best])
            best = i;
    return best;
}""",
    "policy_legal_argmax": """\
/* The first of the best legal choices, or 0 if none is legal. */
static int policy_legal_argmax(const float *scores, const REAL *legal, int count) {
    int best = -1;
    for (int i = 0; i < count; i++)
        if (legal[i] != 0 && (best < 0 || scores[i] > scores[best]))
            best = i;
    return best < 0 ? 0 : best;
}""",
}
_BYTES = {"float": 4, "double": 8}
_NUMBERS_PER_LINE = {"float": 5, "double": 3, "int": 12}


@dataclass(frozen=True)
class Span:
    """Consecutive numbers in a C array. As text, it is the number that a loop's `i` picks."""

    array: str
    size: int
    start: int = 0

    def __str__(self) -> str:
        return self.at("i")

    def at(self, index: str) -> str:
        """Return the C expression for one of the numbers."""
        return f"{self.array}[{self.start} + {index}]" if self.start else f"{self.array}[{index}]"

    def part(self, start: int, size: int) -> "Span":
        """Return `size` of the numbers, from `start` on."""
        return Span(self.array, size, self.start + start)


def _lay_out(array: str, examples: Arrays) -> dict[str, Span]:
    """Return the places of named arrays that follow one another in one C array."""
    spans, start = {}, 0
    for name, example in examples.items():
        spans[name] = Span(array, example.size, start)
        start += example.size
    return spans


def comment_text(text: str) -> str:
    """Return text that can neither end a C comment, nor open one, nor form a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable(text))


def _literal(value: float, c_type: str = "double") -> str:
    """Return a C constant that reads back as exactly `value`."""
    if c_type == "int":
        return str(int(value))
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{value:#.9g}f" if c_type == "float" else repr(float(value))


class _Function:
    """The statements of a C function, and the constants that they read."""

    def __init__(self) -> None:
        self.constants: list[str] = []
        self.statements: list[str] = []
        self.stack_bytes = 0
        self._uses = collections.Counter[str]()

    def section(self, title: str) -> None:
        self.statements += ["", f"/* {comment_text(title)} */"]

    def table(self, name: str, values: ArrayLike, c_type: str = "double") -> Span:
        """Add a constant array."""
        name = self._unique(f"policy_{name}")
        numbers = [_literal(value, c_type) for value in np.ravel(values).tolist()]
        width = _NUMBERS_PER_LINE[c_type]
        rows = [", ".join(numbers[at : at + width]) for at in range(0, len(numbers), width)]
        body = "".join(f"    {row},\n" for row in rows)
        self.constants.append(f"static const {c_type} {name}[{len(numbers)}] = {{\n{body}}};")
        return Span(name, len(numbers))

    def constant(self, name: str, values: ArrayLike, c_type: str = "double") -> str:
        """Return the expression for the `i`th of some values: a literal, if they are all equal."""
        flat = np.ravel(values)
        if (flat == flat[0]).all():
            return f"({_literal(flat[0], c_type)})" if flat[0] < 0 else _literal(flat[0], c_type)
        return str(self.table(name, flat, c_type))

    def declare(self, name: str, size: int, c_type: str = "double") -> Span:
        """Add a local array."""
        name = self._unique(name)
        self.statements.append(f"{c_type} {name}[{size}];")
        self.stack_bytes += size * _BYTES[c_type]
        return Span(name, size)

    def assign(self, target: Span, expression: str) -> Span:
        """Set each number of `target` to an expression in `i`."""
        loop = f"for (int i = 0; i < {target.size}; i++)"
        self.statements += [loop, f"    {target} = {expression};"]
        return target

    def compute(self, name: str, size: int, expression: str) -> Span:
        """Add a local array of doubles, and fill it."""
        return self.assign(self.declare(name, size), expression)

    def _unique(self, name: str) -> str:
        self._uses[name] += 1
        return f"{name}_{self._uses[name]}"


class PolicyCode:
    """The C code of a deterministic policy.

    Attributes:
        real: The type of the function's two arrays: "float" or "double".
        inputs: Where each input of the interface lies in the array `observation`.
        outputs: Where each output lies in the array `action`.
    """

    def __init__(self, interface: Interface, mlp: Mlp, real: str) -> None:
        self.real = real
        self.inputs = _lay_out("observation", interface.example_inputs(1))
        parts = interface.action_parts
        self.outputs = _lay_out(
            "action",
            {tensor_name("action", path): np.zeros(part.shape or ()) for path, part in parts},
        )
        self.prototype = f"void policy(const {real} *observation, {real} *action)"
        self._interface, self._policy = interface, interface.policy
        self._network: Any = interface.policy.model.policy
        self._c = _Function()

        values = self._features(mlp.keys)
        self._c.section("The network.")
        for layer in mlp.layers:
            values = self._layer(layer, values)
        self._write_actions(values)

    @property
    def stack_bytes(self) -> int:
        """The size of the function's local arrays."""
        return self._c.stack_bytes

    def definitions(self) -> str:
        """Return the constants, the helpers and the function."""
        body = "\n".join(f"    {line}".rstrip() for line in self._c.statements[1:])
        code = re.sub(r"/\*.*\*/", "", body)  # a comment may hold any text of the user's
        helpers = [
            helper.replace("REAL", self.real)
            for name, helper in _HELPERS.items()
            if f"{name}(" in code
        ]
        return "\n\n".join([*self._c.constants, *helpers, f"{self.prototype} {{\n{body}\n}}\n"])

    # From the observation to the network.

    def _features(self, keys: list[str]) -> Span:
        """Fill the first layer's inputs."""
        c, seen = self._c, by_key(self._network.observation_space)
        c.section("The observation, as the network saw it in training.")
        sizes = [get_flattened_obs_dim(seen[key]) for key in keys]
        features, start = c.declare("features", int(sum(sizes)), "float"), 0
        for key, size in zip(keys, sizes, strict=True):
            if key:
                c.section(f"The part {key}.")
            values, space = self._adapted_part(key)
            values = self._normalize(key, values, space)
            self._encode(values, space.shape, seen[key], features.part(start, size))
            start += size
        return features

    def _adapted_part(self, key: str) -> tuple[Span, Space]:
        """Apply the wrappers and the adaptation to one array. Return it, and its space."""
        declared: dict[LeafPath, Any] = dict(leaves(self._interface.wrapped_observation_space))
        adaptation, leaf = self._policy.adaptation, None
        if adaptation and adaptation.observation.notes:
            path, leaf = adaptation.observation.parts[key]
        else:
            path = next(path for path in declared if path_name(path) == key)
        values, space = self.inputs[tensor_name("observation", path)], declared[path]
        for wrapper in self._policy.wrappers.observations:
            values = self._wrapper(wrapper, values)
        if leaf is None or leaf.convert is None:
            return values, space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            expression = f"(double){values} - {self._c.constant('start', space.start)}"
        elif leaf.space.dtype == np.uint8 and space.dtype != np.uint8:
            low, high = float(space.low.min()), float(space.high.max())
            scaled = f"({values} - ({low!r})) * {255 / (high - low)!r}"
            expression = f"rint(policy_clip({scaled}, 0.0, 255.0))"
        elif space.dtype == np.uint8 and leaf.space.dtype != np.uint8:
            expression = f"{values} / 255.0"
        else:  # only the shape changes
            return values, leaf.space
        return self._c.compute("adapted", values.size, expression), leaf.space

    def _normalize(self, key: str, values: Span, space: Space) -> Span:
        c, normalizer = self._c, self._policy.normalizer
        if not normalizer or key not in by_key(normalizer.obs_rms):
            return values
        statistics, limit = by_key(normalizer.obs_rms)[key], _literal(normalizer.clip_obs)
        mean, std = statistics.mean, np.sqrt(statistics.var + normalizer.epsilon)
        if self.real == "float" and values.array == "observation" and space.dtype == np.float64:
            # A number that never varied, such as 0.1, has next to no deviation. Rounded to a float
            # it would look like an outlier, unless its mean is rounded too.
            rounded = mean.astype(np.float32)
            is_constant = np.sqrt(statistics.var) < np.abs(np.spacing(rounded))
            mean = np.where(is_constant, rounded, mean)
        standard = f"({values} - {c.constant('mean', mean)}) / {c.constant('std', std)}"
        expression = f"policy_clip({standard}, -{limit}, {limit})"
        if key in self._policy.frame_ages:
            age = c.constant("frame_age", self._policy.frame_ages[key])
            expression = f"{age} > {self.inputs['episode_step'].at('0')} ? 0.0 : {expression}"
        return c.compute("normalized", values.size, expression)

    def _encode(
        self, values: Span, shape: tuple[int, ...] | None, space: Space, features: Span
    ) -> None:
        """Do what SB3 does to one array: make choices one-hot, and scale and transpose an image."""
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            start = 0
            for component, count in enumerate(choice_counts(space).tolist()):
                is_chosen = f"round({values.at(str(component))}) == i ? 1.0f : 0.0f"
                self._c.assign(features.part(start, count), is_chosen)
                start += count
        elif is_image_space(space):
            index = "i"
            if shape and shape != space.shape:  # the network has the channels first
                pixels, channels = shape[0] * shape[1], shape[2]
                index = f"i % {pixels} * {channels} + i / {pixels}"
            divisor = " / 255.0f" if self._network.normalize_images else ""
            self._c.assign(features, f"(float){values.at(index)}{divisor}")
        else:
            self._c.assign(features, f"(float){values}")

    def _wrapper(self, wrapper: Conversion, values: Span) -> Span:
        c, function = self._c, measure(wrapper)
        if isinstance(function, Lookup):
            table, size = c.table("lookup", function.rows), function.rows[0].size
            row = f"policy_row({values.at('0')} - ({function.start}.0), {len(function.rows)})"
            return c.compute("wrapped", size, table.at(f"{row} * {size} + i"))
        scale, shift = c.constant("scale", function.scale), c.constant("shift", function.shift)
        expression, target = f"{values} * {scale} + {shift}", function.target
        if function.clips:
            expression = self._clipped(expression, target.low, target.high)
        if target.low.dtype.kind != "f":
            expression = f"trunc({expression})"
        elif target.dtype != np.float64:
            expression = f"(float)({expression})"
        return c.compute("wrapped", values.size, expression)

    # The network.

    def _layer(self, layer: Any, x: Span) -> Span:
        """Apply a layer. Those that keep the size work in place."""
        c = self._c
        if type(layer) is nn.Linear:
            size = layer.out_features
            weight = c.table("weight", _array(layer.weight), "float").array
            bias = c.table("bias", _array(layer.bias, np.zeros(size)), "float").array
            y = c.declare("layer", size, "float")
            arguments = f"{weight}, {bias}, {x.array}, {x.size}, {y.array}, {size}"
            c.statements.append(f"policy_linear({arguments});")
            return y
        if type(layer) is Support:
            atoms = c.table("atoms", _array(layer.atoms), "float")
            call = f"policy_mean(&{x.at(f'i * {atoms.size}')}, {atoms.array}, {atoms.size})"
            return c.assign(c.declare("q_values", x.size // atoms.size, "float"), call)
        if type(layer) is nn.LayerNorm:
            epsilon = _literal(layer.eps, "float")
            c.statements.append(f"policy_layer_norm({x.array}, {x.size}, {epsilon});")
            return c.assign(x, self._scaled(str(x), layer.weight, layer.bias))
        if type(layer) is BatchRenorm1d:
            affine = (layer.scale, layer.bias) if layer.affine else (None, None)
            standard = self._standardized(x, layer.ra_mean, layer.ra_var, layer.eps)
            return c.assign(x, self._scaled(standard, *affine))
        if type(layer) is nn.BatchNorm1d and layer.running_var is not None:
            standard = self._standardized(x, layer.running_mean, layer.running_var, layer.eps)
            return c.assign(x, self._scaled(standard, layer.weight, layer.bias))
        return c.assign(x, _activation(layer, str(x)))

    def _standardized(self, x: Span, mean: Any, variance: Any, epsilon: float) -> str:
        center = self._c.constant("mean", _array(mean), "float")
        std = self._c.constant("std", _array((variance + epsilon).sqrt()), "float")
        return f"({x} - {center}) / {std}"

    def _scaled(self, expression: str, gain: Any, bias: Any) -> str:
        factor = self._c.constant("gain", _array(gain, 1.0), "float")
        return f"{expression} * {factor} + {self._c.constant('bias', _array(bias, 0.0), 'float')}"

    # From the network to the action.

    def _write_actions(self, scores: Span) -> None:
        self._c.section("The action, in the environment's units.")
        parts = self._unadapt(self._network_action(scores))
        for wrapper in self._policy.wrappers.actions:
            parts = [self._wrapper(wrapper, *parts)]
        for part, target, (_, space) in zip(
            parts, self.outputs.values(), self._interface.action_parts, strict=True
        ):
            expression = str(part)
            if self.real == "float" and isinstance(space, spaces.Box):
                low, high = _float_bounds(space)
                if (low != space.low).any() or (high != space.high).any():
                    expression = self._clipped(expression, low, high)
            self._c.assign(target, f"({self.real}){expression}")

    def _network_action(self, scores: Span) -> Span:
        """Turn the last layer's outputs into an action in the network's own space."""
        c, space = self._c, self._network.action_space
        if isinstance(space, spaces.Box):
            low, high = space.low.astype(float), space.high.astype(float)
            expression = str(scores)
            if self._network.squash_output:
                center = c.constant("center", (low + high) / 2)
                expression = f"{center} + {c.constant('half_range', (high - low) / 2)} * {scores}"
            return c.compute("chosen", scores.size, self._clipped(expression, low, high))
        masks = self.inputs.get("action_masks")
        if isinstance(space, spaces.MultiBinary) and not masks:  # one logit for each switch
            return c.compute("chosen", scores.size, f"{scores} > 0.0f ? 1.0 : 0.0")
        return self._choose(scores, choice_counts(space), masks)

    def _choose(self, scores: Span, counts: np.ndarray, masks: Span | None = None) -> Span:
        """Pick the best choice from each of several consecutive groups of scores."""
        count = self._c.constant("choices", counts, "int")
        first = self._c.constant("first_choice", np.cumsum(counts) - counts, "int")
        if masks:
            call = f"policy_legal_argmax(&{scores.at(first)}, &{masks.at(first)}, {count})"
        else:
            call = f"policy_argmax(&{scores.at(first)}, {count})"
        return self._c.compute("chosen", len(counts), call)

    def _unadapt(self, action: Span) -> list[Span]:
        """Split the network's action into the arrays of the declared action space."""
        c, adaptation = self._c, self._policy.adaptation
        if not (adaptation and adaptation.action.notes):
            return [action]
        parts, start, is_mixed = [], 0, adaptation.action.is_mixed
        for _, space in leaves(self._interface.wrapped_action_space):
            size = mixed_width(space) if is_mixed else len(choice_counts(space))
            values = action.part(start, size)
            start += size
            if isinstance(space, spaces.Box):
                parts.append(self._rescale(values, space))
                continue
            if is_mixed:
                scores = c.assign(c.declare("scores", size, "float"), f"(float){values}")
                values = self._choose(scores, choice_counts(space))
            if np.any(first := getattr(space, "start", 0)):
                values = c.compute("part", values.size, f"{values} + {c.constant('start', first)}")
            parts.append(values)
        return parts

    def _rescale(self, values: Span, space: spaces.Box) -> Span:
        """Map values from between -1 and 1 into a Box. Every integer gets an equal share."""
        c, is_float = self._c, space.low.dtype.kind == "f"
        low, high = space.low.astype(float), space.high.astype(float)
        width = c.constant("width", high - low if is_float else high - low + 1)
        scaled = f"{c.constant('low', low)} + ({values} + 1.0) / 2.0 * {width}"
        expression = self._clipped(scaled if is_float else f"floor({scaled})", low, high)
        return c.compute("part", values.size, expression)

    def _clipped(self, expression: str, low: np.ndarray, high: np.ndarray) -> str:
        bounds = f"{self._c.constant('low', low)}, {self._c.constant('high', high)}"
        return f"policy_clip({expression}, {bounds})"


def _activation(layer: Any, x: str) -> str:
    """Return the C expression for an activation of the float `x`."""

    def setting(name: str) -> str:
        return _literal(getattr(layer, name), "float")

    # A subclass may compute anything, so only these exact types count.
    match type(layer):
        case nn.Tanh:
            return f"tanhf({x})"
        case nn.ReLU:
            return f"{x} < 0.0f ? 0.0f : {x}"
        case nn.LeakyReLU:
            return f"{x} < 0.0f ? {setting('negative_slope')} * {x} : {x}"
        case nn.ELU:
            return f"{x} < 0.0f ? {setting('alpha')} * expm1f({x}) : {x}"
        case nn.SELU:
            return f"1.05070099f * ({x} < 0.0f ? 1.67326324f * expm1f({x}) : {x})"
        case nn.GELU if layer.approximate == "tanh":
            inner = f"0.797884561f * {x} * (1.0f + 0.044715f * {x} * {x})"
            return f"0.5f * {x} * (1.0f + tanhf({inner}))"
        case nn.GELU:
            return f"0.5f * {x} * (1.0f + erff(0.707106781f * {x}))"
        case nn.Sigmoid:
            return f"1.0f / (1.0f + expf(-{x}))"
        case nn.SiLU:
            return f"{x} / (1.0f + expf(-{x}))"
        case nn.Mish:
            return f"{x} * tanhf(log1pf(expf({x})))"
        case nn.Softplus:
            scaled = f"{setting('beta')} * {x}"
            smooth = f"log1pf(expf({scaled})) / {setting('beta')}"
            return f"{scaled} > {setting('threshold')} ? {x} : {smooth}"
        case nn.Softsign:
            return f"{x} / (1.0f + fabsf({x}))"
        case nn.Hardtanh | nn.ReLU6:
            low, high = setting("min_val"), setting("max_val")
            return f"{x} < {low} ? {low} : {x} > {high} ? {high} : {x}"
    raise UnsupportedNetwork(f"a layer of the type {type(layer).__name__}")


def _array(tensor: torch.Tensor | None, default: ArrayLike = ()) -> ArrayLike:
    return default if tensor is None else tensor.detach().numpy()


def _float_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the outermost floats within a Box. The nearest float to 0.1, say, lies above 0.1."""
    low, high = space.low.astype(np.float32), space.high.astype(np.float32)
    return (
        np.where(low < space.low, np.nextafter(low, high), low),
        np.where(high > space.high, np.nextafter(high, low), high),
    )

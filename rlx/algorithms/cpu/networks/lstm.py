"""LSTMs on NumPy arrays. Each pass through a layer, over all steps, is one call of `c/lstm.c`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.kernels import Pointer, ffi, floats
from rlx.algorithms.cpu.networks.parameters import FlatParameters


class LstmPass:
    """The arrays of a forward and a backward pass. The next batch of the same size reuses them.

    Attributes:
        outputs: The last layer's hidden state, as (member, row, unit).
        states: The state after each row, as (member, hidden or cell, layer, row, unit).
    """

    def __init__(self, layers: Sequence[Pointer], batch_size: int) -> None:
        n_layers, n_members, first = len(layers), len(layers[0]), layers[0][0]
        shape = (n_members, 2, n_layers, batch_size, first.units)
        self.states_before, self.states, self._state_grads = np.empty((3, *shape), np.float32)
        self._gates = np.empty((n_members, n_layers, batch_size, 4 * first.units), np.float32)
        self.inputs = np.empty((batch_size, first.inputs), np.float32)
        self.input_grad = np.empty((n_members, *self.inputs.shape), np.float32)
        self.outputs, self.output_grad = self.states[:, 0, -1], self._state_grads[:, 0, -1]
        self.sequences = ffi.new("Sequences *")
        self._bounds = np.empty(batch_size + 1, np.int64)
        self.sequences.bounds = ffi.from_buffer("int64_t[]", self._bounds)
        # For each layer, an array of the C struct with an entry for each member.
        self.pointers = [ffi.new("LstmPass[]", n_members) for _ in layers]
        for depth, member in np.ndindex(n_layers, n_members):
            self.pointers[depth][member].layer = layers[depth] + member
            for name, array in self._arrays(depth, member).items():
                setattr(self.pointers[depth][member], name, floats(array))

    def set_sequences(self, starts: np.ndarray, states: np.ndarray) -> None:
        """Say in which rows the sequences start, and with which states."""
        self.sequences.count = count = len(starts)
        self._bounds[:count], self._bounds[count] = starts, len(self.inputs)
        self.states_before[:, :, :, starts] = states

    def _arrays(self, depth: int, member: int) -> dict[str, np.ndarray]:
        before, after = self.states_before[member], self.states[member]
        grads = self._state_grads[member]
        return {
            "inputs": after[0, depth - 1] if depth else self.inputs,
            "input_grad": grads[0, depth - 1] if depth else self.input_grad[member],
            "hidden_before": before[0, depth],
            "cell_before": before[1, depth],
            "hidden": after[0, depth],
            "cell": after[1, depth],
            "hidden_grad": grads[0, depth],
            "cell_grad": grads[1, depth],
            "gates": self._gates[member, depth],
        }


class Lstm:
    """Computes `nn.LSTM` modules of one shape, its members, on the same inputs.

    Their parameters are in `flat`. The passes read a copy of the weights, which `load_weights`
    makes. The results are overwritten by the next batch of the same size.
    """

    def __init__(self, flat: FlatParameters, *members: nn.LSTM) -> None:
        self._flat = flat  # The C structs point into its memory, and into `_packed`.
        self._packed: list[torch.Tensor] = []
        self._library = kernels.library()
        self.n_members = len(members)
        self._layers = [
            ffi.new("LstmLayer[]", [self._describe_layer(member, depth) for member in members])
            for depth in range(members[0].num_layers)
        ]
        self._passes: dict[int, LstmPass] = {}

    def load_weights(self) -> None:
        """Make the next passes use the weights as they are now."""
        for layers in self._layers:
            self._library.lstm_pack(layers, self.n_members)

    def forward(self, inputs: np.ndarray, starts: np.ndarray, states: np.ndarray) -> LstmPass:
        """Run the forward pass on sequences that follow one another in the rows of `inputs`.

        `starts` has the first row of each sequence. `states` has its first state, as (member,
        hidden or cell, layer, sequence, unit).
        """
        lstm_pass = self._passes.get(len(inputs))
        if lstm_pass is None:
            lstm_pass = self._passes[len(inputs)] = LstmPass(self._layers, len(inputs))
        lstm_pass.inputs[...] = inputs
        lstm_pass.set_sequences(starts, states)
        for pointer in lstm_pass.pointers:
            self._library.lstm_forward(pointer, self.n_members, lstm_pass.sequences)
        return lstm_pass

    def backward(self, lstm_pass: LstmPass, *, input_grad: bool) -> None:
        """Backpropagate `lstm_pass.output_grad`, and store the weights' gradients in `flat.grad`.

        With `input_grad`, also fill `lstm_pass.input_grad`.
        """
        for depth, pointer in reversed(list(enumerate(lstm_pass.pointers))):
            needed = input_grad or depth > 0
            self._library.lstm_backward(pointer, self.n_members, lstm_pass.sequences, needed)

    def _describe_layer(self, module: nn.LSTM, depth: int) -> dict[str, object]:
        """Return the fields of a C `LstmLayer`."""
        inputs, units = module.hidden_size if depth else module.input_size, module.hidden_size
        # torch starts its memory at a cache line, so no vector of weights lies across two.
        self._packed.append(torch.empty(self._library.lstm_packed_size(inputs, units)))
        layer = {"inputs": inputs, "units": units, "packed": floats(self._packed[-1].numpy())}
        for name in "weight_ih", "weight_hh", "bias_ih", "bias_hh":
            arrays = self._flat.arrays(module.get_parameter(f"{name}_l{depth}"))
            layer[name], layer[f"{name}_grad"] = map(floats, arrays)
        return layer

"""The update of Rainbow, without autograd. `rlx/agents/rainbow.py` is the same in torch."""

import numpy as np
import torch
from torch.optim import Optimizer

from rlx.agents.prioritized_replay import PrioritizedBatch, PrioritizedReplayBuffer
from rlx.agents.rainbow import NoisyLinear, Rainbow, RainbowNetwork, RainbowPolicy, Stream
from rlx.algorithms.cpu.dqn import random_actions
from rlx.algorithms.cpu.networks import categorical, kernels
from rlx.algorithms.cpu.networks.convolutions import Forward
from rlx.algorithms.cpu.networks.dense import Mlp, MlpPass
from rlx.algorithms.cpu.networks.extractors import Observations
from rlx.algorithms.cpu.networks.kernels import ffi, floats
from rlx.algorithms.cpu.networks.parameters import FlatParameters
from rlx.algorithms.cpu.networks.policies import Network
from rlx.algorithms.cpu.off_policy import FastOffPolicyAgent, History
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup


class FastRainbowAgent(FastOffPolicyAgent):
    """Rainbow (Hessel et al., 2018). Outputs have the shape (sample, action, atom).

    SB3 itself copies the weights to the target network, during the rollout.
    """

    model: Rainbow

    def __init__(self, model: Rainbow, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(model, group)
        policy = model.policy
        self.online = _QNetwork(policy, policy.q_net, policy.optimizer)
        self.target = _QNetwork(policy, policy.q_net_target)
        self.networks, self.optimizers = [self.online, self.target], [self.online.optimizer]
        self._atoms = policy.support.atoms.numpy() if policy.distributional else None

    def explore(self, observations: Observations) -> np.ndarray:
        if np.random.rand() < self.model.exploration_rate:
            return random_actions(self.model)
        return self._greedy_actions(self.online(observations))

    def fast_update(self, gradient_steps: int, batch_size: int) -> History:
        model, buffer, rows = self.model, self.replay_buffer, np.arange(batch_size)
        assert isinstance(buffer, PrioritizedReplayBuffer)
        mean_losses = []
        for _ in range(gradient_steps):
            indices, batch = buffer.sample_by_priority(batch_size, model)
            next_outputs = self.target(batch.next_observations)
            choosing = self.online(batch.next_observations) if model.double else next_outputs
            next_outputs = next_outputs[rows, self._greedy_actions(choosing)]

            # Only the outputs of the actions that were taken have a gradient.
            outputs, backward = self.online.forward(batch.observations)
            taken = rows, batch.actions.ravel().astype(np.int64)
            losses, grad, errors = self._losses(outputs[taken], next_outputs, batch)
            output_grad = np.zeros_like(outputs)
            output_grad[taken] = grad * (batch.weights / batch_size)
            backward(output_grad)
            del backward  # Free the activations before the next ones are allocated.
            self.online.optimizer.step(model.max_grad_norm)
            buffer.update_priorities(indices, errors)
            mean_losses.append(float(losses.sum()) / batch_size)
            self.n_updates += 1
        return {"loss": mean_losses}

    def _greedy_actions(self, outputs: np.ndarray) -> np.ndarray:
        if self._atoms is None:
            return outputs[..., 0].argmax(axis=1)
        return categorical.softmax_and_mean(outputs, self._atoms)[1].argmax(axis=1)

    def _losses(
        self, outputs: np.ndarray, next_outputs: np.ndarray, batch: PrioritizedBatch
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each transition's loss, its gradient, and the error that sets its priority."""
        rewards = batch.rewards / self.model.reward_scale()
        if self._atoms is None:  # The Huber loss.
            errors = outputs - (rewards + batch.discounts * next_outputs)
            slopes = errors.clip(-1, 1)
            return slopes * (errors - 0.5 * slopes), slopes, errors.ravel()
        probabilities, _ = categorical.softmax_and_mean(next_outputs, self._atoms)
        targets = categorical.project(probabilities, self._atoms, rewards, batch.discounts)
        losses, grad = categorical.cross_entropy(outputs, targets)
        return losses, grad, losses


class _QNetwork(Network):
    """A `RainbowNetwork`. Each pass draws new noise."""

    def __init__(
        self, policy: RainbowPolicy, module: RainbowNetwork, optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(policy, module, optimizer)
        self._n_atoms = module.n_atoms
        self._trunk = Mlp(self.flat, module.trunk, for_acting=True)
        self._advantage = _NoisyMlp(self.flat, module.advantage)
        self._value = None if module.value is None else _NoisyMlp(self.flat, module.value)

    def __call__(self, observations: Observations) -> np.ndarray:
        return self._forward(self.extractor(observations))[0]

    def forward(self, observations: Observations) -> Forward:
        """Return the outputs and their backward function, which holds until the next pass."""
        features, extractor_backward = self.extractor.forward(observations)
        outputs, trunk, advantage, value = self._forward(features)

        def backward(output_grad: np.ndarray) -> None:
            if self._value and value:
                value_grad = output_grad.sum(axis=1)
                advantage_grad = output_grad - value_grad[:, None] / output_grad.shape[1]
                grad = self._value.backward(value, value_grad)
                grad += self._advantage.backward(advantage, advantage_grad)
            else:
                grad = self._advantage.backward(advantage, output_grad)
            needed = self.extractor.has_weights
            extractor_backward(self._trunk.backward(trunk, grad, input_grad=needed))

        return outputs, backward

    def _forward(self, features: np.ndarray) -> tuple[np.ndarray, MlpPass, MlpPass, MlpPass | None]:
        trunk = self._trunk.forward(features)
        advantage = self._advantage.forward(trunk.outputs)
        advantages = advantage.outputs.reshape(len(features), -1, self._n_atoms)
        if self._value is None:
            return advantages, trunk, advantage, None
        value = self._value.forward(trunk.outputs)
        offsets = value.outputs - advantages.sum(axis=1) / advantages.shape[1]
        return advantages + offsets[:, None], trunk, advantage, value


class _NoisyMlp:
    """A `Stream`, computed as an ordinary network on a noisy copy of its weights."""

    def __init__(self, flat: FlatParameters, stream: Stream) -> None:
        self._library = kernels.library()
        self._layers = []
        substitutes: dict[torch.Tensor, tuple[np.ndarray, np.ndarray]] = {}
        for layer in stream:
            if not isinstance(layer, NoisyLinear):
                continue
            noise = torch.empty(layer.in_features + layer.out_features)
            arrays = {"noise": noise.numpy()}
            for name in "weight", "bias":
                mean, std = layer.get_parameter(name), layer.get_parameter(f"{name}_std")
                arrays[name], arrays[f"{name}_grad"] = flat.arrays(mean)
                arrays[f"{name}_std"], arrays[f"{name}_std_grad"] = flat.arrays(std)
                arrays[f"noisy_{name}"] = np.empty_like(arrays[name])
                substitutes[mean] = arrays[f"noisy_{name}"], arrays[f"{name}_grad"]
            fields = {name: floats(array) for name, array in arrays.items()}
            sizes = {"inputs": layer.in_features, "outputs": layer.out_features}
            self._layers.append((noise, ffi.new("NoisyLayer *", fields | sizes)))
        self._mlp = Mlp(flat, stream, for_acting=True, substitutes=substitutes)

    def forward(self, inputs: np.ndarray) -> MlpPass:
        for noise, layer in self._layers:
            noise.normal_()
            self._library.noisy_forward(layer)
        return self._mlp.forward(inputs)

    def backward(self, mlp_pass: MlpPass, output_grad: np.ndarray) -> np.ndarray:
        """Store the gradients of the weights, and return that of the inputs."""
        rows = output_grad.reshape(len(output_grad), -1)
        input_grad = self._mlp.backward(mlp_pass, rows, input_grad=True)
        for _, layer in self._layers:
            self._library.noisy_backward(layer)
        return input_grad

"""Rainbow (Hessel et al., 2018, arXiv 1710.02298): DQN with six additions.

| Addition | What it does | Turned off by |
|---|---|---|
| Double | The online network picks the next action, and the target values it. | `double` |
| Dueling | One stream values the state, and another the advantage of each action. | `dueling` |
| Distributional | The network learns a distribution of returns. | `distributional` |
| Noisy | Learnt noise on the weights explores, in place of random actions. | `noisy` |
| n-step returns | A target sums several rewards. | `n_steps=1` |
| Prioritised replay | Transitions with a large loss are drawn more often. | `prioritized` |
"""

import itertools
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, Schedule
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.dqn import policies
from torch import Tensor, nn
from torch.nn import functional

from rlx.agents.categorical import Support, cross_entropy
from rlx.agents.prioritized_replay import (
    PrioritizedBatch,
    allowing_n_steps,
    prioritized_buffer_class,
    train_by_priority,
)

_ADAM_EPSILON = 1.5e-4


class NoisyLinear(nn.Linear):
    """A linear layer with factorised noise (Fortunato et al., 2018, arXiv 1706.10295).

    `weight` and `bias` are the means. The layer keeps no noise: each noisy call draws its own.
    """

    def __init__(self, in_features: int, out_features: int, noise_std: float) -> None:
        super().__init__(in_features, out_features)
        self.weight_std = nn.Parameter(torch.full_like(self.weight, noise_std / in_features**0.5))
        self.bias_std = nn.Parameter(torch.full_like(self.bias, noise_std / in_features**0.5))

    def with_noise(self, inputs: Tensor) -> Tensor:
        """Apply the layer with one draw of noise, which all rows share."""
        noise = torch.randn(self.in_features + self.out_features, device=inputs.device)
        noise = noise.sign() * noise.abs().sqrt()
        input_noise, output_noise = noise.split([self.in_features, self.out_features])
        weight = self.weight + self.weight_std * torch.outer(output_noise, input_noise)
        return functional.linear(inputs, weight, self.bias + self.bias_std * output_noise)


class Stream(nn.Sequential):
    """Layers that end in a network's advantages, or in its value of the state."""

    def outputs(self, inputs: Tensor, is_noisy: bool) -> Tensor:
        """Apply the layers. Without `is_noisy`, a noisy layer uses its means."""
        for layer in self:
            if is_noisy and isinstance(layer, NoisyLinear):
                inputs = layer.with_noise(inputs)
            else:
                inputs = layer(inputs)
        return inputs


class RainbowNetwork(BasePolicy):
    """A Q network. The last hidden layer of `net_arch` belongs to the streams, which have one each.

    Its outputs have the shape (sample, action, atom). They are logits, or else Q values, if the
    network is not distributional and so has one atom.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        normalize_images: bool,
        *,
        support: Support | None,
        dueling: bool,
        noise_std: float | None,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
        )
        self.support = support
        self.n_atoms = len(support.atoms) if support else 1
        shared, own = net_arch[:-1], net_arch[-1:]
        self.trunk = nn.Sequential(*create_mlp(features_dim, -1, shared, activation_fn))

        def make_stream(n_outputs: int) -> Stream:
            layers: list[nn.Module] = []
            widths = [shared[-1] if shared else features_dim, *own, n_outputs]
            for shape in itertools.pairwise(widths):
                linear = nn.Linear(*shape) if noise_std is None else NoisyLinear(*shape, noise_std)
                layers += [linear, activation_fn()]
            return Stream(*layers[:-1])

        self.advantage = make_stream(int(action_space.n) * self.n_atoms)
        self.value = make_stream(self.n_atoms) if dueling else None

    def outputs(self, observations: PyTorchObs, is_noisy: bool) -> Tensor:
        """Return the outputs for a batch."""
        assert self.features_extractor is not None
        latent = self.trunk(self.extract_features(observations, self.features_extractor))
        advantages = self.advantage.outputs(latent, is_noisy).unflatten(1, (-1, self.n_atoms))
        if self.value is None:
            return advantages
        values = self.value.outputs(latent, is_noisy)[:, None]
        return values + advantages - advantages.mean(dim=1, keepdim=True)

    def q_values(self, outputs: Tensor) -> Tensor:
        """Return the Q value of each action."""
        return self.support.mean(outputs) if self.support else outputs[..., 0]

    def forward(self, observations: PyTorchObs) -> Tensor:
        """Return the Q values without noise, as DQN's network does."""
        return self.q_values(self.outputs(observations, is_noisy=False))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self.q_values(self.outputs(observation, is_noisy=not deterministic)).argmax(dim=1)


class RainbowPolicy(policies.DQNPolicy):
    """Rainbow's online and target networks. The other arguments are those of DQN's policy.

    :param n_atoms: The number of returns that a distribution has.
    :param v_max: The atoms reach from minus this to this.
    :param noise_std: The size of the noise at the start.
    """

    q_net: RainbowNetwork  # type: ignore[assignment]
    q_net_target: RainbowNetwork  # type: ignore[assignment]
    default_net_arch: ClassVar[list[int]] = [128, 128]

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        dueling: bool = True,
        distributional: bool = True,
        noisy: bool = True,
        n_atoms: int = 51,
        v_max: float = 10.0,
        noise_std: float = 0.5,
        **kwargs: Any,
    ) -> None:
        # The base class builds the networks, so these have to be set first.
        self.dueling, self.distributional, self.noisy = dueling, distributional, noisy
        self.n_atoms, self.v_max, self.noise_std = n_atoms, v_max, noise_std
        if "optimizer_class" not in kwargs:
            kwargs["optimizer_kwargs"] = {"eps": _ADAM_EPSILON} | (
                kwargs.get("optimizer_kwargs") or {}
            )
        net_arch = self.default_net_arch if net_arch is None else net_arch
        super().__init__(observation_space, action_space, lr_schedule, list(net_arch), **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        self.support = Support(self.n_atoms, self.v_max).to(self.device)
        super()._build(lr_schedule)

    def make_q_net(self) -> RainbowNetwork:  # type: ignore[override]
        return RainbowNetwork(
            **self._update_features_extractor(self.net_args),
            support=self.support if self.distributional else None,
            dueling=self.dueling,
            noise_std=self.noise_std if self.noisy else None,
        ).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = "dueling", "distributional", "noisy", "n_atoms", "v_max", "noise_std"
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in names}


class RainbowCnnPolicy(RainbowPolicy, policies.CnnPolicy):
    """Rainbow's policy for images."""

    default_net_arch: ClassVar[list[int]] = [256]


class RainbowMultiInputPolicy(RainbowPolicy, policies.MultiInputPolicy):
    """Rainbow's policy for Dict observations."""


class Rainbow(DQN):
    """Rainbow, with the paper's values for Atari. The other arguments are those of SB3's DQN.

    :param scale_rewards: Divide the rewards so that the returns fit the atoms.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": RainbowPolicy,
        "CnnPolicy": RainbowCnnPolicy,
        "MultiInputPolicy": RainbowMultiInputPolicy,
    }
    policy: RainbowPolicy

    def __init__(
        self,
        policy: str | type[RainbowPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 6.25e-5,
        learning_starts: int = 20_000,
        target_update_interval: int = 8_000,
        n_steps: int = 3,
        double: bool = True,
        dueling: bool = True,
        distributional: bool = True,
        noisy: bool = True,
        prioritized: bool = True,
        scale_rewards: bool = True,
        policy_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.double, self.prioritized, self.scale_rewards = double, prioritized, scale_rewards
        switches = {"dueling": dueling, "distributional": distributional, "noisy": noisy}
        super().__init__(
            policy,
            env,
            learning_rate,
            learning_starts=learning_starts,
            target_update_interval=target_update_interval,
            n_steps=n_steps,
            policy_kwargs=switches | (policy_kwargs or {}),
            **kwargs,
        )

    def _setup_model(self) -> None:
        if self.replay_buffer_class is None:
            self.replay_buffer_class = prioritized_buffer_class(self.observation_space)
        if not self.prioritized:
            self.replay_buffer_kwargs = self.replay_buffer_kwargs | {"alpha": 0.0}
        with allowing_n_steps():
            super()._setup_model()
        if self.policy.noisy:
            self.exploration_schedule = ConstantSchedule(0.0)

    def train(self, gradient_steps: int, batch_size: int = 32) -> None:
        train_by_priority(self, self.losses_and_errors, gradient_steps, batch_size)

    def reward_scale(self) -> float:
        """Return the number by which the next gradient step divides the rewards."""
        return self.policy.support.fit_reward_scale(self) if self.scale_rewards else 1.0

    def losses_and_errors(self, batch: PrioritizedBatch) -> tuple[Tensor, Tensor]:
        """Return each transition's loss, and the error that sets its next priority."""
        online, target = self.policy.q_net, self.policy.q_net_target
        rows = torch.arange(len(batch.rewards), device=self.device)
        rewards = batch.rewards / self.reward_scale()

        with torch.no_grad():
            next_outputs = target.outputs(batch.next_observations, is_noisy=True)
            choosing = (
                online.outputs(batch.next_observations, True) if self.double else next_outputs
            )
            next_outputs = next_outputs[rows, online.q_values(choosing).argmax(dim=1)]
        outputs = online.outputs(batch.observations, is_noisy=True)
        outputs = outputs[rows, batch.actions.long().ravel()]

        if online.support:
            targets = online.support.project(next_outputs.softmax(dim=1), rewards, batch.discounts)
            losses = cross_entropy(outputs, targets)
            return losses, losses
        targets = rewards + batch.discounts * next_outputs
        losses = functional.smooth_l1_loss(outputs, targets, reduction="none")
        return losses.ravel(), (outputs - targets).ravel()

"""XQC (Palenicek et al., 2025, arXiv 2509.25174): SAC with critics that are easy to optimise.

Three changes to SAC work together:

- Every layer is batch-normalised. The critics see (s, a) and (s', a') in one batch, so that both
  are normalised alike.
- After each step, each unit's weights are scaled back to a length of 1. Normalisation hides their
  length from the loss, so they would otherwise grow, and each step would turn them less.
- The critics learn a distribution of returns, with a cross-entropy loss, whose gradient is bounded.
"""

import itertools
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, ReplayBufferSamples, Schedule
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.sac import policies
from torch import Tensor, nn

from rlx.agents.categorical import Support, cross_entropy

_MOMENTUM, _EPSILON = 0.01, 1e-3  # of batch normalisation


def normalized_layers(widths: list[int], activation_fn: type[nn.Module]) -> list[nn.Module]:
    """Return a normalisation of the `widths[0]` inputs, and a hidden layer for each other width."""
    # The next normalisation would undo a learnt shift of the inputs, which so has no gradient.
    layers: list[nn.Module] = [nn.BatchNorm1d(widths[0], _EPSILON, _MOMENTUM, affine=False)]
    for inputs, outputs in itertools.pairwise(widths):
        layers.append(nn.Linear(inputs, outputs, bias=False))
        layers += [nn.BatchNorm1d(outputs, _EPSILON, _MOMENTUM), activation_fn()]
    return layers


def normalize_weights(network: nn.Module) -> None:
    """Scale the weights of each unit in a network's linear layers to a length of 1."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data.div_(layer.weight.data.norm(dim=1, keepdim=True))


class CategoricalCritics(BaseModel):
    """Q networks whose outputs are the logits of a distribution of returns."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        normalize_images: bool,
        n_critics: int,
        share_features_extractor: bool,
        support: Support,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
        )
        self.support, self.share_features_extractor = support, share_features_extractor
        widths, n_atoms = (
            [features_dim + get_action_dim(action_space), *net_arch],
            len(support.atoms),
        )
        self.q_networks = nn.ModuleList(
            nn.Sequential(*normalized_layers(widths, activation_fn), nn.Linear(widths[-1], n_atoms))
            for _ in range(n_critics)
        )
        normalize_weights(self.q_networks)

    def logits(self, *pairs: tuple[PyTorchObs, Tensor]) -> Tensor:
        """Return (critic, sample, atom) for batches of observations and actions, joined in one."""
        inputs = torch.cat([self._inputs(*pair) for pair in pairs])
        return torch.stack([network(inputs) for network in self.q_networks])

    def forward(self, observations: PyTorchObs, actions: Tensor) -> tuple[Tensor, ...]:
        """Return a column of Q values for each critic, as SAC's critics do."""
        return tuple(self.support.mean(self.logits((observations, actions)))[..., None])

    def _inputs(self, observations: PyTorchObs, actions: Tensor) -> Tensor:
        assert self.features_extractor is not None
        features = self.extract_features(observations, self.features_extractor)
        # As in SAC, only the actor trains an extractor that they share.
        return torch.cat(
            [features.detach() if self.share_features_extractor else features, actions], 1
        )


class XQCPolicy(policies.SACPolicy):
    """XQC's actor and critics. The other arguments are those of SAC's policy.

    :param n_atoms: The number of returns that a distribution has.
    :param v_max: The atoms reach from minus this to this.
    """

    critic: CategoricalCritics  # type: ignore[assignment]
    critic_target: CategoricalCritics  # type: ignore[assignment]

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        n_atoms: int = 101,
        v_max: float = 5.0,
        **kwargs: Any,
    ) -> None:
        # The base class builds the networks, so these have to be set first.
        self.n_atoms, self.v_max = n_atoms, v_max
        if net_arch is None:
            net_arch = {"pi": [128, 128], "qf": [128, 128, 128]}
        super().__init__(observation_space, action_space, lr_schedule, net_arch, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        self.support = Support(self.n_atoms, self.v_max).to(self.device)
        super()._build(lr_schedule)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> policies.Actor:
        actor = super().make_actor(features_extractor)
        layers = normalized_layers([actor.features_dim, *actor.net_arch], self.activation_fn)
        actor.latent_pi = nn.Sequential(*layers)
        normalize_weights(actor.latent_pi)
        return actor.to(self.device)

    def make_critic(  # type: ignore[override]
        self, features_extractor: BaseFeaturesExtractor | None = None
    ) -> CategoricalCritics:
        arguments = self._update_features_extractor(self.critic_kwargs, features_extractor)
        return CategoricalCritics(**arguments, support=self.support).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"n_atoms": self.n_atoms, "v_max": self.v_max}
        return super()._get_constructor_parameters() | own


class XQCCnnPolicy(XQCPolicy, policies.CnnPolicy):
    """XQC's policy for images."""


class XQCMultiInputPolicy(XQCPolicy, policies.MultiInputPolicy):
    """XQC's policy for Dict observations."""


class XQC(SAC):
    """XQC, sized for a CPU. `alpha` below is the entropy coefficient, `ent_coef`.

    The other arguments are those of SB3's SAC, except for gSDE and `target_update_interval`.

    :param policy_delay: Gradient steps of the critics for each one of the actor.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": XQCPolicy,
        "CnnPolicy": XQCCnnPolicy,
        "MultiInputPolicy": XQCMultiInputPolicy,
    }
    policy: XQCPolicy

    def __init__(
        self,
        policy: str | type[XQCPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        learning_starts: int = 1_000,
        batch_size: int = 128,
        ent_coef: str | float = "auto_0.01",
        policy_delay: int = 3,
        **kwargs: Any,
    ) -> None:
        self.policy_delay = policy_delay
        super().__init__(
            policy,
            env,
            learning_rate,
            learning_starts=learning_starts,
            batch_size=batch_size,
            ent_coef=ent_coef,
            use_sde=False,
            target_update_interval=1,
            **kwargs,
        )

    def _setup_model(self) -> None:
        if self.target_entropy == "auto":
            self.target_entropy = -get_action_dim(self.action_space) / 2
        super()._setup_model()
        # SAC copies running statistics to its target critics. These never use any.
        self.batch_norm_stats, self.batch_norm_stats_target = [], []

    def train(self, gradient_steps: int, batch_size: int = 128) -> None:
        assert self.replay_buffer is not None
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer])
        history: dict[str, list[float]] = defaultdict(list)
        # A network uses a batch's own statistics only while it learns from that batch.
        self.policy.set_training_mode(False)

        for _ in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            alpha = self.alpha()
            history["ent_coef"].append(alpha)
            history["critic_loss"].append(self._update_critics(batch, alpha))
            if self._n_updates % self.policy_delay == 0:
                actor_loss, mean_log_prob = self._update_actor(batch.observations, alpha)
                history["actor_loss"].append(actor_loss)
                if self.ent_coef_optimizer is not None:
                    history["ent_coef_loss"].append(self._update_alpha(mean_log_prob))
            polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
            self._n_updates += 1

        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in history.items():
            self.logger.record(f"train/{name}", np.mean(values))

    def alpha(self) -> float:
        """Return the entropy coefficient."""
        is_learnt = self.log_ent_coef is not None
        return (self.log_ent_coef.exp() if is_learnt else self.ent_coef_tensor).item()  # type: ignore[union-attr]

    def _update_critics(self, batch: ReplayBufferSamples, alpha: float) -> float:
        """Move the critics towards r + gamma * (Z_target(s', a') - alpha * log pi(a' | s'))."""
        critic, target, support = self.policy.critic, self.policy.critic_target, self.policy.support
        size = len(batch.rewards)
        rewards = batch.rewards / support.fit_reward_scale(self)
        discounts = (1 - batch.dones) * (self.gamma if batch.discounts is None else batch.discounts)
        with torch.no_grad():
            next_actions, next_log_probs = self.actor.action_log_prob(batch.next_observations)
        pairs = (batch.observations, batch.actions), (batch.next_observations, next_actions)

        critic.set_training_mode(True)
        target.set_training_mode(True)
        with torch.no_grad():
            next_logits = target.logits(*pairs)[:, size:]
            # Each sample takes the distribution of the critic that expects least.
            lowest = support.mean(next_logits).argmin(dim=0)
            next_logits = next_logits[lowest, torch.arange(size, device=self.device)]
            soft_rewards = rewards - discounts * alpha * next_log_probs[:, None]
            targets = support.project(next_logits.softmax(dim=1), soft_rewards, discounts)
        loss = cross_entropy(critic.logits(*pairs)[:, :size], targets).mean(dim=1).sum()
        critic.set_training_mode(False)
        target.set_training_mode(False)

        _descend(critic.optimizer, loss)
        normalize_weights(critic.q_networks)
        return loss.item()

    def _update_actor(self, observations: PyTorchObs, alpha: float) -> tuple[float, float]:
        """Minimise alpha * log pi(a | s) - min Q(s, a). Return that, and the mean of log pi."""
        self.actor.set_training_mode(True)
        actions, log_probs = self.actor.action_log_prob(observations)
        self.actor.set_training_mode(False)
        lowest_q = torch.cat(self.critic(observations, actions), dim=1).min(dim=1).values
        loss = (alpha * log_probs - lowest_q).mean()
        _descend(self.actor.optimizer, loss)
        normalize_weights(self.actor.latent_pi)
        return loss.item(), log_probs.mean().item()

    def _update_alpha(self, mean_log_prob: float) -> float:
        """Raise alpha if the entropy is below its target, and else lower it. Return the loss."""
        assert self.log_ent_coef is not None and self.ent_coef_optimizer is not None
        loss = -self.log_ent_coef.sum() * (mean_log_prob + float(self.target_entropy))
        _descend(self.ent_coef_optimizer, loss)
        return loss.item()


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

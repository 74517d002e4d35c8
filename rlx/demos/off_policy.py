"""Demonstrations for the algorithms with a replay buffer: SAC, TD3, DQN and their variants.

The demonstrations go into the buffer, and the algorithm's own update fits its Q function to them.
That function knows little about actions that nobody took, and a policy that followed it alone would
leave the demonstrator's. So the update has a cloning term, which fades early in training.
"""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.preprocessing import maybe_transpose
from stable_baselines3.common.utils import polyak_update

from rlx.agents.xqc import XQC, normalize_weights
from rlx.algorithms.policy import by_key
from rlx.algorithms.sb3.agents import OffPolicyAgent
from rlx.config.algorithms import scales_rewards
from rlx.config.schema import TrainConfig
from rlx.demos.imitation import Imitation, action_loss, running_returns
from rlx.demos.transitions import Transitions
from rlx.envs.vector.base import Observation, arrays_in, take_rows

_UPDATES, _UPDATES_PER_ROUND = 2_000, 25  # before training
# The cloning term costs more than a whole fast update, so it joins only every so many gradient
# steps, with that many times its weight. The optimiser's momentum spreads it over the others.
_CLONING_INTERVAL = 4
_MAX_KEPT_BYTES = 16 << 20  # of the observations that a checkpoint holds for the cloning term
_MAX_LABEL = 0.995  # tanh reaches 1 only where it has no gradient
_ENTROPY_SLOPE = 20  # of a squashed Gaussian's entropy, by an action of 0.95
_EPSILON = 0.1  # the share of random actions while DQN's clone plays
# Of the softmax over Q values, as a share of the returns' spread. It sets the gaps between actions.
_TEMPERATURE = 0.02


class OffPolicyImitation(Imitation):
    """What the imitation of all off-policy algorithms shares."""

    agent: OffPolicyAgent

    def __init__(self, agent: OffPolicyAgent, config: TrainConfig, learner: Any) -> None:
        """`learner` is the network that acts, or the policy if that holds its optimiser."""
        super().__init__(agent, config)
        self.return_scale = 1.0  # the spread of the returns, in the units of the Q values
        self._kept: tuple[Observation, np.ndarray] | None = None  # observations and labels
        self._gradient_steps = 0
        agent.before_optimizer_step(learner.optimizer, self._add_cloning_gradient)

    def cloning_weight(self) -> float:
        """Return the weight that the cloning term has in the update before it fades."""
        return self.return_scale

    def end_round(self) -> None:
        """Do what is due between the updates before training, if the rollout would do it."""

    def observe(self, data: Transitions) -> None:
        super().observe(data)
        if not (self.config.normalize.reward or scales_rewards(self.config.algo)):
            self.return_scale = float(running_returns(data, self.model.gamma).std()) or 1.0

    def prepare_to_train(self, demonstrated: Transitions, explored: Transitions) -> None:
        self._fill_replay_buffer(demonstrated)
        row_bytes = sum(part[:1].nbytes for part in arrays_in(demonstrated.observations))
        rows = np.random.permutation(demonstrated.size)[: max(_MAX_KEPT_BYTES // row_bytes, 1)]
        self._kept = take_rows(demonstrated.observations, rows), demonstrated.labels[rows]
        rounds = self.scaled_steps(_UPDATES // _UPDATES_PER_ROUND, demonstrated)
        for index in range(rounds):
            self.agent.progress_remaining = 1 - index / rounds  # A falling rate falls here too.
            self.agent.train(_UPDATES_PER_ROUND, self.model.batch_size)
            self.end_round()
        self.agent.progress_remaining = 1.0
        self.agent.policy.set_training_mode(False)

    def state_dict(self) -> dict[str, Any]:
        kept = self._kept if self.faded < 1 else None  # It never changes, so it needs no copy.
        own = {"return_scale": self.return_scale, "gradient_steps": self._gradient_steps}
        return super().state_dict() | own | {"kept": kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._kept, self.return_scale = state["kept"], state["return_scale"]
        self._gradient_steps = state["gradient_steps"]

    def _fill_replay_buffer(self, data: Transitions) -> None:
        """Give each column of the buffer a stretch of consecutive steps, for n-step returns."""
        buffer = self.model.replay_buffer
        n_rows = min(-(-data.size // buffer.n_envs), buffer.buffer_size)
        # The last column is filled up with the first steps again.
        columns = np.resize(np.arange(data.size), (buffer.n_envs, n_rows))
        for row, indices in enumerate(columns.T, 1):
            step = data.take(indices)
            truncated = ~step.terminated if row == n_rows else step.truncated
            buffer.add(
                self._as_stored(step.observations),
                self._as_stored(step.next_observations),
                self.model.policy.scale_action(step.actions)
                if self.is_continuous
                else step.actions,
                step.rewards,
                step.terminated | truncated,
                [{"TimeLimit.truncated": flag} for flag in truncated],
            )

    def _as_stored(self, observations: Observation) -> Observation:
        """Move the channels of images to where the buffer has them."""
        spaces = by_key(self.model.observation_space)
        parts = {key: maybe_transpose(x, spaces[key]) for key, x in by_key(observations).items()}
        return parts if isinstance(observations, dict) else parts[""]

    def _add_cloning_gradient(self) -> None:
        self._gradient_steps += 1
        if self._kept is None or self.faded == 1 or self._gradient_steps % _CLONING_INTERVAL:
            return
        observations, labels = self._kept
        rows = np.random.randint(len(labels), size=self.model.batch_size)
        parameters = [each for each in self.actor_parameters() if each.grad is not None]
        with torch.enable_grad():
            inputs = self.to_inputs(take_rows(observations, rows))
            loss = self.cloning_loss(inputs, self.to_labels(labels[rows]), None)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        weight = _CLONING_INTERVAL * self.cloning_weight() * (1 - self.faded) ** 3
        for parameter, gradient in zip(parameters, gradients, strict=True):
            assert parameter.grad is not None
            parameter.grad.add_(gradient, alpha=weight)


class ActorImitation(OffPolicyImitation):
    """The imitation of SAC, TQC, XQC, TD3 and DDPG."""

    def __init__(self, agent: OffPolicyAgent, config: TrainConfig) -> None:
        super().__init__(agent, config, agent.model.actor)
        self._is_gaussian = hasattr(self.model.actor, "log_std")

    def actor_parameters(self) -> list[torch.Tensor]:
        return list(self.model.actor.parameters())

    def cloning_loss(
        self, observations: Observation, labels: torch.Tensor, masks: np.ndarray | None
    ) -> torch.Tensor:
        actor = self.model.actor
        if self._is_gaussian:
            actions = actor.get_action_dist_params(observations)[0].tanh()
        else:
            actions = actor(observations)
        return action_loss(actions, labels.clamp(-_MAX_LABEL, _MAX_LABEL))

    def constrain_weights(self) -> None:
        if isinstance(self.model, XQC):
            normalize_weights(self.model.actor.latent_pi)

    def cloning_weight(self) -> float:
        if not self._is_gaussian:
            return self.return_scale
        # The entropy bonus pulls actions away from their bounds, and the term must outweigh it.
        model = self.model
        alpha = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
        return max(self.return_scale, _ENTROPY_SLOPE * alpha.item())

    def prepare_to_train(self, demonstrated: Transitions, explored: Transitions) -> None:
        if not self._is_gaussian:
            self.model.actor_target.load_state_dict(self.model.actor.state_dict())
        elif not self.model.use_sde:
            # The layer gives the same spread in every state, until the updates change it.
            self.model.actor.log_std.weight.data.zero_()
            self.model.actor.log_std.bias.data.fill_(np.log(self.config.demos.noise))
        super().prepare_to_train(demonstrated, explored)


class QImitation(OffPolicyImitation):
    """The imitation of DQN, QR-DQN and Rainbow. It ranks the demonstrator's action first."""

    def __init__(self, agent: OffPolicyAgent, config: TrainConfig) -> None:
        super().__init__(agent, config, agent.policy)
        self._n_quantiles = getattr(self.model, "n_quantiles", 0)
        name = "quantile_net" if self._n_quantiles else "q_net"
        self._online, self._target = (getattr(self.model, name + end) for end in ("", "_target"))

    def actor_parameters(self) -> list[torch.Tensor]:
        return list(self._online.parameters())

    def cloning_loss(
        self, observations: Observation, labels: torch.Tensor, masks: np.ndarray | None
    ) -> torch.Tensor:
        temperature = _TEMPERATURE * self.return_scale
        logits = self._q_values(observations) / temperature
        return temperature * torch.nn.functional.cross_entropy(logits, labels.long())

    def cloning_weight(self) -> float:
        # The Huber loss has a slope of at most 1, and QR-DQN sums half of that over its quantiles.
        return min(self.return_scale, 1.0) * max(self._n_quantiles / 2, 1)

    def explore(self, observations: Observation, masks: np.ndarray | None) -> np.ndarray:
        with torch.no_grad():
            best = self._q_values(self.to_inputs(observations)).argmax(dim=1).cpu().numpy()
        random = np.random.randint(self.model.action_space.n, size=len(best))
        return np.where(np.random.rand(len(best)) < _EPSILON, random, best)

    def prepare_to_train(self, demonstrated: Transitions, explored: Transitions) -> None:
        self.end_round()
        super().prepare_to_train(demonstrated, explored)

    def end_round(self) -> None:
        polyak_update(self._online.parameters(), self._target.parameters(), 1.0)

    def _q_values(self, inputs: Observation) -> torch.Tensor:
        outputs = self._online(inputs)
        return outputs.mean(dim=1) if self._n_quantiles else outputs

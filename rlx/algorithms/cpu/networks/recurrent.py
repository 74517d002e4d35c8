"""The networks of sb3-contrib's recurrent policy, on NumPy arrays."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlx.algorithms.cpu.networks.convolutions import Forward
from rlx.algorithms.cpu.networks.dense import Mlp, MlpPass
from rlx.algorithms.cpu.networks.distributions import Bernoulli, Likelihood
from rlx.algorithms.cpu.networks.lstm import Lstm
from rlx.algorithms.cpu.networks.policies import ActorCritic, Evaluation
from rlx.algorithms.sb3.recurrent_masks import CERTAIN_LOGIT

if TYPE_CHECKING:
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy


class Sequences(NamedTuple):
    """How the rows of a batch form sequences. The rows of each follow one another."""

    starts: np.ndarray  # the first row of each
    states: np.ndarray  # before those rows, as (LSTM, hidden or cell, layer, sequence, unit)
    # If the observations are padded, where the batch's rows lie among them.
    unpadded_rows: np.ndarray | None = None


class Step(NamedTuple):
    """The result of `RecurrentActorCritic.step`."""

    actor_inputs: np.ndarray
    critic_inputs: np.ndarray
    states: np.ndarray


class RecurrentActorCritic(ActorCritic):
    """An actor and a critic with an LSTM between the features and their dense layers.

    The critic has an LSTM of its own, or reads the actor's without training it, or has a linear
    layer in its place. In an array of states, the actor's LSTM is first and the critic's is last.
    """

    sequences: Sequences  # Set this before `evaluate_actions`.

    def __init__(self, policy: "RecurrentActorCriticPolicy") -> None:
        super().__init__(policy)
        own_critic = [] if policy.lstm_critic is None else [policy.lstm_critic]
        self.lstm = Lstm(self.flat, policy.lstm_actor, *own_critic)
        self._linear_critic = None if policy.critic is None else Mlp(self.flat, [policy.critic])
        if isinstance(self.distribution, Bernoulli):
            self.distribution = _MaskedBernoulli()

    def step(self, features: np.ndarray, states: np.ndarray) -> Step:
        """Take one step in each row. Call `lstm.load_weights` first if the weights have changed."""
        lstm_pass = self.lstm.forward(features, np.arange(len(features)), states)
        next_states = lstm_pass.states.copy()
        outputs = next_states[:, 0, -1]
        critic_inputs = self._linear_critic(features).copy() if self._linear_critic else outputs[-1]
        return Step(outputs[0], critic_inputs, next_states)

    def evaluate_actions(
        self, extracted: Forward, actions: np.ndarray, masks: np.ndarray | None
    ) -> Evaluation:
        starts, states, unpadded_rows = self.sequences
        if unpadded_rows is not None:
            extracted = _without_padding(extracted, unpadded_rows)
        features, extractor_backward = extracted
        self.lstm.load_weights()
        lstm_pass = self.lstm.forward(features, starts, states)
        linear = self._linear_critic
        linear_pass = linear.forward(features) if linear else None
        actor_pass = self.actor.forward(lstm_pass.outputs[0])
        critic_inputs = linear_pass.outputs if linear_pass else lstm_pass.outputs[-1]
        critic_pass = self.critic.forward(critic_inputs)
        likelihood = self.distribution.evaluate(actor_pass, actions, masks)

        def backward(
            value_grad: np.ndarray, log_prob_grad: np.ndarray, entropy_grad: float
        ) -> None:
            needed = self.extractor.has_weights  # Otherwise the features need no gradient.
            output_grad = likelihood.backward(log_prob_grad, entropy_grad)
            lstm_pass.output_grad[0] = self.actor.backward(actor_pass, output_grad, input_grad=True)
            from_critic = self.critic.backward(critic_pass, value_grad[:, None], input_grad=True)
            if self.lstm.n_members == 2:
                lstm_pass.output_grad[1] = from_critic
            self.lstm.backward(lstm_pass, input_grad=needed)
            from_linear: np.ndarray | int = 0
            if linear and linear_pass:
                from_linear = linear.backward(linear_pass, from_critic, input_grad=needed)
            if needed:
                extractor_backward(lstm_pass.input_grad.sum(axis=0) + from_linear)

        values = critic_pass.outputs.ravel()
        return Evaluation(values, likelihood.log_probs, likelihood.mean_entropy, backward)


class _MaskedBernoulli(Bernoulli):
    """Binary actions that may have two flags each in `masks`: for off and for on."""

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        return super().sample(_with_forced_switches(actor, masks), None)

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        return super().evaluate(_with_forced_switches(actor, masks), actions, None)


def _with_forced_switches(actor: MlpPass, masks: np.ndarray | None) -> MlpPass:
    """Do to the logits what `masked_logits` does. A certain action has a gradient of exactly 0."""
    if masks is not None:
        off, on = masks[:, 0::2], masks[:, 1::2]
        actor.outputs[~on], actor.outputs[~off] = -CERTAIN_LOGIT, CERTAIN_LOGIT
    return actor


def _without_padding(extracted: Forward, rows: np.ndarray) -> Forward:
    features, padded_backward = extracted

    def backward(grad: np.ndarray) -> None:
        padded_grad = np.zeros_like(features)
        padded_grad[rows] = grad
        padded_backward(padded_grad)

    return features[rows], backward

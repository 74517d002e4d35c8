"""The rollout and the minibatches of recurrent PPO. Its loss and its update are PPO's."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.agent import FastAgent
from rlx.algorithms.cpu.networks.extractors import Observations, TorchExtractor
from rlx.algorithms.cpu.networks.recurrent import RecurrentActorCritic, Sequences, Step
from rlx.algorithms.cpu.on_policy import (
    STEPS_PER_STREAM,
    make_action_clipper,
    padded_rows,
    steps_per_batch,
    store_observations,
)
from rlx.algorithms.cpu.ppo import FastPPOAgent, _Minibatch
from rlx.algorithms.sb3.agents import OnPolicyAgent
from rlx.algorithms.sb3.namespaces import is_stock_module
from rlx.algorithms.sb3.recurrent_masks import current_masks, uses_masks
from rlx.distributed.gradients import flat_gradient, replaced
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup
from rlx.envs.vec_env import step_arrays_of
from rlx.envs.vector.base import map_nested, take_rows


class FastRecurrentPPOAgent(FastPPOAgent):
    """PPO with an LSTM, as in sb3-contrib, with or without action masks. A3C's LSTM uses it too.

    A run with callbacks keeps sb3-contrib's rollout, so that they find all of its locals. Its
    updates, which take most of the time, are fast.
    """

    model: Any  # a RecurrentPPO
    network: RecurrentActorCritic

    def __init__(self, model: Any, group: ProcessGroup = SINGLE_PROCESS) -> None:
        FastAgent.__init__(self, model, group)  # The base classes would build a feed-forward one.
        self.network = RecurrentActorCritic(model.policy)
        self.networks, self.optimizers = [self.network], [self.network.optimizer]
        # sb3-contrib pads each sequence with blank observations. Only an extractor that mixes the
        # rows of a batch or draws noise can tell, as a user's may with batch norm or dropout.
        module_name = type(model.policy.features_extractor).__module__
        is_known = is_stock_module(module_name) or module_name.startswith("rlx.")
        self._pads_observations = (
            isinstance(self.network.extractor, TorchExtractor) and not is_known
        )

    def fill_rollout_buffer(self) -> bool:
        if self.has_callbacks:
            return OnPolicyAgent.fill_rollout_buffer(self)
        self.begin_rollout()
        with self.network.drawing_ahead(self.model.n_steps, self.model.n_envs):
            self._collect_steps(self.model.env)
        return True

    def compute_gradient(self) -> torch.Tensor:
        if not self.uses_fast_path():
            return super().compute_gradient()
        # A3C's update is one epoch of one minibatch, so without its step it leaves one gradient.
        with replaced(self, optimizer_step=lambda: None):
            self.update()
        return flat_gradient(self.model)

    def step_with(self, gradient: torch.Tensor) -> None:
        self.network.optimizer.load_gradient(gradient)
        self.optimizer_step()

    # The rollout.

    def _collect_steps(self, env: VecEnv) -> None:
        """Fill the buffer as sb3-contrib does, but at each step compute only what acting needs."""
        model, network, buffer = self.model, self.network, self.model.rollout_buffer
        observations, episode_starts = self.last_obs, self.last_episode_starts
        states = np.array([[part.numpy() for part in pair] for pair in self.last_lstm_states])
        states = states[: network.lstm.n_members]
        step_arrays, batch_length = step_arrays_of(env), steps_per_batch(env.num_envs)
        clip_actions = make_action_clipper(model)
        action_shape = (env.num_envs, *model.action_space.shape)
        pending: list[Step] = []  # the steps that have no values yet
        masks = None
        buffer.reset()
        network.reset_noise(env.num_envs)
        network.lstm.load_weights()

        for step in range(model.n_steps):
            if model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                network.reset_noise(env.num_envs)
            if step % STEPS_PER_STREAM == 0:
                extract = network.extractor.stream()
            self._store_inputs(step, observations, episode_starts, states)
            if uses_masks(model):
                buffer.action_masks[step] = masks = current_masks(model)
            pending.append(network.step(extract(observations), _cleared(states, episode_starts)))
            states = pending[-1].states
            buffer.actions[step] = actions = network.sample_actions(pending[-1].actor_inputs, masks)

            result = step_arrays(clip_actions(actions.reshape(action_shape)))
            observations, rewards, episode_starts, cut_short, final_obs = result
            model.num_timesteps += env.num_envs

            buffer.rewards[step] = rewards
            if cut_short is not None:
                rows = padded_rows(len(cut_short))
                final_states = states.take(cut_short[rows], axis=3)
                values = self._predict_values(take_rows(final_obs, rows), final_states)
                buffer.rewards[step, cut_short] += model.gamma * values[: len(cut_short)]
            if len(pending) == batch_length or step == model.n_steps - 1:
                self._evaluate_pending(step + 1, pending)
                pending = []

        self.last_obs, self.last_episode_starts = observations, episode_starts
        actor_state, critic_state = (tuple(map(torch.tensor, states[i])) for i in (0, -1))
        self.last_lstm_states = self.last_lstm_states._replace(pi=actor_state, vf=critic_state)
        buffer.pos, buffer.full = model.n_steps, True
        values = self._predict_values(observations, _cleared(states, episode_starts))
        buffer.compute_returns_and_advantage(torch.from_numpy(values), episode_starts)

    def _store_inputs(
        self, step: int, observations: Observations, episode_starts: np.ndarray, states: np.ndarray
    ) -> None:
        buffer = self.model.rollout_buffer
        store_observations(buffer.observations, step, observations)
        buffer.episode_starts[step] = episode_starts
        buffer.hidden_states_pi[step], buffer.cell_states_pi[step] = states[0]
        buffer.hidden_states_vf[step], buffer.cell_states_vf[step] = states[-1]

    def _predict_values(self, observations: Observations, states: np.ndarray) -> np.ndarray:
        network = self.network
        critic_inputs = network.step(network.extractor(observations), states).critic_inputs
        return network.critic(critic_inputs).ravel()

    def _evaluate_pending(self, end: int, pending: list[Step]) -> None:
        """Store the values and log-probabilities of the last steps before `end`."""
        network, buffer, n_envs = self.network, self.model.rollout_buffer, self.model.n_envs
        steps = slice(end - len(pending), end)
        values = network.critic(np.concatenate([step.critic_inputs for step in pending]))
        likelihood = network.distribution.evaluate(
            network.actor.forward(np.concatenate([step.actor_inputs for step in pending])),
            buffer.actions[steps].reshape(-1, buffer.action_dim),
            self._masks_of(slice(steps.start * n_envs, end * n_envs)),
        )
        buffer.values[steps] = values.reshape(-1, n_envs)
        buffer.log_probs[steps] = likelihood.log_probs.reshape(-1, n_envs)

    # The update.

    def _minibatches(self) -> Iterator[_Minibatch]:
        """Yield one epoch. As in sb3-contrib, it goes through the samples from a random one on."""
        model, buffer = self.model, self.model.rollout_buffer
        n_samples = model.n_steps * model.n_envs
        # sb3-contrib numbers the samples by environment and then step. They are stored the other
        # way, until a callback samples the buffer.
        numbers = np.roll(np.arange(n_samples), -np.random.randint(n_samples))
        envs, steps = np.divmod(numbers, model.n_steps)
        by_step = steps * model.n_envs + envs
        order = numbers if buffer.generator_ready else by_step
        advantages = buffer.advantages.take(order)
        if model.normalize_advantage:
            advantages = self.normalize_advantages(advantages, model.batch_size)
        actions = buffer.actions.reshape(n_samples, -1)[order]
        log_probs, values = buffer.log_probs.take(order), buffer.values.take(order)
        returns, episode_starts = buffer.returns.take(order), buffer.episode_starts.take(order) != 0
        # A sequence begins with each episode, each environment and each minibatch.
        begins_sequence = episode_starts | (steps == 0)
        begins_sequence[:: model.batch_size] = True

        for first in range(0, n_samples, model.batch_size):
            rows = slice(first, first + model.batch_size)
            starts = begins_sequence[rows].nonzero()[0]
            states = self._stored_states(steps[first + starts], envs[first + starts])
            sequences = Sequences(starts, _cleared(states, episode_starts[first + starts]))
            observations = map_nested(itemgetter(order[rows]), self.stored_observations())
            if self._pads_observations:
                positions, size = _padded_layout(starts, len(order[rows]))
                observations = map_nested(partial(_padded, positions, size), observations)
                sequences = sequences._replace(unpadded_rows=positions)
            self.network.sequences = sequences
            yield _Minibatch(
                observations,
                actions[rows],
                advantages[rows],
                log_probs[rows],
                values[rows],
                returns[rows],
                self._masks_of(by_step[rows]),
            )

    def _stored_states(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Return the states that the LSTMs had before some of the buffer's samples."""
        buffer = self.model.rollout_buffer
        pairs = [
            (buffer.hidden_states_pi, buffer.cell_states_pi),
            (buffer.hidden_states_vf, buffer.cell_states_vf),
        ][: self.network.lstm.n_members]
        index: Any = steps, slice(None), envs
        if buffer.generator_ready:
            index = envs * buffer.buffer_size + steps
        return np.array([[part[index] for part in pair] for pair in pairs]).swapaxes(2, 3)

    def _masks_of(self, samples: np.ndarray | slice) -> np.ndarray | None:
        """Return the legal actions of samples that are numbered by step and then environment."""
        if not uses_masks(self.model):
            return None
        masks = self.model.rollout_buffer.action_masks
        return masks.reshape(-1, masks.shape[-1])[samples]


def _cleared(states: np.ndarray, episode_starts: np.ndarray) -> np.ndarray:
    """Return the states, with zeros for the rows in which an episode starts."""
    return states * ~episode_starts[:, None]


def _padded_layout(starts: np.ndarray, n_rows: int) -> tuple[np.ndarray, int]:
    """Return each row's position, and the number of rows, once all sequences are equally long."""
    lengths = np.diff(starts, append=n_rows)
    shifts = np.arange(len(starts)) * lengths.max() - starts
    return np.arange(n_rows) + shifts.repeat(lengths), len(starts) * int(lengths.max())


def _padded(positions: np.ndarray, size: int, array: np.ndarray) -> np.ndarray:
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[positions] = array
    return padded

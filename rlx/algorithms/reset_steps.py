"""Keeping a batched simulator's reset steps out of learning.

Under Gymnasium's `NEXT_STEP` mode, a copy spends the step after its episode on a reset, while the
others go on. SB3's buffers have a row for each step with an entry for every copy, and cannot leave
a hole. So after a rollout, each such entry is overwritten with a real transition, drawn at random.
Every algorithm then learns from real transitions alone, with no change to its update.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rlx.agents.prioritized_replay import PrioritizedReplayBuffer
from rlx.envs.vec_env import TrainingVecEnv
from rlx.envs.vector.base import arrays_in

# These say where episodes lie in a buffer, and so stay as they are.
_EPISODE_BOUNDS = ("episode_starts", "ep_start", "ep_length")


class ResetSteps:
    """Notes the reset steps of a model's rollouts, and overwrites them in its buffer."""

    def __init__(self, model: BaseAlgorithm, env: TrainingVecEnv) -> None:
        self._model: Any = model
        self._is_on_policy = isinstance(model, OnPolicyAlgorithm)
        self._is_recurrent = hasattr(model.policy, "lstm_actor")
        self._steps = 0
        self._noted: list[tuple[int, np.ndarray]] = []  # a row of the buffer, and copies in it
        env.on_step = self._note
        # The end of an episode is what clears an LSTM's memory of the reset step.
        env.reset_step_is_done = self._is_recurrent

    def overwrite(self) -> None:
        """Replace the reset steps of the rollout that has just ended."""
        noted, self._noted, self._steps = self._noted, [], 0
        if not noted:
            return
        # Seeded by the step, so that a resume has no generator to restore.
        rng = np.random.default_rng(self._model.num_timesteps)
        if self._is_on_policy:
            self._overwrite_rollout(noted, rng)
        else:
            for row, copies in noted:
                self._overwrite_replay_row(row, copies, rng)

    def _note(self, just_reset: np.ndarray | None) -> None:
        if just_reset is not None:
            row = self._steps if self._is_on_policy else self._model.replay_buffer.pos
            self._noted.append((row, just_reset))
            self._model.num_timesteps -= len(just_reset)  # SB3 is about to count every copy.
        self._steps += 1

    def _overwrite_rollout(
        self, noted: list[tuple[int, np.ndarray]], rng: np.random.Generator
    ) -> None:
        """The advantages are computed by now, and none of a real step reaches across a reset."""
        buffer = self._model.rollout_buffer
        is_real = np.ones((buffer.buffer_size, buffer.n_envs), dtype=bool)
        for row, copies in noted:
            is_real[row, copies] = False
        may_be_drawn = is_real
        if self._is_recurrent and (is_first := is_real & (buffer.episode_starts != 0)).any():
            may_be_drawn = is_first  # Only an episode's first step makes sense without its past.
        targets, sources = (~is_real).nonzero(), may_be_drawn.nonzero()
        drawn = rng.integers(len(sources[0]), size=len(targets[0]))
        _copy_entries(buffer, (sources[0][drawn], sources[1][drawn]), targets)

    def _overwrite_replay_row(self, row: int, copies: np.ndarray, rng: np.random.Generator) -> None:
        """Every row has a real step: if all copies end together, the simulator resets at once."""
        buffer = self._model.replay_buffer
        drawn = rng.choice(np.delete(np.arange(buffer.n_envs), copies), len(copies))
        _copy_entries(buffer, (row, drawn), (row, copies))
        if isinstance(buffer, NStepReplayBuffer | PrioritizedReplayBuffer):
            # The next row is of another episode, so the return is bootstrapped after one step.
            going_on = copies[buffer.dones[row, copies] == 0]
            buffer.dones[row, going_on] = buffer.timeouts[row, going_on] = 1


def _copy_entries(buffer: Any, sources: tuple[Any, ...], targets: tuple[Any, ...]) -> None:
    """Copy entries, given as rows and copies, in each array that has one for every transition."""
    entries = buffer.buffer_size, buffer.n_envs
    for name, value in vars(buffer).items():
        if name not in _EPISODE_BOUNDS and not name.startswith(("hidden_states", "cell_states")):
            for array in arrays_in(value):
                if isinstance(array, np.ndarray) and array.shape[:2] == entries:
                    array[targets] = array[sources]

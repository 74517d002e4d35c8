"""The hook that says when a run does not learn, and why."""

import logging
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rlx.algorithms.agent import Agent
from rlx.config.algorithms import OnPolicyConfig, algorithm_of
from rlx.envs.adaptation import choice_counts
from rlx.runs.discovery import find_logs
from rlx.runs.record import MIN_JUDGED_EPISODES, MIN_JUDGED_STEPS, NO_PROGRESS, Diagnosis
from rlx.training.context import RankContext
from rlx.training.hooks import Decision, Hook, Progress
from rlx.training.metrics import Metrics

log = logging.getLogger(__name__)


class DiagnosisHook(Hook):
    """Judges a run by a fifth of its budget, and again at its end. The record gets the result.

    If too few episodes have ended by then, the first judgement waits for the second or third fifth.
    """

    _REPLAY_ROWS = 2_000
    _MIN_ACTIONS = 5

    def __init__(self, context: RankContext, agent: Agent, metrics: Metrics, step: int) -> None:
        self._context, self._agent, self._metrics = context, agent, metrics
        config, self._last_step = context.config, step
        # A hook runs only after an iteration, so this one falls due an iteration early.
        steps = config.algo.n_steps if isinstance(config.algo, OnPolicyConfig) else 1
        iteration = steps * config.n_envs * config.hardware.world_size
        self.every = max(config.total_timesteps // 5 - iteration + 1, iteration)
        if config.total_timesteps <= MIN_JUDGED_STEPS:
            self.every = 0

    def is_due(self, progress: Progress) -> bool:
        step = progress.global_step
        is_early = not progress.is_ending and step < 0.7 * self._context.config.total_timesteps
        return is_early and self.has_passed_interval(self._last_step, step)

    def run(self, progress: Progress) -> Decision:
        step = self._last_step = progress.global_step
        episodes = self._metrics.recent_episodes().episodes
        if step < MIN_JUDGED_STEPS or episodes < MIN_JUDGED_EPISODES:
            return Decision()
        self.every = 0
        diagnoses = self._diagnose()
        # The other signs may pass, and are reported if they are still there at the end.
        if any(diagnosis.kind == NO_PROGRESS for diagnosis in diagnoses):
            text = " ".join(map(str, diagnoses))
            log.warning("After %s steps, this run is not learning yet. %s", f"{step:,}", text)
            self._context.run.update(diagnoses=diagnoses)
        return Decision()

    def on_finish(self) -> None:
        self._context.run.update(diagnoses=self._diagnose())

    def _diagnose(self) -> list[Diagnosis]:
        # Imported late, since Arrow takes memory that training can use.
        from rlx.analysis.diagnosis import Sample, diagnose
        from rlx.analysis.loading import read_runs

        try:
            with self._context.heartbeat.stalls.paused():
                sample = Sample(**self._exploration_facts(), **self._buffer_facts())
                runs = read_runs(find_logs([self._context.run.path]))
                return diagnose(runs[0], self._context.config, sample) if runs else []
        except Exception as error:
            # A subclass may keep anything in its buffers.
            log.info("Could not look for faults in training: %r", error, extra={"file_only": True})
            return []

    def _exploration_facts(self) -> dict[str, Any]:
        """Return the fields of a `Sample` that say how widely an on-policy agent explores."""
        model: Any = self._agent.model
        actions = model.action_space
        if not hasattr(model, "rollout_buffer"):
            return {}
        if not isinstance(actions, spaces.Box):
            is_masked = algorithm_of(self._context.config.algo).masked
            return {} if is_masked else {"largest_entropy": np.log(choice_counts(actions)).sum()}
        if model.use_sde:
            return {}
        return {"initial_std": math.exp(model.policy.log_std_init)}

    def _buffer_facts(self) -> dict[str, Any]:
        """Return the fields of a `Sample` that come from the last rollout or replay rows."""
        model: Any = self._agent.model
        buffer: Any = getattr(model, "rollout_buffer", None) or self._agent.replay_buffer
        if buffer is None or not buffer.size():
            return {}
        rows = slice(None)
        if not hasattr(model, "rollout_buffer"):
            end = buffer.pos or buffer.buffer_size
            rows = slice(max(0, end - self._REPLAY_ROWS), end)

        magnitudes = []
        parts = getattr(model.observation_space, "spaces", {None: model.observation_space})
        for key, space in parts.items():
            if isinstance(space, spaces.Box) and len(space.shape) < 3:  # SB3 scales images itself.
                observations = buffer.observations if key is None else buffer.observations[key]
                magnitudes.append(float(np.abs(observations[rows], dtype=float).max()))
        facts = {"largest_observation": max(magnitudes, default=None)}

        space = model.action_space
        if isinstance(space, spaces.Box) and buffer.actions[rows].size >= self._MIN_ACTIONS:
            actions = buffer.actions[rows].reshape(-1, *space.shape)
            if not model.policy.squash_output:
                actions = 2 * (actions - space.low) / (space.high - space.low) - 1
            # Action noise takes many actions of a saturated policy off the bound.
            algo: Any = self._context.config.algo
            noise = algo.action_noise_std if getattr(algo, "action_noise", None) else 0.0
            bound = max(0.98 - 1.5 * noise, 0.5)
            facts["saturated_actions"] = float(np.mean(np.abs(actions) > bound))
        return facts

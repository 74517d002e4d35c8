"""Looking for why a finished run did not learn."""

import logging
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rlx.config.algorithms import algorithm_of
from rlx.envs.spaces.actions import choice_counts
from rlx.runs.discovery import find_logs
from rlx.runs.record import update_record
from rlx.training.hooks.base import Hook

_LATEST_ROWS = 2_000
_FEWEST_ACTIONS = 5

log = logging.getLogger(__name__)


class DiagnosisHook(Hook):
    """Writes the run's diagnoses to its record."""

    def on_finish(self) -> None:
        # Imported late, since Arrow takes memory that training can use.
        from rlx.analysis.data.loading import read_runs
        from rlx.analysis.diagnosis import Sample, diagnose

        run, config = self.context.run, self.context.config
        try:
            with self.context.heartbeat.stalls.paused():
                sample = Sample(**_sample(self.trainer.model, algorithm_of(config.algo).masked))
                runs = read_runs(find_logs([run.path]))[:1]
                found = [each for logs in runs for each in diagnose(logs, config, sample)]
        except Exception as error:
            # A subclass may keep anything in its buffers.
            log.info("Could not look for faults in training: %r", error, extra={"file_only": True})
            return
        if found:
            update_record(run, diagnoses=found)


def _sample(model: Any, is_masked: bool) -> dict[str, Any]:
    """The fields of a Sample, from the last rollout, or from the end of the replay buffer."""
    actions, is_on_policy = model.action_space, hasattr(model, "rollout_buffer")
    buffer = getattr(model, "rollout_buffer", None) or getattr(model, "replay_buffer", None)
    is_continuous = isinstance(actions, spaces.Box)
    facts: dict[str, Any] = {}
    if is_on_policy and is_continuous and not model.use_sde:
        facts["initial_std"] = math.exp(model.policy.log_std_init)
        facts["action_range"] = float((actions.high - actions.low).min())
    if is_on_policy and not is_continuous and not is_masked:
        facts["largest_entropy"] = float(np.log(choice_counts(actions)).sum())
    if buffer is None or not buffer.size():
        return facts
    end = buffer.pos or buffer.buffer_size
    rows = slice(None) if is_on_policy else slice(max(0, end - _LATEST_ROWS), end)
    parts = getattr(model.observation_space, "spaces", {None: model.observation_space})
    sizes = [
        np.abs(
            (buffer.observations if key is None else buffer.observations[key])[rows], dtype=float
        )
        for key, part in parts.items()
        if isinstance(part, spaces.Box) and len(part.shape) < 3  # SB3 scales images itself
    ]
    facts["largest_observation"] = max((float(each.max()) for each in sizes), default=None)
    if is_continuous and buffer.actions[rows].size >= _FEWEST_ACTIONS:
        taken = buffer.actions[rows].reshape(-1, *actions.shape)
        if not model.policy.squash_output:
            taken = 2 * (taken - actions.low) / (actions.high - actions.low) - 1
        facts["saturated_actions"] = float(np.mean(np.abs(taken) > 0.98))
    return facts

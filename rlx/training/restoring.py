"""Putting a learner where a checkpoint left off."""

import logging
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.agents import replay
from rlx.agents.state import read_weights, restore_weights
from rlx.errors import RunError
from rlx.runs.checkpoints import Checkpoint
from rlx.runs.record import note_incident
from rlx.runs.segments import read_segments
from rlx.system.cores import available_cores
from rlx.training.learner import Learner
from rlx.training.seat import Seat

log = logging.getLogger(__name__)


def load_shared(
    seat: Seat, model: BaseAlgorithm, checkpoint: Checkpoint, part: int
) -> dict[str, Any]:
    """Load the weights, replay buffer and clocks, and return the trainee's own state."""
    saved = torch.load(checkpoint.state(part), map_location=model.device, weights_only=False)
    restore_weights(model, read_weights(checkpoint, model.device))
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        if replay.layout(buffer) != saved["replay_layout"]:
            raise RunError(
                "The saved replay buffer has another layout than this configuration's. "
                "Resume with the hardware keys and the versions that run.json records."
            )
        pieces = read_segments(seat.run, checkpoint.manifest()["replay"])
        replay.restore(buffer, saved["replay"], pieces)
    seat.stopwatch.seconds.update(saved["time_spent"])
    return saved["trainee"] | {"elapsed": saved["elapsed"]}


def resume_learner(seat: Seat, learner: Learner, checkpoint: Checkpoint) -> float:
    """Returns the training time at the checkpoint."""
    ranks = seat.config.hardware.world_size
    same_ranks = checkpoint.manifest()["ranks"] == ranks
    state = load_shared(seat, learner.model, checkpoint, seat.rank if same_ranks else 0)
    if same_ranks and "games" in state:
        learner.load_state_dict(state)
        threads = state["setup"]["threads"]
        if seat.config.hardware.threads == "auto" and threads <= available_cores():
            learner.threads = threads
        for key, was in state["setup"].items():
            if learner.setup[key] != was:
                warn_inexact(seat, checkpoint, f"{key} changed from {was} to {learner.setup[key]}")
        seat.vitals.reach("replaying episodes")
        if learner.replay_episodes(state):
            return state["elapsed"]
        reason = "the environments did not replay to the same state, so they start fresh episodes"
        warn_inexact(seat, checkpoint, reason)
    else:
        learner.load_state_dict({key: state[key] for key in ("steps", "progress")})
        if seat.rank == 0:
            warn_inexact(seat, checkpoint, "the ranks have changed, so they start fresh episodes")
    learner.start_episodes()
    return state["elapsed"]


def warn_inexact(seat: Seat, checkpoint: Checkpoint, reason: str) -> None:
    message = f"This resume is not exact: {reason}."
    log.warning("%s", message)
    note_incident(seat.run, "inexact resume", checkpoint.step, message)

"""Putting a trainer where a checkpoint left off."""

import logging
from typing import TYPE_CHECKING, Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.algorithms.buffers import replay
from rlx.algorithms.state import read_weights, restore_weights
from rlx.errors import RunError
from rlx.runs.checkpoints import Checkpoint
from rlx.runs.record import note_incident
from rlx.runs.segments import read_segments
from rlx.system.cores import available_cores
from rlx.training.context import RankContext

if TYPE_CHECKING:
    from rlx.training.rollout_trainer import RolloutTrainer

log = logging.getLogger(__name__)


def load_model(
    context: RankContext, model: BaseAlgorithm, checkpoint: Checkpoint, part: int
) -> dict[str, Any]:
    """Load the weights, replay buffer and clocks, and return the trainer's own state."""
    saved = torch.load(checkpoint.state(part), map_location=model.device, weights_only=False)
    restore_weights(model, read_weights(checkpoint, model.device))
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        if replay.layout(buffer) != saved["replay_layout"]:
            raise RunError(
                "The saved replay buffer has another layout than this configuration's. "
                "Resume with the hardware keys and the versions that run.json records."
            )
        pieces = read_segments(context.run, checkpoint.manifest()["replay"])
        replay.restore(buffer, saved["replay"], pieces)
    context.stopwatch.seconds.update(saved["time_spent"])
    return saved["trainee"] | {"elapsed": saved["elapsed"]}


def resume_rollouts(trainer: "RolloutTrainer", checkpoint: Checkpoint) -> float:
    """Restore a rank's model and episodes, and return the training time at the checkpoint."""
    context = trainer.context
    ranks = context.config.hardware.world_size
    same_ranks = checkpoint.manifest()["ranks"] == ranks
    state = load_model(context, trainer.model, checkpoint, context.rank if same_ranks else 0)
    if same_ranks and "games" in state:
        trainer.load_state_dict(state)
        threads = state["setup"]["threads"]
        if context.config.hardware.threads == "auto" and threads <= available_cores():
            trainer.threads = threads
        for key, was in state["setup"].items():
            if trainer.setup[key] != was:
                warn_inexact(
                    context, checkpoint, f"{key} changed from {was} to {trainer.setup[key]}"
                )
        context.heartbeat.set_stage("replaying episodes")
        if trainer.replay_episodes(state):
            return state["elapsed"]
        reason = "the environments did not replay to the same state, so they start fresh episodes"
        warn_inexact(context, checkpoint, reason)
    else:
        trainer.load_state_dict({key: state[key] for key in ("steps", "progress")})
        if context.rank == 0:
            warn_inexact(
                context, checkpoint, "the ranks have changed, so they start fresh episodes"
            )
    trainer.start_episodes()
    return state["elapsed"]


def warn_inexact(context: RankContext, checkpoint: Checkpoint, reason: str) -> None:
    """Say, on the console and in the run's incidents, why a resume is not exact."""
    message = f"This resume is not exact: {reason}."
    log.warning("%s", message)
    note_incident(context.run, "inexact resume", checkpoint.step, message)

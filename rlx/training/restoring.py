"""Putting a trainer where a checkpoint left off: exactly, or under a fork's changes."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rlx.algorithms.buffers import replay
from rlx.algorithms.rng import set_rng_state
from rlx.algorithms.sb3.weights import read_weights, restore_weights, with_current_hyperparameters
from rlx.algorithms.state import move_recurrent_state
from rlx.config.schema import TrainConfig
from rlx.envs.checks.quick import first_state, repeats_itself
from rlx.envs.state import with_changed_start
from rlx.errors import InputError, RlxError, RunError
from rlx.runs.checkpoints import Checkpoint
from rlx.runs.folder import RunFolder
from rlx.runs.policy_files import PolicyFiles
from rlx.runs.record import INEXACT_RESUME, note_incident, read_config, read_record
from rlx.runs.segments import read_segments
from rlx.system.cores import available_cores
from rlx.system.sources import edited_sources
from rlx.training.context import RankContext

if TYPE_CHECKING:
    from rlx.training.rollout_trainer import RolloutTrainer
    from rlx.training.trainer import Trainer

_SAVE_IT = "give the class state_dict and load_state_dict"

# Keys of a trainer's `setup`.
USES_FAST_PATHS = "the use of the fast paths"
ROUNDING_VERSION = "the version of rlx's rounding"

log = logging.getLogger(__name__)


def load_model(trainer: "Trainer", checkpoint: Checkpoint, part: int) -> dict[str, Any]:
    """Load the weights, replay buffer and clocks, and return the trainer's own state."""
    context, model = trainer.context, trainer.model
    # An optimiser moves its averages to the device itself, and must keep its step counts here.
    saved = torch.load(checkpoint.state(part), map_location="cpu", weights_only=False)
    weights = read_weights(checkpoint)
    if any(key.startswith(("algo.", "callbacks")) for key in _forked_keys(context, checkpoint)):
        weights = with_current_hyperparameters(model, weights)
    restore_weights(model, weights)
    if getattr(model, "replay_buffer", None) is not None:
        _load_replay_buffer(trainer, checkpoint, saved)
    context.stopwatch.seconds.update(saved["time_spent"])
    return saved["trainee"] | {"elapsed": saved["elapsed"]}


def resume_rollouts(trainer: "RolloutTrainer", checkpoint: Checkpoint) -> float:
    """Restore a rank's model and episodes, and return the training time at the checkpoint."""
    context = trainer.context
    same_ranks = checkpoint.manifest()["ranks"] == context.config.hardware.world_size
    state = load_model(trainer, checkpoint, context.rank if same_ranks else 0)
    forked = _forked_keys(context, checkpoint)
    reasons: list[str | None] = []
    replayed, has_episodes = False, same_ranks and "games" in state
    if has_episodes:
        replayed = _restore_episodes(trainer, state, forked, reasons)
    else:
        trainer.load_state_dict({key: state[key] for key in ("steps", "progress")})
        env_state = PolicyFiles.in_folder(checkpoint).read_env_state()
        trainer.tracker.load_env_state(_under_forked_keys(context, forked, [env_state])[0])
        trainer.start_episodes()
        trainer.start_user_code()
        reasons += ["the ranks have changed, so they start fresh episodes"] * (context.rank == 0)
    move_recurrent_state(trainer.model)
    reasons += trainer.restore_user_code(state)
    if replayed:
        # The environments and users' code may have drawn from the generators just now.
        set_rng_state(trainer.model, state["generators"])
    elif has_episodes:
        trainer.start_episodes()
    if has_episodes and "fast" not in forked:
        reasons += _changes(state["setup"], trainer.setup)
    edited = edited_sources(state.get("sources", {}), trainer.sources)
    edited += trainer.tracker.edited_sources()
    for reason in dict.fromkeys(edited):
        warn_inexact(context, checkpoint, reason)
    for reason in dict.fromkeys(filter(None, reasons)):
        # A fork that changes anything has no run to be the same as.
        if not forked:
            warn_inexact(context, checkpoint, reason)
        elif reason.startswith("rlx cannot know"):
            log.warning("The fork is not exact: %s.", reason)
    return state["elapsed"]


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    # The oldest checkpoints record neither.
    before = {ROUNDING_VERSION: 1, USES_FAST_PATHS: now[USES_FAST_PATHS]} | before
    # Stock SB3 does its own rounding, and the sum of two ranks is the same in any order.
    if not (before[USES_FAST_PATHS] and now[USES_FAST_PATHS]) and now["ranks"] <= 2:
        del before[ROUNDING_VERSION]
    changed = [key for key, value in now.items() if before.get(key, value) != value]
    return [f"{key} changed from {before[key]} to {now[key]}" for key in changed]


def warn_inexact(context: RankContext, checkpoint: Checkpoint, reason: str) -> None:
    """Say, on the console and in the run's incidents, why a resume is not exact."""
    parent = read_record(context.run).parent
    what = "fork" if parent and parent.step == checkpoint.step else "resume"
    message = f"This {what} is not exact: {reason}."
    log.warning("%s", message)
    note_incident(context.run, INEXACT_RESUME, checkpoint.step, message)


def _restore_episodes(
    trainer: "RolloutTrainer", state: dict[str, Any], forked: list[str], reasons: list[str | None]
) -> bool:
    """Returns whether the episodes go on where they were. If not, fresh ones must be started."""
    context, threads = trainer.context, state["setup"]["threads"]
    if context.config.hardware.threads == "auto" and threads <= available_cores():
        trainer.threads = threads
    tracker, games = trainer.tracker, state["games"]
    if any(key in ("seed", "n_envs") or key.startswith("env.") for key in forked):
        trainer.load_state_dict({key: state[key] for key in ("steps", "progress")})
        snapshots = games.get("snapshots", [])
        states = _under_forked_keys(context, forked, [each["state"] for each in snapshots])
        games["snapshots"] = [x | {"state": s} for x, s in zip(snapshots, states, strict=True)] or [
            {}
        ]
        tracker.restore_changes(games, trainer.start_user_code)
        return False
    if any(key.startswith("algo.action_noise") for key in forked):
        state["episodes"]["model"].pop("action_noise", None)
    trainer.load_state_dict(state)
    context.heartbeat.set_stage("replaying episodes")
    if cause := _why_not_replay(context.config, state):
        tracker.restore_changes(games, trainer.start_user_code)
        reasons.append(f"{cause}, so fresh episodes start")
        return False
    replayed = tracker.load_state_dict(games, trainer.start_user_code)
    reasons += tracker.inexact_reasons()
    lost = f"{', '.join(tracker.lost_attributes)} did not come back with the replay"
    if not replayed:
        reasons.append(
            "the environments did not replay to the same observations and rewards, so they start "
            "fresh episodes" + f". {lost}; {_SAVE_IT}" * bool(tracker.lost_attributes)
        )
    elif tracker.lost_attributes:
        message = (
            f"{lost}. The replayed steps were the same. If it can change later ones, {_SAVE_IT}."
        )
        log.warning("%s", message)
        note_incident(context.run, "unsaved state", state["steps"], message)
    return replayed


def _why_not_replay(config: TrainConfig, state: dict[str, Any]) -> str | None:
    if state.get("mid_rollout"):
        return "training had ended within a rollout"
    if not config.env.replay:
        return "env.replay is false"
    # Without a trail, a replay cannot stop at its first difference, so it is tried on spare copies.
    first = state["games"].get("snapshots", [{"history": 0}])[0]
    is_blind = first["history"] is not None and not first.get("trail")
    if is_blind and not repeats_itself(config.env, config.hardware):
        return "the environment does not repeat itself from a seed"
    return None


def _under_forked_keys(
    context: RankContext, forked: list[str], states: list[bytes | None]
) -> list[bytes | None]:
    """Environments' saved states, without the entries that would undo the `env` keys of a fork."""
    if not any(states) or not any(key.startswith(("env.kwargs", "env.wrappers")) for key in forked):
        return states
    config = context.config
    try:
        starts = [
            first_state(env, config.hardware)
            for env in (_config_of_checkpoint(context.run).env, config.env)
        ]
    except RlxError as error:
        raise InputError(
            "The environment's saved state may undo the keys of this fork, and rlx cannot build it "
            f"as its parent had it to find out: {error}\nFork with checkpoint=0, or use init=."
        ) from None
    return [state and with_changed_start(state, *starts) for state in states]


def _config_of_checkpoint(fork: RunFolder) -> TrainConfig:
    """The settings under which a fork's first checkpoint was made."""
    parent = read_record(fork).parent
    assert parent is not None
    run = RunFolder(Path(parent.path))
    earlier = read_record(run).parent
    is_inherited = earlier is not None and earlier.step == parent.step
    return _config_of_checkpoint(run) if is_inherited else read_config(run)


def _load_replay_buffer(trainer: "Trainer", checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
    context, buffer, rest = trainer.context, trainer.model.replay_buffer, saved["replay"]
    forked = _forked_keys(context, checkpoint)
    rows = saved.get("replay_rows", checkpoint.step // context.config.n_envs)
    pieces = read_segments(context.run, checkpoint.manifest()["replay"])
    if forked:
        # A buffer for n-step returns keeps these two hyperparameters itself.
        rest = {key: value for key, value in rest.items() if key not in ("gamma", "n_steps")}
    if "algo.buffer_size" in forked:
        replay.restore_resized(buffer, rest, pieces, rows)
        return
    if saved["trainee"].get("replay_reshaped"):
        replay.reshape(buffer, saved["replay_layout"])
    if not saved["replay_layout"]:
        # It was saved whole, so none of its rows is in replay/.
        replay.restore(buffer, rest, [])
        return
    if replay.layout(buffer) != saved["replay_layout"]:
        raise RunError(
            "The saved replay buffer has another layout than this configuration's. "
            "Resume with the hardware keys and the versions that run.json records."
        )
    replay.restore(buffer, rest, pieces)
    trainer.replay_rows = rows
    if "replay_checksum" in saved and saved["replay_checksum"] != replay.checksum(buffer):
        reason = (
            "old rows of the replay buffer were rewritten after they had been saved; a buffer "
            "class of your own is saved whole"
        )
        warn_inexact(context, checkpoint, reason)


def _forked_keys(context: RankContext, checkpoint: Checkpoint) -> list[str]:
    """The keys that differ from those under which the checkpoint was made."""
    parent = read_record(context.run).parent
    return parent.changed if parent and parent.step == checkpoint.step else []

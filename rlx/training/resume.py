"""Restoring a rank from a checkpoint, and saying when the resume cannot be exact."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from stable_baselines3.common.buffers import ReplayBuffer

from rlx.algorithms.agent import Agent
from rlx.algorithms.buffers import replay
from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.rng import set_rng_state
from rlx.algorithms.sb3.agents import SB3Agent
from rlx.algorithms.sb3.weights import (
    Weights,
    read_weights,
    restart_entropy_tuning,
    restore_weights,
    with_current_hyperparameters,
)
from rlx.config.settings import flatten
from rlx.envs.quick_check import initial_state, is_deterministic
from rlx.envs.state import with_changed_start
from rlx.envs.tracker import EpisodeTracker, can_verify_replay
from rlx.errors import InputError, RlxError, RunError
from rlx.policies.files import PolicyFiles
from rlx.runs.checkpoints import Checkpoint, read_segments
from rlx.runs.history import config_at_fork, library_versions
from rlx.runs.ranks import Stage
from rlx.runs.record import IncidentCause, IncidentKind
from rlx.system.user_code import edited_sources
from rlx.training.context import RankContext
from rlx.training.strategies import SingleProcess

if TYPE_CHECKING:
    from rlx.training.user_code import UserCode

# How messages name the keys of `Setup.state_dict`. The other keys are shown as they are.
_SETUP_LABELS = {
    "fast_paths": "the use of the fast paths",
    "kernel_version": "the version of rlx's rounding",
    "cpu_capability": "the processor's instruction set",
}
_SAVE_STATE = "give the class state_dict and load_state_dict"

log = logging.getLogger(__name__)


class Setup:
    """The hardware, libraries and user code, which must stay the same for an exact resume."""

    def __init__(self, agent: Agent, threads: int, sources: dict[str, Any]) -> None:
        """`sources` are the checksums of the user's classes and functions that take part."""
        self.agent, self.threads, self.sources = agent, threads, sources

    def state_dict(self) -> dict[str, Any]:
        """Return the setup as a checkpoint stores it."""
        return {
            "device": self.agent.model.device.type,
            "threads": self.threads,
            "ranks": self.agent.group.size,
            "fast_paths": self.agent.uses_fast_path(),
            "kernel_version": kernels.ROUNDING,
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            **{name: version for name, version in library_versions().items() if name != "rlx"},
            "sources": self.sources,
        }

    def changes_since(self, saved: dict[str, Any]) -> list[str]:
        """Return a sentence for each change of hardware or libraries."""
        current = self.state_dict()
        del current["sources"]
        # Stock SB3 does its own rounding, and the sum over two ranks is the same in any order.
        are_both_fast = current["fast_paths"] and saved.get("fast_paths", True)
        if not are_both_fast and current["ranks"] <= 2:
            del current["kernel_version"]
        return [
            f"{_SETUP_LABELS.get(key, key)} changed from {saved[key]} to {value}"
            for key, value in current.items()
            if saved.get(key, value) != value
        ]


class Resume:
    """One rank's return to a checkpoint. The checkpoint may be the first of a fork."""

    def __init__(self, context: RankContext, checkpoint: Checkpoint) -> None:
        self.context, self.checkpoint = context, checkpoint
        same_ranks = checkpoint.manifest()["ranks"] == context.config.hardware.world_size
        self._saved_rank = context.rank if same_ranks and not context.is_server else 0
        self._saved = self._read_state()
        self.state: dict[str, Any] = self._saved["trainer"]
        self.elapsed: float = self._saved["elapsed"]
        # Whether the checkpoint has the episodes that were under way on this rank.
        self.has_episodes = same_ranks and "envs" in self.state
        # The keys that a fork has changed since the checkpoint, with their new values.
        values = flatten(context.config.to_dict())
        keys = context.run.record.forked_keys(checkpoint.step)
        self.forked: dict[str, Any] = {key: values.get(key) for key in keys}
        self.replay_rows_on_disk = 0
        self._warnings: set[str] = set()

    def has_forked(self, *prefixes: str) -> bool:
        """Return whether a fork has changed a key that begins with one of the prefixes."""
        return any(key.startswith(prefixes) for key in self.forked)

    def weights(self, agent: Agent) -> Weights:
        """Return the checkpoint's weights, with the optimiser settings of a fork."""
        weights = read_weights(self.checkpoint)
        if self.has_forked("algo.", "callbacks"):
            return with_current_hyperparameters(agent.model, weights)
        return weights

    def env_state(self) -> bytes | None:
        """Return the environment's state that was saved with the policy."""
        return PolicyFiles.in_folder(self.checkpoint).read_env_state()

    def restore_model(self, agent: Agent) -> None:
        """Load the weights, the replay buffer and the time spent on each activity."""
        restore_weights(agent.model, self.weights(agent))
        if agent.replay_buffer is not None:
            self._restore_replay_buffer(agent.replay_buffer)
        self.context.stopwatch.seconds.update(self._saved["time_spent"])

    def reload_model(self, agent: Agent) -> None:
        """Undo what has been done to the weights and the replay buffer since `restore_model`."""
        # A buffer that was saved whole has taken the saved arrays as its own, so read them again.
        self._saved["replay"] = self._read_state()["replay"]
        self.restore_model(agent)

    def restore_rank(
        self,
        agent: SB3Agent,
        strategy: SingleProcess,
        setup: Setup,
        user_code: "UserCode | None",
        after_first_reset: Callable[[], None],
    ) -> None:
        """Restore all the state of a rank that has environments."""
        state, tracker = self.state, strategy.envs.tracker
        self.restore_model(agent)
        strategy.envs.global_step = state["global_step"]
        agent.load_state_dict({"counters": state["agent"]["counters"]})
        is_replayed = False
        if self.has_episodes:
            is_replayed = self._restore_episodes(agent, tracker, after_first_reset)
        else:
            tracker.load_env_state(self._without_forked_entries([self.env_state()])[0])
            strategy.start_episodes()
            after_first_reset()
            if self.context.rank == 0:
                self.note_difference("the ranks have changed, so they start fresh episodes")
        agent.move_episodes_to_device()

        if user_code:
            user_code.restore(self)
        else:
            for name in state.get("user_code", {}).get("states", {}):
                self.note_difference(f"the checkpoint was made with {name}")
        if is_replayed:
            # The environments and user code may have drawn from the generators just now.
            set_rng_state(agent.model, state["agent"]["rng"])
        elif self.has_episodes:
            strategy.start_episodes()
        if "algo.ent_coef" in self.forked:
            restart_entropy_tuning(agent.model)

        saved_sources = state.get("setup", {}).get("sources", {})
        for reason in edited_sources(saved_sources, setup.sources) + tracker.edited_sources():
            self.warn_inexact(reason, IncidentCause.SOURCE_EDITED)
        if self.has_episodes:
            for reason in setup.changes_since(state["setup"]):
                self.note_difference(reason)

    def warn_inexact(self, reason: str, cause: IncidentCause | None = None) -> None:
        """Say why the resume is not exact, on the console and in the run's incidents."""
        if reason in self._warnings:
            return
        self._warnings.add(reason)
        run, step = self.context.run, self.checkpoint.step
        what = "fork" if run.record.is_fork_at(step) else "resume"
        message = f"This {what} is not exact: {reason}."
        log.warning("%s", message)
        run.note(IncidentKind.INEXACT_RESUME, step, message, cause)

    def note_difference(self, reason: str) -> None:
        """Warn of a difference from an unbroken run, unless a fork differs from it on purpose."""
        if not self.forked:
            self.warn_inexact(reason)

    def note_lost_state(self, reason: str) -> None:
        """Warn of state that could not be restored, which matters in a fork too."""
        if self.forked:
            log.warning("The fork is not exact: %s.", reason)
        else:
            self.warn_inexact(reason)

    def _read_state(self) -> dict[str, Any]:
        # An optimiser moves its averages to the device itself, and keeps its step counts here.
        load = functools.partial(torch.load, map_location="cpu", weights_only=False)
        return self.checkpoint.read_state(self._saved_rank, load)

    def _restore_episodes(
        self, agent: Agent, tracker: EpisodeTracker, after_first_reset: Callable[[], None]
    ) -> bool:
        """Replay the episodes that were under way. Return False if new ones must start."""
        envs_state, agent_state = self.state["envs"], self.state["agent"]
        if {"seed", "n_envs"} & self.forked.keys() or self.has_forked("env."):
            edit = self._without_forked_entries
            tracker.restore_changes(envs_state, after_first_reset, edit_states=edit)
            return False
        if self.has_forked("algo.action_noise"):
            agent_state["episodes"]["model"].pop("action_noise", None)
        agent.load_state_dict(agent_state)
        self.context.heartbeat.set_stage(Stage.REPLAYING)
        if cause := self._why_not_replay():
            tracker.restore_changes(envs_state, after_first_reset)
            self.note_difference(f"{cause}, so fresh episodes start")
            return False

        is_replayed = tracker.load_state_dict(envs_state, after_first_reset)
        for reason in tracker.inexact_reasons():
            self.note_difference(reason)
        lost = f"{', '.join(tracker.lost_attributes)} did not come back with the replay"
        if not is_replayed:
            remedy = f". {lost}; {_SAVE_STATE}" if tracker.lost_attributes else ""
            self.note_difference(
                "the environments did not replay to the same observations and rewards, so they "
                f"start fresh episodes{remedy}"
            )
        elif tracker.lost_attributes:
            message = (
                f"{lost}. The replayed steps were the same. "
                f"If it can change later ones, {_SAVE_STATE}."
            )
            log.warning("%s", message)
            self.context.run.note(IncidentKind.UNSAVED_STATE, self.checkpoint.step, message)
        return is_replayed

    def _why_not_replay(self) -> str | None:
        config = self.context.config
        if self.state.get("user_code", {}).get("mid_rollout"):
            return "training had ended within a rollout"
        if not config.env.replay:
            return "env.replay is false"
        # A replay that cannot stop at its first difference is tried on spare copies first.
        if not (
            can_verify_replay(self.state["envs"]) or is_deterministic(config.env, config.hardware)
        ):
            return "the environment does not repeat itself from a seed"
        return None

    def _without_forked_entries(self, states: Sequence[bytes | None]) -> list[bytes | None]:
        """Return saved environment states without the entries that would undo a fork's keys."""
        if any(states) and self.context.config.env.is_batched and self.has_forked("env.", "n_envs"):
            self.note_lost_state("the simulator's saved state does not fit the new settings")
            return [None for _ in states]
        if not any(states) or not self.has_forked("env.kwargs", "env.wrappers"):
            return list(states)
        config = self.context.config
        try:
            envs = config_at_fork(self.context.run).env, config.env
            parent_start, fork_start = (initial_state(env, config.hardware) for env in envs)
        except RlxError as error:
            raise InputError(
                "The environment's saved state may undo the keys of this fork, and rlx cannot "
                f"build it as its parent had it to find out: {error}\n"
                "Fork with checkpoint=0, or use init=."
            ) from None
        return [state and with_changed_start(state, parent_start, fork_start) for state in states]

    def _restore_replay_buffer(self, buffer: ReplayBuffer) -> None:
        saved, rest = self._saved, self._saved["replay"]
        rows = read_segments(self.context.run, self.checkpoint.manifest()["replay"])
        if self.forked:
            # A buffer for n-step returns keeps these two hyperparameters itself.
            rest = {key: value for key, value in rest.items() if key not in ("gamma", "n_steps")}
        if "algo.buffer_size" in self.forked:
            replay.restore_resized(buffer, rest, rows, saved["replay_rows"])
            return
        if self.state.get("user_code", {}).get("replay_reshaped"):
            replay.reshape(buffer, saved["replay_layout"])
        if not saved["replay_layout"]:
            # The buffer was saved whole, so none of its rows is in replay/.
            replay.restore(buffer, rest, [])
            return
        if replay.layout(buffer) != saved["replay_layout"]:
            raise RunError(
                "The saved replay buffer has another layout than this configuration's. "
                "Resume with the hardware keys and the versions that run.json records."
            )
        replay.restore(buffer, rest, rows)
        self.replay_rows_on_disk = saved["replay_rows"]
        if "replay_checksum" in saved and saved["replay_checksum"] != replay.checksum(buffer):
            self.warn_inexact(
                "old rows of the replay buffer were rewritten after they had been saved; a buffer "
                "class of your own is saved whole"
            )

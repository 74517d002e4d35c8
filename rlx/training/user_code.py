"""The user's callbacks and subclass in a run. A run without them pays for none of this."""

import copy
from collections.abc import Callable
from typing import Any

from rlx.algorithms.arguments import stock_class
from rlx.algorithms.buffers import replay
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.sb3.agents import ARSAgent, SB3Agent
from rlx.algorithms.sb3.callbacks import Callbacks, build_callbacks, normalize_evaluations
from rlx.algorithms.sb3.edits import ModelEdits, are_equal
from rlx.algorithms.sb3.weights import copy_weights, restore_weights
from rlx.algorithms.user_state import UserState
from rlx.envs.vec_env import UserCodeVecEnv
from rlx.runs.record import FinishCause, FinishReason
from rlx.training.context import RankContext
from rlx.training.resume import Resume
from rlx.training.user_logger import UserLogger

_MAX_PATHS_NAMED = 3


class UserCode:
    """Gives user code all that SB3's `learn` would, and keeps its state in the checkpoints."""

    def __init__(
        self,
        context: RankContext,
        agent: SB3Agent,
        env: UserCodeVecEnv,
        logger: UserLogger,
        *,
        is_new_run: bool,
    ) -> None:
        """Build the callbacks, and set the agent up with them."""
        config, model = context.config, agent.model
        self._agent, self._env, self._logger = agent, env, logger
        self.has_own_learn = type(model).learn is not stock_class(config.algo).learn
        # Callbacks from Python were built before the run, and the result is to be the same.
        with preserved_rng():
            self.callbacks = build_callbacks(config.callbacks, context.callbacks)
        normalize_evaluations(self.callbacks, model.env or env)
        subclass = model if config.algo._target_ else None
        self._user_state = UserState(subclass, self.callbacks, list(config.callbacks))
        self._built_layout = self._replay_layout()
        self._events = Callbacks(agent.running_callbacks())
        agent.set_up(config.total_timesteps, self._events, is_new_run=is_new_run)
        self._edits = ModelEdits(model, self.callbacks)
        self._is_new_run = is_new_run
        self._is_mid_rollout = False

    def start(self) -> None:
        """Send the callbacks their first events. The environments have just had their first reset.

        A resume sends these events again, as a second call of `learn` would.
        """
        self._agent.accept_model()
        self._loaded_buffer = None if self._is_new_run else self._replay_fingerprint()
        self._env.forget_seeds()
        self._events.callbacks = list(self.callbacks)
        self._events.init_callback(self._agent.model)
        self._agent.start_callbacks()
        self._env.remember_attributes()

    def run_own_learn(self, before_rollout: Callable[[], bool]) -> bool:
        """Train through the subclass's own `learn`. Return True if that came to its own end."""
        return self._agent.run_own_learn(before_rollout)

    def finish_early(self, cause: FinishCause) -> FinishReason:
        """Note that user code has ended training, and return the reason."""
        self._is_mid_rollout = not isinstance(self._agent, ARSAgent)
        if self._events.stopped_by:
            return FinishReason(FinishCause.CALLBACK, name=self._events.stopped_by)
        if cause is FinishCause.LEARN_RETURNED:
            return FinishReason(cause, name=type(self._agent.model).__name__)
        return FinishReason(cause, name="collect_rollouts")

    def end_training(self) -> None:
        """Send the callbacks their last event."""
        self._agent.end_training()
        self._agent.callback.on_training_end()

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state of the user's objects, and of their edits to the model."""
        self._env.check_for_direct_edits()
        return {
            "states": self._user_state.state_dict(),
            "as_built": self._user_state.as_built,
            "edits": self._edits.state_dict() if self.callbacks else None,
            "fallback_reason": self._agent.fallback_reason,
            "logger": self._logger.state_dict(),
            "monitors": self._env.state_dict(),
            "mid_rollout": self._is_mid_rollout,
            "replay_reshaped": self._replay_layout() != self._built_layout,
            "replay_sum": self._replay_sum(),
        }

    def restore(self, resume: Resume) -> None:
        """Restore what `state_dict` returned. The callbacks have just had their first events."""
        # The checkpoint may come from a run without user code.
        agent, state = self._agent, resume.state.get("user_code", {})
        states = state.get("states", {})
        added = self._user_state.added_since(states)
        removed = self._user_state.removed_since(states)
        # What callbacks do at the start is normally undone, since they did it at the first start
        # too. But with new or changed callbacks it is meant to happen.
        keep_newer = bool(added) or resume.has_forked("callbacks")
        edits = state.get("edits") if self.callbacks else None

        self._logger.load_state_dict(state.get("logger", {}))
        self._env.load_state_dict(state.get("monitors"))
        if (reason := state.get("fallback_reason")) and not keep_newer:
            agent.fall_back(reason)
        with self._events.guard:
            if edits:
                self._edits.restore_settings(edits, keep_newer=keep_newer)
                self._edits.restore_tensors(edits, keep_newer=keep_newer)
            unknown = self._user_state.load_state_dict(
                states, agent.model.device, resume.forked, state.get("as_built", {})
            )
            if edits:
                self._edits.restore_schedules(edits, resume.forked, keep_newer=keep_newer)
        agent.uses_fast_path()  # This falls back if a restored edit requires it.
        if self.callbacks and not keep_newer:
            self._undo_start(resume)
            agent.accept_model()

        if unknown:
            resume.note_lost_state(
                f"rlx cannot know the state of {', '.join(unknown)}, "
                "without state_dict and load_state_dict"
            )
        if added:
            resume.note_difference(f"the checkpoint was made without {', '.join(added)}")
        if removed:
            resume.note_difference(f"the checkpoint was made with {', '.join(removed)}")
        if edits and (paths := self._edits.missing(edits)):
            resume.note_lost_state(
                f"rlx cannot know what a callback did to {', '.join(paths[:_MAX_PATHS_NAMED])}; "
                "have it do so again in _on_training_start or load_state_dict"
            )
        if state.get("replay_sum") not in (None, self._replay_sum()):
            resume.note_difference(
                "old observations or dones in the replay buffer were rewritten after they had "
                "been saved; a buffer class of your own is saved whole"
            )

    def _undo_start(self, resume: Resume) -> None:
        """Load again whatever the callbacks have just changed in their first events."""
        agent, model = self._agent, self._agent.model
        if self._replay_fingerprint() != self._loaded_buffer:
            resume.reload_model(agent)
        # Load only what differs: loading gives an optimiser new groups and state, and a callback
        # may hold references to the old ones.
        current = copy_weights(model)
        changed = {
            kind: {
                name: x for name, x in saved.items() if not are_equal(x, current[kind].get(name))
            }
            for kind, saved in resume.weights(agent).items()
        }
        restore_weights(model, changed, is_partial=True)
        if resume.forked:
            return
        saved = resume.state["agent"]
        agent.load_state_dict({"counters": saved["counters"]})
        noise = saved.get("episodes", {}).get("model", {}).get("action_noise")
        if noise is not None and type(noise) is type(model.action_noise):
            vars(model.action_noise).update(copy.deepcopy(vars(noise)))

    def _replay_layout(self) -> dict[str, tuple[int, ...]]:
        buffer = self._agent.replay_buffer
        return {} if buffer is None else replay.layout(buffer)

    def _replay_sum(self) -> int | None:
        buffer = self._agent.replay_buffer
        return None if buffer is None else replay.sum_of_observations(buffer)

    def _replay_fingerprint(self) -> object:
        """Return a value that changes if the replay buffer is replaced, added to or rewritten."""
        buffer = self._agent.replay_buffer
        if buffer is None:
            return None
        return buffer, buffer.pos, replay.checksum(buffer), self._replay_sum()

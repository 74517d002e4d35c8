"""A trainer for a run with a subclass or callbacks of the user's. Other runs pay for none of it."""

import contextlib
import copy
import time
from collections.abc import Callable
from typing import Any

from rlx.algorithms import state as agent_state
from rlx.algorithms.acceleration import show_stock_classes
from rlx.algorithms.arguments import stock_class
from rlx.algorithms.buffers import replay
from rlx.algorithms.iteration import Iterations
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.sb3.callbacks import build_callbacks, with_children
from rlx.algorithms.sb3.edits import ModelEdits, are_equal
from rlx.algorithms.user_state import UserState
from rlx.config.environments import SUCCESS_KEY
from rlx.distributed.group import ProcessGroup
from rlx.envs.tracker import Episode
from rlx.envs.vec_env import UserCodeVecEnv
from rlx.system.sources import users_classes
from rlx.training.context import RankContext
from rlx.training.loggers.user_logger import UserLogger
from rlx.training.restoring import load_model
from rlx.training.rollout_trainer import RolloutTrainer

_STRETCH_SECONDS = 0.05
_PATHS_NAMED = 3


class UserCodeTrainer(RolloutTrainer):
    """Gives users' code all that SB3's `learn` would, and keeps its state in the checkpoints."""

    _env: UserCodeVecEnv
    update_log: UserLogger

    def __init__(self, context: RankContext) -> None:
        super().__init__(context, ProcessGroup())
        self.has_user_code = True
        self._is_mid_rollout = False

    def make_env(self, on_episodes: Callable[[list[Episode]], None]) -> UserCodeVecEnv:
        return UserCodeVecEnv(self.tracker, on_episodes, lambda: self.context.elapsed)

    def make_logger(self) -> UserLogger:
        config, folder = self.context.config, self.context.run.path
        # An EvalCallback's scores must not mix with those of rlx's own evaluations.
        names = ["mean_reward", "success_rate"] if config.eval.episodes else []
        renamed = {f"eval/{name}": f"eval/callback_{name}" for name in names}
        if SUCCESS_KEY in config.env.info_keys:
            # SB3 leaves out the episodes that lack the key, and counts lost lives.
            renamed["rollout/success_rate"] = "rollout/sb3_success_rate"
        budget = config.total_timesteps
        return UserLogger(folder, self._loggers, lambda: self.steps, budget, renamed)

    def make_iterations(self) -> Iterations:
        config, model = self.context.config, self.model
        subclass = model if config.algo._target_ else None
        self._guard = None if subclass else show_stock_classes(model, config.algo)
        # Those from Python were built before the run, and the result is to be the same.
        with preserved_rng():
            self._callbacks = build_callbacks(config.callbacks, self.context.callbacks)
        self._user_state = UserState(subclass, self._callbacks, list(config.callbacks))
        self._built_layout = self._replay_layout()
        iterations = Iterations(
            model, config.total_timesteps, user_code=True, fresh=not self.resumed, guard=self._guard
        )
        self._edits = ModelEdits(model, self._callbacks)
        return iterations

    @property
    def uses_fast_paths(self) -> bool:
        return self._guard is not None and self._guard.can_update()

    def users_definitions(self) -> list[Any]:
        return super().users_definitions() + users_classes(with_children(self._callbacks))

    def start_user_code(self) -> None:
        if self._guard:
            self._guard.accept_model()
        self._loaded_buffer = self._replay_outline()
        self._env.forget_seeds()
        self._iterations.start_callbacks(self._callbacks)
        self._env.remember_attributes()
        super().start_user_code()

    def restore_user_code(self, state: dict[str, Any]) -> list[str]:
        """The callbacks have just had a start's events again, and may have edited the model."""
        copies, forked, guard = state.get("user", {}), self.forked_values(), self._guard
        # Then what the callbacks did at this start is meant to be new, and is not taken back.
        has_new_start = bool(self._user_state.added_since(copies)) or any(
            key.startswith("callbacks") for key in forked
        )
        edits = state.get("edits") if self._callbacks else None
        self.update_log.load_state_dict(state.get("logger", {}))
        self._env.load_state_dict(state.get("monitors"))
        if guard and (change := state.get("left_fast_paths")) and not has_new_start:
            guard.leave(change)
        reasons = []
        with guard or contextlib.nullcontext():
            if edits:
                self._edits.restore_settings(edits, keep_newer=has_new_start)
                self._edits.restore_tensors(edits, keep_newer=has_new_start)
            as_built = state.get("as_built", {})
            unknown = self._user_state.load_state_dict(copies, self.model.device, forked, as_built)
            found = {
                "rlx cannot know the state of {}, without state_dict and load_state_dict": unknown,
                "the checkpoint was made without {}": self._user_state.added_since(copies),
                "the checkpoint was made with {}": self._user_state.removed_since(copies),
            }
            reasons += [reason.format(", ".join(names)) for reason, names in found.items() if names]
            if edits:
                self._edits.restore_schedules(edits, forked, keep_newer=has_new_start)
        if guard:
            guard.can_update()
        if self._callbacks and not has_new_start:
            self._take_back_start(state, forked)
            if guard:
                guard.accept_model()
        if edits and (paths := self._edits.missing(edits)):
            reasons.append(
                f"rlx cannot know what a callback did to {', '.join(paths[:_PATHS_NAMED])}; have "
                "it do so again in _on_training_start or load_state_dict"
            )
        if state.get("replay_sum") not in (None, self._replay_sum()):
            reasons.append(
                "old observations or dones in the replay buffer were rewritten after they had "
                "been saved; a buffer class of your own is saved whole"
            )
        return reasons

    def run_loop(self) -> bool:
        if type(self.model).learn is stock_class(self.context.config.algo).learn:
            return super().run_loop()
        if self._iterations.run_own_learn(self._before_own_rollout):
            if not self.finished:
                self._finish_early(f"{type(self.model).__name__}.learn returned")
            self._before_own_rollout()
        return not self.is_stopped

    def advance(self, next_due: int) -> None:
        deadline = time.perf_counter() + _STRETCH_SECONDS
        while not self.finish_reason:
            start = time.perf_counter()
            goes_on = self._iterations.collect()
            collected = time.perf_counter()
            self._after_collecting(collected - start)
            if goes_on:
                self._iterations.update()
            else:
                self._finish_early("collect_rollouts returned False")
            self.after_update(time.perf_counter() - collected)
            if self.steps >= next_due or collected > deadline or self.context.stop.signal:
                break

    def end_training(self) -> None:
        if self._guard:
            self._guard.end_training()
        self._iterations.end_callbacks()

    def state_dict(self) -> dict[str, Any]:
        self._env.check_for_direct_edits()
        return super().state_dict() | {
            "user": self._user_state.state_dict(),
            "as_built": self._user_state.as_built,
            "edits": self._edits.state_dict() if self._callbacks else None,
            "left_fast_paths": self._guard.change if self._guard else None,
            "logger": self.update_log.state_dict(),
            "monitors": self._env.state_dict(),
            "mid_rollout": self._is_mid_rollout,
            "replay_reshaped": self._replay_layout() != self._built_layout,
            "replay_sum": self._replay_sum(),
        }

    def _take_back_start(self, state: dict[str, Any], forked: dict[str, Any]) -> None:
        """Load again what the callbacks have changed at this start, as they did at the first."""
        model, checkpoint = self.model, self.resumed
        assert checkpoint is not None
        if self._replay_outline() != self._loaded_buffer:
            load_model(self, checkpoint, 0)
        weights = agent_state.read_weights(checkpoint)
        if any(key.startswith("algo.") for key in forked):
            weights = agent_state.with_current_hyperparameters(model, weights)
        now = agent_state.copy_weights(model)
        # Loading gives an optimiser new groups and state, to which a callback may hold references.
        changed = {
            kind: {n: x for n, x in parts.items() if not are_equal(x, now[kind].get(n))}
            for kind, parts in weights.items()
        }
        agent_state.restore_weights(model, changed, is_partial=True)
        if not forked:
            agent_state.restore_attributes(model, state["progress"])
            noise = state.get("episodes", {}).get("model", {}).get("action_noise")
            if noise is not None and type(noise) is type(model.action_noise):
                vars(model.action_noise).update(copy.deepcopy(vars(noise)))

    def _replay_layout(self) -> dict[str, tuple[int, ...]]:
        buffer = getattr(self.model, "replay_buffer", None)
        return {} if buffer is None else replay.layout(buffer)

    def _replay_sum(self) -> int | None:
        buffer = getattr(self.model, "replay_buffer", None)
        return None if buffer is None else replay.sum_of_observations(buffer)

    def _replay_outline(self) -> tuple[object, ...]:
        buffer = getattr(self.model, "replay_buffer", None)
        if buffer is None or not self.resumed:
            return ()
        return buffer, buffer.pos, replay.checksum(buffer), self._replay_sum()

    def _before_own_rollout(self) -> bool:
        self._check_losses()
        self.update_log.send_if_due()
        self.context.stopwatch.seconds["environments"] += self._env.seconds_stepping
        self._env.seconds_stepping = 0.0
        return self.between_iterations()

    def _finish_early(self, otherwise: str) -> None:
        callback = self._iterations.callbacks.stopped_by
        self.finish_reason = f"{callback} returned False" if callback else otherwise
        self._is_mid_rollout = hasattr(self.model, "collect_rollouts")

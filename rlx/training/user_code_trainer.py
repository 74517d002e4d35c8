"""A trainer for a run with a subclass or callbacks of the user's. Other runs pay for none of it."""

import time
from typing import Any

from rlx.algorithms.acceleration import is_accelerated, stock_counterpart
from rlx.algorithms.arguments import stock_class
from rlx.algorithms.cpu.fallback import StockFallback
from rlx.algorithms.iteration import Iterations
from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.user_code.callbacks import build_callbacks, with_children
from rlx.algorithms.user_code.state import copy_user_state, restore_user_state
from rlx.config.environments import SUCCESS_KEY
from rlx.distributed.strategy import Strategy
from rlx.system.sources import users_classes
from rlx.training.context import RankContext
from rlx.training.loggers.user_logger import UserLogger
from rlx.training.rollout_trainer import RolloutTrainer

_STRETCH_SECONDS = 0.05


class UserCodeTrainer(RolloutTrainer):
    """Gives users' code all that SB3's `learn` would, and keeps its state in the checkpoints."""

    def __init__(self, context: RankContext) -> None:
        super().__init__(context, Strategy())
        self.has_user_code = True
        self._is_mid_rollout = False

    def make_iterations(self) -> Iterations:
        config, model = self.context.config, self.model
        # An EvalCallback's scores must not mix with those of rlx's own evaluations.
        names = ["mean_reward", "success_rate"] if config.eval.episodes else []
        renamed = {f"eval/{name}": f"eval/callback_{name}" for name in names}
        if SUCCESS_KEY in config.env.info_keys:
            # SB3 leaves out the episodes that lack the key, and counts lost lives.
            renamed["rollout/success_rate"] = "rollout/sb3_success_rate"
        self._logger = UserLogger(
            self.context.run.path,
            self._loggers,
            lambda: self.steps,
            config.total_timesteps,
            renamed,
        )
        model.set_logger(self._logger)
        self._subclass = model if config.algo._target_ else None
        self._fallback = None
        if is_accelerated(model):
            self._fallback = StockFallback(model, stock_counterpart(model, config.algo))
        # Those from Python were built before the run, and the result is to be the same.
        with preserved_rng():
            self._callbacks = build_callbacks(config.callbacks, self.context.callbacks)
        return Iterations(model, config.total_timesteps, user_code=True, fresh=not self.resumed)

    def users_definitions(self) -> list[Any]:
        return super().users_definitions() + users_classes(with_children(self._callbacks))

    def start_user_code(self) -> None:
        self._iterations.start_callbacks(self._callbacks)
        super().start_user_code()

    def restore_user_code(self, state: dict[str, Any]) -> list[str]:
        self._logger.load_state_dict(state.get("logger", {}))
        copies = state.get("user", {})
        reasons = restore_user_state(self._subclass, self._callbacks, copies, self.model.device)
        self._check_model()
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
        self._check_model()
        while not self.finish_reason:
            start = time.perf_counter()
            goes_on = self._iterations.collect()
            collected = time.perf_counter()
            self._after_collecting(collected - start)
            if goes_on:
                self._check_model()
                self._iterations.update()
            else:
                self._finish_early("collect_rollouts returned False")
            self.after_update(time.perf_counter() - collected)
            self._logger.send_if_due()
            if self.steps >= next_due or collected > deadline or self.context.stop.signal:
                break

    def end_training(self) -> None:
        self._iterations.end_callbacks()

    def scalars(self) -> dict[str, float]:
        # The model's logger sends its own.
        return {}

    def flush_metrics(self) -> None:
        self._logger.send()
        super().flush_metrics()

    def state_dict(self) -> dict[str, Any]:
        # What was recorded before a checkpoint must be in the logs that it vouches for.
        self._logger.send()
        return super().state_dict() | {
            "user": copy_user_state(self._subclass, self._callbacks),
            "logger": self._logger.state_dict(),
            "mid_rollout": self._is_mid_rollout,
        }

    def _before_own_rollout(self) -> bool:
        self._check_losses()
        self._logger.send_if_due()
        self.context.stopwatch.seconds["environments"] += self._env.seconds_stepping
        self._env.seconds_stepping = 0.0
        return self.between_iterations()

    def _finish_early(self, otherwise: str) -> None:
        callback = self._iterations.callbacks.stopped_by
        self.finish_reason = f"{callback} returned False" if callback else otherwise
        self._is_mid_rollout = hasattr(self.model, "collect_rollouts")

    def _check_model(self) -> None:
        if self._fallback:
            self._fallback.check()

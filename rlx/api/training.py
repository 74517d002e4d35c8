"""The Python API: `train`, `resume`, `load`, and the `Run` that they return.

`train` and `resume` call the same functions of rlx.launch.start as the commands do. Unlike a
command, they raise exceptions, and leave the calling process as they found it. Slow imports are
inside the functions, so that `load` imports neither torch nor Hydra.
"""

import contextlib
import logging
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rlx.config.settings import Count, PositiveCount, section, validate
from rlx.config.words import concealed_word, concealed_words
from rlx.errors import InputError, RunError
from rlx.policies.loading import CheckpointChoice, SavedPolicy
from rlx.runs.folder import RunFolder, one_run
from rlx.runs.logs import Evaluation
from rlx.runs.run import Run as StoredRun
from rlx.system.console import log_to_console, short_path
from rlx.system.user_code import add_to_module_path

if TYPE_CHECKING:
    import gymnasium as gym
    import pandas as pd
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import VecEnv

    from rlx.algorithms.policy import Policy
    from rlx.launch.start import Launch

PathLike = str | os.PathLike[str]
Simulator: TypeAlias = "gym.vector.VectorEnv[Any, Any, Any] | VecEnv"
EnvFactory: TypeAlias = "Callable[..., gym.Env[Any, Any] | Simulator] | Simulator"
Callbacks: TypeAlias = "BaseCallback | list[BaseCallback] | tuple[BaseCallback, ...]"


class Settings(dict[str, Any]):
    """Nested settings that can be read as `config["algo"]["gamma"]` or as `config.algo.gamma`."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return Settings(self[key]) if isinstance(self[key], dict) else self[key]


@dataclass(frozen=True)
class EvaluationResult(Evaluation):
    """The summary of an evaluation, with the return and the length of each episode."""

    returns: list[float]
    lengths: list[int]


@section
class _PolicyOptions:
    """The arguments of `Run.policy` and `Run.evaluate`, checked like the keys of `rlx eval`."""

    checkpoint: CheckpointChoice
    episodes: PositiveCount | None = None
    deterministic: bool | None = None
    max_steps: PositiveCount | None = None
    seed: Count | None = None


@dataclass(frozen=True)
class Run:
    """A run on disk. Each property and method reads the folder anew, so none goes out of date."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Settings:
        """The value of every key."""
        return Settings(StoredRun.open(self.path).record.config)

    @property
    def state(self) -> str:
        """One of starting, running, finished, paused, interrupted, failed and killed."""
        return str(StoredRun.open(self.path).state)

    def episodes(self, **options: Any) -> "pd.DataFrame":
        """Return one row for each training episode. The options are those of `load_episodes`."""
        from rlx.analysis.dataframes import load_episodes

        return load_episodes(self.path, **options)

    def metrics(self) -> "pd.DataFrame":
        """Return TensorBoard's scalars: a `step` column, and a column for each scalar."""
        from rlx.analysis.dataframes import read_metrics

        return read_metrics(RunFolder(self.path))

    def policy(self, checkpoint: str | int = "latest", *, partial: bool = False) -> "Policy":
        """Load a policy that acts on raw observations.

        :param checkpoint: "latest", "best" or a step.
        :param partial: Accept a policy that cannot apply all of the run's wrappers by itself. Its
            `wrap(env)` then adds the others to your environment.
        """
        options = validate(_PolicyOptions, {"checkpoint": checkpoint})
        saved = SavedPolicy.from_run([self.path], options.checkpoint)
        remedy = "Use run.policy(partial=True), and act in policy.wrap(env)."
        with _leaving_process_unchanged():
            return saved.for_raw_env(saved.load(), None if partial else remedy)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        checkpoint: str | int = "latest",
        deterministic: bool | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
    ) -> EvaluationResult:
        """Score a checkpoint's policy as `rlx eval` does. None stands for the run's own setting.

        `env_kwargs` override the environment's arguments, to score the policy on a variant.
        """
        from rlx.evaluation.scoring import evaluate

        given = {"episodes": episodes, "deterministic": deterministic, "max_steps": max_steps}
        options = vars(validate(_PolicyOptions, given | {"checkpoint": checkpoint, "seed": seed}))
        saved = SavedPolicy.from_run([self.path], options.pop("checkpoint"))
        saved = saved.with_changes({"env.kwargs": env_kwargs} if env_kwargs else {})
        with _leaving_process_unchanged():
            result = evaluate(saved, **options)
        return EvaluationResult(
            **vars(result.summary),
            returns=[episode.score for episode in result.episodes],
            lengths=[episode.length for episode in result.episodes],
        )


def load(path: PathLike) -> Run:
    """Open the run in a folder. This does not import torch."""
    return Run(StoredRun.open(_find_run(path)).path)


def train(
    *words: str, env: "EnvFactory | None" = None, callbacks: "Callbacks | None" = None
) -> Run:
    """Train one run, and return it when it has finished.

    An interrupt saves the run, and then raises KeyboardInterrupt.

    :param words: The key=value words of `rlx train`.
    :param env: A Gymnasium class, or a function that makes an environment, in place of `env=NAME`.
        It may make a batched simulator, or be one.
    :param callbacks: SB3 callbacks.
    """
    from rlx.config.hydra_job import write_hydra_record
    from rlx.config.resolver import resolve_one_run
    from rlx.launch.caller import PythonCall
    from rlx.launch.start import prepare_new_run

    arguments = _check_words(words)
    with _leaving_process_unchanged():
        add_to_module_path(os.getcwd())
        python = PythonCall(_as_factory(env), _as_list(callbacks))
        all_words = [*_words_for_env(env, arguments), *arguments]
        resolved = resolve_one_run(all_words, python.inspect_task)
        config, folder = resolved.config, resolved.folder("hydra.run.dir")
        command = shlex.join(["rlx", "train", *map(concealed_word, arguments)])
        launch = prepare_new_run(folder, config, command, resolved.words, python)
        if launch.is_new:
            write_hydra_record(resolved.tree, launch.run.path)
        return _start(launch)


def resume(
    path: PathLike,
    *words: str,
    env: "EnvFactory | None" = None,
    callbacks: "Callbacks | None" = None,
) -> Run:
    """Continue a run as `rlx resume` does, and return it when it has finished.

    :param env: Replaces the run's copy of the class or function that makes its environment.
    :param callbacks: Required if the run got callbacks from Python. Their state is then restored.
    """
    from rlx.launch.caller import PythonCall
    from rlx.launch.start import prepare_resume

    folder = _find_run(path)
    typed = dict(map(_split_word, concealed_words(_check_words(words))))
    with _leaving_process_unchanged():
        launch = prepare_resume(folder, typed, PythonCall(_as_factory(env), _as_list(callbacks)))
        return _start(launch) if launch else Run(folder)


def _find_run(path: PathLike) -> Path:
    """Return the absolute path of the one run at or under `path`."""
    folder = Path(path).expanduser()
    if not folder.exists():
        raise InputError(f"No such folder: {folder}. Check the path.")
    return one_run([folder]).path.absolute()


def _start(launch: "Launch") -> Run:
    """Train, and turn an exit code other than 0 into an exception."""
    from rlx.launch.start import start

    code = start(launch)
    if code == 0:
        return Run(launch.run.path)
    name = short_path(launch.run.path)
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt(f"The run is saved. Continue it with rlx.resume({name!r}).")
    if code > 128:
        # The program's own signal handler is back in place, and decides what happens next.
        signal.raise_signal(code - 128)
        raise RunError(f"{name} was stopped by {signal.Signals(code - 128).name}, and is saved.")
    failure = launch.run.reload().record.last_failure
    raise RunError(failure.message if failure else f"{name} failed; see its train.log.")


@contextlib.contextmanager
def _leaving_process_unchanged() -> Iterator[None]:
    """Set up rlx's logging for the block. Afterwards, restore logging and `sys.path`."""
    logger, search_path = logging.getLogger("rlx"), list(sys.path)
    handlers, level, propagates = list(logger.handlers), logger.level, logger.propagate
    if not handlers:
        log_to_console(level=level or logging.INFO)
    logger.setLevel(logging.INFO)  # The run's train.log gets INFO, whatever the console shows.
    try:
        yield
    finally:
        sys.path[:], logger.handlers[:], logger.propagate = search_path, handlers, propagates
        logger.setLevel(level)
        # The user may edit the environment before the next call, so its check must run again.
        if quick_check := sys.modules.get("rlx.envs.quick_check"):
            quick_check.forget_findings()


def _words_for_env(env: "EnvFactory | None", words: list[str]) -> list[str]:
    """Return the words that stand for the argument `env`."""
    if env is None:
        return []
    for word in words:
        if re.match(r"env(\.id)?=", word):
            raise InputError(f"Both {word} and env={env!r} name an environment. Leave one out.")
    from rlx.envs.families.gym import as_factory, factory_name

    return ["env=gym", f"env.id='{factory_name(as_factory(env))}'"]


def _check_words(words: Sequence[object]) -> list[str]:
    """Return the words as strings. Raise for an argument that is not exactly one word."""
    checked = []
    for word in words:
        if not isinstance(word, str | os.PathLike):
            raise InputError(f"{word!r} is not a word. Pass each as a string, such as 'algo=ppo'.")
        if re.match(r"[\w.+]+=[^\s'\"\[{]*\s+[\w.+]+=", os.fspath(word)):
            raise InputError(f"{word!r} is several words. Pass each as an argument of its own.")
        checked.append(os.fspath(word))
    return checked


def _split_word(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    if not equals:
        raise InputError(f"Cannot read {word}. Keys are written key=value.")
    return key.lstrip("+"), text


def _as_factory(env: "EnvFactory | None") -> "Callable[..., Any] | None":
    if env is None:
        return None
    from rlx.envs.families.gym import as_factory

    return as_factory(env)


def _as_list(callbacks: "Callbacks | None") -> "list[BaseCallback] | None":
    if callbacks is None:
        return None
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]

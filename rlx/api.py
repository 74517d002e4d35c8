"""Training from Python: the same runs as the command line makes, with exceptions for errors."""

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
from typing import TYPE_CHECKING, Any

from rlx.config.changes import with_factory
from rlx.config.environments import GymConfig, PythonConfig
from rlx.config.schema import TrainConfig
from rlx.config.settings import Count, PositiveCount, section, validate
from rlx.config.words import concealed_word, concealed_words
from rlx.errors import InputError, RunError
from rlx.policies.loading import CheckpointChoice, SavedPolicy
from rlx.runs.folder import RunFolder, one_run
from rlx.runs.history import named_code
from rlx.runs.logs import Evaluation
from rlx.runs.python_code import PythonCode, describe_code
from rlx.runs.record import CALLBACKS, ENV, RunRecord, read_record, true_state, update_record
from rlx.system.console import log_to_console, print_result, short_path
from rlx.system.user_code import add_to_module_path

if TYPE_CHECKING:
    import pandas as pd

    from rlx.algorithms.policy import Policy
    from rlx.launch.caller import Caller

PathLike = str | os.PathLike[str]
Factory = Callable[..., Any]


class Settings(dict[str, Any]):
    """Nested settings, which read as `config["algo"]["gamma"]` or as `config.algo.gamma`."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return Settings(self[key]) if isinstance(self[key], dict) else self[key]


@dataclass(frozen=True)
class EvaluationResult(Evaluation):
    """An evaluation's summary, with the return and the length of each episode."""

    returns: list[float]
    lengths: list[int]


@section
class _PolicyOptions:
    checkpoint: CheckpointChoice
    episodes: PositiveCount | None = None
    deterministic: bool | None = None
    max_steps: PositiveCount | None = None
    seed: Count | None = None


@dataclass(frozen=True)
class Run:
    """A run on disk. Each method reads what its folder holds at that moment."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config(self) -> Settings:
        """Every key's value."""
        return Settings(read_record(RunFolder(self.path)).config)

    @property
    def state(self) -> str:
        """starting, running, finished, paused, interrupted, failed or killed."""
        return true_state(RunFolder(self.path), read_record(RunFolder(self.path)))

    def episodes(self, **options: Any) -> "pd.DataFrame":
        """One row for each training episode. The options are those of `load_episodes`."""
        from rlx.analysis.dataframes import load_episodes

        return load_episodes(self.path, **options)

    def metrics(self) -> "pd.DataFrame":
        """What went to TensorBoard: a `step` column, and a column for each scalar."""
        from rlx.analysis.dataframes import read_metrics

        return read_metrics(RunFolder(self.path))

    def policy(self, checkpoint: str | int = "latest", *, partial: bool = False) -> "Policy":
        """The policy of a checkpoint: "latest", "best" or a step. It acts on raw observations.

        With `partial`, it may leave a wrapper to the caller, which its `wrap(env)` then adds.
        """
        options = validate(_PolicyOptions, {"checkpoint": checkpoint})
        saved = SavedPolicy.of_run([self.path], options.checkpoint)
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
        """Score a checkpoint's policy as `rlx eval` does. What is left out is the run's own.

        `env_kwargs` change those of the environment, to score the policy on a variant.
        """
        from rlx.evaluation.scoring import evaluate

        chosen = {"episodes": episodes, "deterministic": deterministic, "max_steps": max_steps}
        options = validate(_PolicyOptions, chosen | {"checkpoint": checkpoint, "seed": seed})
        saved = SavedPolicy.of_run([self.path], options.checkpoint)
        saved = saved.with_changes({"env.kwargs": env_kwargs} if env_kwargs else {})
        with _leaving_process_unchanged():
            result = evaluate(
                saved, seed=options.seed, **{key: getattr(options, key) for key in chosen}
            )
        return EvaluationResult(
            **vars(result.summary),
            returns=[each.score for each in result.episodes],
            lengths=[each.length for each in result.episodes],
        )


def load(path: PathLike) -> Run:
    """Open the run in a folder. This imports no torch."""
    run = _find_run(path)
    read_record(run)
    return Run(run.path)


def train(*words: str, env: Factory | None = None, callbacks: Any = None) -> Run:
    """Train one run from the words of `rlx train`, and return it when it has finished.

    `env` is a Gymnasium class, or a function that makes an environment, in place of `env=NAME`.
    `callbacks` are SB3 callbacks. An interrupt saves the run, and then raises KeyboardInterrupt.
    """
    from rlx.config.composition import typed_words
    from rlx.config.hydra_command import compose_one_run
    from rlx.config.hydra_job import write_hydra_record
    from rlx.launch.caller import Caller
    from rlx.launch.checks import check_new_run
    from rlx.launch.creation import create_run, folders_to_make, refuse_if_taken

    given, arguments = _as_list(callbacks), _as_words(words)
    with _leaving_process_unchanged():
        add_to_module_path(os.getcwd())
        composed, config, folder = compose_one_run([*_words_for(env, arguments), *arguments])
        run, overrides = RunFolder(folder.absolute()), typed_words(composed.hydra.overrides.task)
        refuse_if_taken(run)
        factory = env if env is not None else _registered_factory(config)
        config = check_new_run(run, _with_env(config, factory), overrides, given)
        caller = Caller(is_library=True, callbacks=given, new_folders=folders_to_make(run))
        if not config.hardware.dry_run:
            command = shlex.join(["rlx", "train", *map(concealed_word, arguments)])
            code = _code_fields(describe_code(factory, given, _classes_in_main(config)), given)
            create_run(run, config, command, overrides, os.getcwd(), **code)
            write_hydra_record(composed, run.path)
        return _train(run, config, caller)


def resume(path: PathLike, *words: str, env: Factory | None = None, callbacks: Any = None) -> Run:
    """Continue a run as `rlx resume` does, and return it when it has finished.

    Callbacks that came from Python must be given again; their state is then restored. `env` takes
    the place of the copy that the run keeps of its class or function.
    """
    from rlx.launch import repair, resuming
    from rlx.launch.caller import Caller
    from rlx.launch.creation import save_env_factory
    from rlx.launch.messages import python_resume_call

    run, given = _find_run(path), _as_list(callbacks)
    typed = dict(_split(word) for word in concealed_words(_as_words(words)))
    with _leaving_process_unchanged():
        repair.restore_record(run)
        record, config = read_record(run), resuming.resumed_config(run, typed)
        if resuming.is_complete(record, config):
            resuming.resume_finished(run, config)
            print_result(resuming.describe_completion(run, record))
            return Run(run.path)
        if record.python_callbacks and callbacks is None:
            raise InputError(
                f"This run had callbacks. Give them again, {python_resume_call(run, record)}, "
                "or go on without them by passing callbacks=[]."
            )
        if env is not None:
            if not isinstance(config.env, PythonConfig):
                raise InputError(f"This run trains on {config.env.name}. Leave out env=.")
            config = _with_env(config, env)
        resuming.check_resumable(run, config, given)
        save_env_factory(run, config)
        update_record(run, **_code_fields(_resumed_code(record, config, env, given), given))
        return _train(run, config, Caller(is_library=True, callbacks=given))


def _find_run(path: PathLike) -> RunFolder:
    folder = Path(path).expanduser()
    if not folder.exists():
        raise InputError(f"No such folder: {folder}. Check the path.")
    return RunFolder(one_run([folder]).path.absolute())


def _train(run: RunFolder, config: TrainConfig, caller: "Caller") -> Run:
    from rlx.launch.starting import start

    code = start(run, config, caller)
    if code == 0:
        return Run(run.path)
    where = short_path(run.path)
    if code == 128 + signal.SIGINT:
        raise KeyboardInterrupt(f"The run is saved. Continue it with rlx.resume({where!r}).")
    if code > 128:
        # The run is saved, and the program's own handler is back, so that decides what follows.
        signal.raise_signal(code - 128)
        raise RunError(f"{where} was stopped by {signal.Signals(code - 128).name}, and is saved.")
    failures = [each for each in read_record(run).incidents if each.kind == "failure"]
    raise RunError(failures[-1].message if failures else f"{where} failed; see its train.log.")


@contextlib.contextmanager
def _leaving_process_unchanged() -> Iterator[None]:
    logger, search_path = logging.getLogger("rlx"), list(sys.path)
    handlers, level, propagates = list(logger.handlers), logger.level, logger.propagate
    if not handlers:
        log_to_console(level=level or logging.INFO)
    logger.setLevel(logging.INFO)  # for the run's own log
    try:
        yield
    finally:
        sys.path[:], logger.handlers[:], logger.propagate = search_path, handlers, propagates
        logger.setLevel(level)
        if checks := sys.modules.get("rlx.envs.checks.quick"):
            checks.forget_findings()


def _words_for(env: Factory | None, arguments: list[str]) -> list[str]:
    if env is None:
        return []
    for word in arguments:
        if re.match(r"env(\.id)?=", word):
            raise InputError(f"Both {word} and env={env!r} name an environment. Leave one out.")
    from rlx.envs.families.gym import factory_name

    return ["env=gym", f"env.id='{factory_name(env)}'"]


def _registered_factory(config: TrainConfig) -> Factory | None:
    from rlx.envs.families.gym import registered_in_main

    return registered_in_main(config.env.id) if type(config.env) is GymConfig else None


def _with_env(config: TrainConfig, env: Factory | None) -> TrainConfig:
    from rlx.envs.families.gym import pickle_factory

    return config if env is None else with_factory(config, pickle_factory(env))


def _classes_in_main(config: TrainConfig) -> list[object]:
    """What the settings name in the running script or notebook, which has no file of its own."""
    names = [
        path[len(module) + 1 :]
        for path, module in named_code(config.to_dict())
        if module == "__main__"
    ]
    return [each for name in names if (each := getattr(sys.modules["__main__"], name, None))]


def _resumed_code(
    record: RunRecord, config: TrainConfig, env: Factory | None, callbacks: list[Any]
) -> PythonCode:
    """The description of a resumed run's code. What is given again may have changed."""
    now = describe_code(env, callbacks, _classes_in_main(config))
    # A callback that has been through the run holds its state, and no longer its arguments.
    is_used = any(getattr(each, "n_calls", 0) for each in callbacks)
    kept = [ENV] if env is None else []
    if is_used and _names(callbacks) == record.python_callbacks:
        kept.append(CALLBACKS)
    values = {key: each for key, each in now.values.items() if not key.startswith(tuple(kept))}
    values |= {key: each for key, each in record.python_code.items() if key.startswith(tuple(kept))}
    return PythonCode(values, sorted({*now.modules, *record.python_modules}))


def _code_fields(code: PythonCode, callbacks: Sequence[Any]) -> dict[str, Any]:
    """The fields of run.json that say what was given from Python."""
    return {
        "python_callbacks": _names(callbacks),
        "python_code": code.values,
        "python_modules": code.modules,
    }


def _as_words(words: Sequence[Any]) -> list[str]:
    for word in words:
        if not isinstance(word, str | os.PathLike):
            raise InputError(f"{word!r} is no word. Pass each as a string, such as 'algo=ppo'.")
        if re.match(r"[\w.+]+=[^\s'\"\[{]*\s+[\w.+]+=", os.fspath(word)):
            raise InputError(f"{word!r} is several words. Pass each as an argument of its own.")
    return [os.fspath(word) for word in words]


def _split(word: str) -> tuple[str, str]:
    key, equals, text = word.partition("=")
    if not equals:
        raise InputError(f"Cannot read {word}. Keys are written key=value.")
    return key.lstrip("+"), text


def _as_list(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, list | tuple):
        return list(callbacks)
    return [] if callbacks is None else [callbacks]


def _names(callbacks: Sequence[Any]) -> list[str]:
    return [getattr(each, "__name__", type(each).__name__) for each in callbacks]

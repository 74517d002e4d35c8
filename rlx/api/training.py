"""Training one run: `train`, `resume`, and the function behind `Run.fork`.

They call the same functions of rlx.launch as the commands do.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.api.process import leaving_process_unchanged, raise_if_stopped
from rlx.api.request import Callbacks, Env, EnvFactory, Keys, PathLike, Request
from rlx.api.run import Run, find_run
from rlx.config.settings import section, setting, validate
from rlx.config.words import parse_value
from rlx.errors import InputError, RunError
from rlx.policies.loading import CHECKPOINT_HELP, CheckpointChoice
from rlx.runs.run import Run as StoredRun
from rlx.system.console import short_path

if TYPE_CHECKING:
    from rlx.launch.caller import PythonCall
    from rlx.launch.start import Launch


@section
class ForkOptions:
    """The keys that a fork takes besides those of `rlx train`."""

    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)


def train(
    *words: str,
    env: "Env | None" = None,
    env_kwargs: Keys | None = None,
    config: Keys | None = None,
    callbacks: "Callbacks | None" = None,
    **keys: Any,
) -> Run:
    """Train one run, and return it when it has finished.

    An interrupt saves the run, and then raises KeyboardInterrupt.

    :param words: The key=value words of `rlx train`.
    :param env: An id, a preset, a Gymnasium class, or a function that makes an environment. It may
        also make a batched simulator, or be one.
    :param env_kwargs: The environment's arguments. Each may be any object that can be pickled.
    :param config: Any keys, dotted or nested: {"algo.gamma": 0.9}.
    :param callbacks: SB3 callbacks.
    :param keys: Top-level keys, such as `algo`, `total_timesteps`, `seed` and `baselines`.
    """
    from rlx.config.hydra_job import write_hydra_record
    from rlx.config.resolver import resolve_one_run
    from rlx.launch.start import prepare_new_run

    with leaving_process_unchanged():
        request = Request.of(
            words, env=env, env_kwargs=env_kwargs, config=config, callbacks=callbacks, keys=keys
        )
        resolved = resolve_one_run(request.words_of_new_run, request.python.inspect_task)
        folder, command = resolved.folder("hydra.run.dir"), request.command("train")
        launch = prepare_new_run(folder, resolved.config, command, resolved.words, request.python)
        if launch.is_new:
            write_hydra_record(resolved.tree, launch.run.path)
        return _start(launch)


def resume(
    path: PathLike,
    *words: str,
    env: "EnvFactory | None" = None,
    env_kwargs: Keys | None = None,
    config: Keys | None = None,
    callbacks: "Callbacks | None" = None,
    **keys: Any,
) -> Run:
    """Continue a run as `rlx resume` does, and return it when it has finished.

    :param env: Replaces the run's copy of the class or function that makes its environment.
    :param env_kwargs: Replace the run's copies of these objects, which they must equal.
    :param callbacks: Required if the run got callbacks from Python. Their state is then restored.
    """
    from rlx.launch.start import prepare_resume

    folder = find_run(path)
    with leaving_process_unchanged():
        request = Request.of(
            words, env=env, env_kwargs=env_kwargs, config=config, callbacks=callbacks, keys=keys
        )
        launch = prepare_resume(folder, request.texts, request.python)
        return _start(launch) if launch else Run(folder)


def fork(path: Path, checkpoint: str | int, request: Request) -> Run:
    """Make a fork of the run in a folder, and train it."""
    parent = StoredRun.open(path)
    if request.factory is not None:
        raise InputError("A fork keeps its parent's environment. Leave out env=.")
    if parent.record.python_callbacks and request.callbacks is None:
        callbacks = ", ".join(f"{name}(...)" for name in parent.record.python_callbacks)
        raise InputError(f"The run had callbacks from Python. Add callbacks=[{callbacks}].")
    texts = {"checkpoint": str(checkpoint)} | request.texts
    command = request.command("fork", short_path(path), f"checkpoint={checkpoint}")
    return _start(create_fork(parent, texts, command, request.python))


def create_fork(
    parent: StoredRun, texts: Mapping[str, str], command: str, python: "PythonCall | None" = None
) -> "Launch":
    """Create the folder of a fork. `texts` has the text of each key=value of `rlx fork`."""
    from rlx.config.resolver import new_run_folder
    from rlx.launch.forking import prepare_fork

    typed = dict(texts)
    which = parse_value("checkpoint", typed.pop("checkpoint", "latest"))
    options = validate(ForkOptions, {"checkpoint": which})
    folder = typed.pop("hydra.run.dir", "")
    if folder.startswith("'"):
        folder = parse_value("hydra.run.dir", folder)
    path = Path(folder or new_run_folder()).absolute()
    return prepare_fork(path, parent, options.checkpoint, typed, command, python)


def _start(launch: "Launch") -> Run:
    """Train, and turn an exit code other than 0 into an exception."""
    from rlx.launch.start import start

    exit_code, path = start(launch), launch.run.path
    raise_if_stopped(exit_code, path, "rlx.resume")
    if exit_code:
        failure = launch.run.reload().record.last_failure
        raise RunError(
            failure.message if failure else f"{short_path(path)} failed; see its train.log."
        )
    return Run(path)

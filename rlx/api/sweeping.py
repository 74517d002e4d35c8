"""Training many runs: `sweep`, `tune` and `resume_sweep`, and their results."""

import contextlib
import dataclasses
import html
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.api.process import leaving_process_unchanged, raise_if_stopped
from rlx.api.request import Env, Keys, PathLike, Request
from rlx.api.run import Run, status_html
from rlx.config.schema import TASK_KEYS
from rlx.config.settings import validate
from rlx.config.sweeps import TuneConfig
from rlx.config.words import Command, key_of, parse_value, parse_words
from rlx.errors import InputError, RunError
from rlx.runs.folder import SweepFolder, find_runs
from rlx.runs.record import RunState
from rlx.runs.run import Run as StoredRun
from rlx.runs.sweep import SearchRecord, read_sweep
from rlx.system.console import short_path

if TYPE_CHECKING:
    import pandas as pd

    from rlx.config.resolver import Resolved, Resolver
    from rlx.launch.caller import PythonCall


class Sweep(list[Run]):
    """The runs of a sweep, in the order of its jobs. `path` is the sweep's folder."""

    def __init__(self, runs: Iterable[Run], path: Path) -> None:
        super().__init__(runs)
        self.path = path

    def _repr_html_(self) -> str | None:
        return status_html(self)


@dataclass(frozen=True)
class Search:
    """The result of a search. It is also the path of the search's folder."""

    path: Path
    best: Run  # the winning trial
    best_config: dict[str, Any]  # its values of the searched keys, for `config=`
    beats_defaults: bool | None  # None if the fresh seeds cannot tell
    verdict: str
    trials: "pd.DataFrame" = dataclasses.field(repr=False, compare=False)  # best first

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.verdict)}</p>{self.trials.to_html(index=False, max_rows=20)}"


def sweep(
    *words: str,
    env: "Env | Sequence[str] | None" = None,
    env_kwargs: Keys | list[Keys] | None = None,
    config: Keys | None = None,
    **keys: Any,
) -> Sweep:
    """Train every combination of some lists, as `rlx train -m` does, and return the runs.

    The arguments are those of `train`, and `parallel`. A list or a range stands for several values
    of its key. A key that takes a list, such as `baselines`, is swept by a list of lists. The
    values in `env_kwargs` are passed as they are: sweep one in `config`, as "env.kwargs.KEY".
    """
    from rlx.sweeps.grid import run_grid
    from rlx.sweeps.planning import new_sweep_folder

    with _sweeping():
        request = _request(words, env, env_kwargs, config, keys)
        command = Command.parse(["-m", *request.words_of_new_run])
        _refuse_other_options(command, "sweep", ("tune.",))
        resolver, first_job, python = _first_job(command, request.python)
        folder = new_sweep_folder(first_job)
        _raise_unless_done(folder, run_grid(folder, command, resolver, first_job, python))
    return _open_sweep(folder)


def tune(
    *words: str,
    env: "Env | None" = None,
    env_kwargs: Keys | None = None,
    config: Keys | None = None,
    **keys: Any,
) -> Search:
    """Search for settings as `rlx tune` does.

    The arguments are those of `sweep`, and the `tune` keys: `tune={"runs": 20}`. A key with
    several values joins the space. A range of real numbers is a word: "algo.gamma=interval(0.9,1)".
    """
    with _sweeping():
        request = _request(words, env, env_kwargs, config, keys)
        command = Command.parse(request.words_of_new_run, "tune")
        folder, exit_code = run_search(command, request.python)
        _raise_unless_done(folder, exit_code)
    search = read_sweep(folder).search
    assert search is not None
    return _open_search(folder, search)


def resume_sweep(
    path: PathLike, *words: str, config: Keys | None = None, **keys: Any
) -> Sweep | Search:
    """Continue a sweep or a search as `rlx resume` does. `seed=[3, 4]` adds seeds to a sweep."""
    from rlx.sweeps import grid

    folder = SweepFolder(Path(path).expanduser().absolute())
    if not (folder.exists() or folder.has_lost_record()):
        raise InputError(f"{folder.path} is no sweep. For one run, use rlx.resume.")
    with _sweeping():
        texts = Request.of(words, config=config, keys=keys).texts
        _raise_unless_done(folder, grid.resume_sweep(folder, texts))
    with contextlib.suppress(InputError):  # Without its record, a sweep still has its runs.
        if search := read_sweep(folder).search:
            return _open_search(folder, search)
    return _open_sweep(folder)


def run_search(command: Command, python: "PythonCall | None" = None) -> tuple[SweepFolder, int]:
    """Run the search that the words of `rlx tune` ask for. Return its folder and its exit code."""
    from rlx.config.optuna_sweeper import uses_optuna_sweeper
    from rlx.sweeps.planning import new_sweep_folder
    from rlx.sweeps.search import start_search

    _refuse_other_options(command, "search", ("hydra.sweeper.", "hydra/sweeper/"))
    tune_words = [word for word in command.overrides if key_of(word).startswith("tune.")]
    others = [word for word in command.overrides if word not in tune_words]
    command = dataclasses.replace(command, overrides=others)
    values = {
        key_of(word).removeprefix("tune."): parse_value("key", word.partition("=")[2])
        for word in tune_words
    }
    resolver, first_job, python = _first_job(command, python)
    if uses_optuna_sweeper(first_job.tree):
        values.setdefault("space", [])  # A search file brings a space of its own.
    options, folder = validate(TuneConfig, values, "tune."), new_sweep_folder(first_job)
    return folder, start_search(folder, command, resolver, first_job, options, python)


@contextlib.contextmanager
def _sweeping() -> Iterator[None]:
    from hydra.core.hydra_config import HydraConfig

    from rlx.config.sources import own_hydra_globals

    with leaving_process_unchanged(), own_hydra_globals(HydraConfig):
        yield


def _request(
    words: Sequence[str],
    env: "Env | Sequence[str] | None",
    env_kwargs: Keys | list[Keys] | None,
    config: Keys | None,
    keys: Keys,
) -> Request:
    if not isinstance(keys.get("callbacks", {}), dict):
        raise InputError(
            "Each job is a process, which builds its own callbacks. Name their classes: "
            "config={'callbacks.NAME._target_': CLASS}."
        )
    return Request.of(
        words, env=env, env_kwargs=env_kwargs, config=config, keys=keys, is_sweep=True
    )


def _refuse_other_options(command: Command, kind: str, foreign_keys: tuple[str, ...]) -> None:
    """Raise for a flag or a key that a "sweep" or a "search" would ignore."""
    for flag in command.flags:
        if flag not in ("--config-dir", "--config-name", "--multirun"):
            raise InputError(f"{flag} is for rlx train. Leave it out.")
    for key in map(key_of, command.overrides):
        if key == "hydra.run.dir":
            raise InputError(f"hydra.run.dir is for a single run. A {kind} takes hydra.sweep.dir.")
        if key.startswith(foreign_keys) and kind == "sweep":
            raise InputError(f"{key} is for rlx.tune. Call that in place of rlx.sweep.")
        if key.startswith(foreign_keys):
            raise InputError(f"{key} is not a key of rlx tune. See rlx tune --help for its keys.")


def _first_job(
    command: Command, python: "PythonCall | None"
) -> "tuple[Resolver, Resolved, PythonCall | None]":
    """Resolve the first job. Also return the call, with any id that the program has registered."""
    from rlx.config.resolver import Resolver

    resolver = Resolver(command)
    choices = [resolver.choices(word) for word in command.overrides]
    words = [values[0] for values in choices if values]
    if python:
        swept = {key_of(values[0]) for values in choices if len(values) > 1}
        if swept.isdisjoint(["env", *TASK_KEYS]):  # All jobs of a sweep share one factory.
            python = python.with_registered_env(resolver.resolve(words).draft)
        resolver.factory = python.pickled_env()
    return resolver, resolver.resolve(words), python


def _raise_unless_done(folder: SweepFolder, exit_code: int) -> None:
    raise_if_stopped(exit_code, folder.path, "rlx.resume_sweep")
    if not exit_code:
        return
    runs = filter(None, (StoredRun.try_open(run.path) for run in find_runs(folder.path)))
    failed = (run for run in runs if run.record.state is RunState.FAILED)
    causes = [
        f" Job {run.path.name} failed: {failure.message}"
        for run in failed
        if (failure := run.record.last_failure)
    ]
    name = short_path(folder.path)
    raise RunError(
        f"Not every job of {name} finished.{causes[0] if causes else ''}\n"
        f"rlx.status({name!r}) lists the jobs, and rlx.resume_sweep({name!r}) tries again."
    )


def _open_sweep(folder: SweepFolder) -> Sweep:
    try:
        paths = [folder.path / job.folder for job in read_sweep(folder).jobs]
    except InputError:
        paths = [run.path for run in find_runs(folder.path)]
    return Sweep(map(Run, paths), folder.path)


def _open_search(folder: SweepFolder, search: SearchRecord) -> Search:
    import pandas as pd

    from rlx.analysis.report.finalists import compare_finalists

    finals = compare_finalists(folder, search)
    winner = search.trial_in(search.winner)
    trials = pd.DataFrame(
        {
            "trial": trial.folder,
            "state": str(search.state_of(trial)),
            "step": trial.scores[-1].step if trial.scores else None,
            "score": trial.scores[-1].value if trial.scores else None,
            **parse_words(trial.words),
        }
        for trial in search.ranked_trials()
    )
    best, best_config = Run(folder.path / str(winner.folder)), parse_words(winner.words)
    return Search(folder.path, best, best_config, finals.beats_defaults, finals.verdict, trials)

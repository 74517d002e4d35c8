"""`Run`, the user's handle on a run's folder, and `load`, which opens one."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.api.analysis import status
from rlx.api.evaluation import EvaluationResult, Video, evaluate, record
from rlx.api.export import export
from rlx.api.process import leaving_process_unchanged
from rlx.api.request import Callbacks, Keys, PathLike, Request
from rlx.config.settings import section, validate
from rlx.errors import InputError
from rlx.policies.loading import CheckpointChoice, SavedPolicy
from rlx.runs.folder import RunFolder, one_run
from rlx.runs.run import Run as StoredRun

if TYPE_CHECKING:
    import pandas as pd

    from rlx.algorithms.policy import Policy


class Settings(dict[str, Any]):
    """Nested settings that can be read as `config["algo"]["gamma"]` or as `config.algo.gamma`."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return Settings(self[key]) if isinstance(self[key], dict) else self[key]


@section
class _PolicyOptions:
    """The arguments of `Run.policy`, checked like the keys of `rlx eval`."""

    checkpoint: CheckpointChoice


@dataclass(frozen=True)
class Run:
    """A run on disk. Each property and method reads the folder anew, so none goes out of date."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_html_(self) -> str | None:
        return status_html([self])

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
        with leaving_process_unchanged():
            return saved.for_raw_env(saved.load(), None if partial else remedy)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        checkpoint: str | int = "latest",
        deterministic: bool | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        env_kwargs: Keys | None = None,
        config: Keys | None = None,
        trace: PathLike | None = None,
    ) -> EvaluationResult:
        """Score a checkpoint's policy as `rlx eval` does. None stands for the run's own setting.

        :param env_kwargs: Override the environment's arguments, to score the policy on a variant.
        :param trace: A CSV file that gets a row for each step.
        """
        return evaluate(
            self.path,
            episodes=episodes,
            checkpoint=checkpoint,
            deterministic=deterministic,
            max_steps=max_steps,
            seed=seed,
            env_kwargs=env_kwargs,
            config=config,
            trace=trace,
        )

    def record(
        self,
        out: PathLike | None = None,
        *,
        checkpoint: str | int = "latest",
        deterministic: bool | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
        env_kwargs: Keys | None = None,
    ) -> Video:
        """Record one episode as `rlx record` does, into FILE.mp4, FILE.gif or the run's videos/."""
        return record(
            self.path,
            out,
            checkpoint=checkpoint,
            deterministic=deterministic,
            max_steps=max_steps,
            seed=seed,
            env_kwargs=env_kwargs,
        )

    def export(
        self, out: PathLike | None = None, *, checkpoint: str | int = "latest", **options: Any
    ) -> Path:
        """Write the policy as FILE.onnx or FILE.c, and return the path. See `rlx.export`."""
        return export(self.path, out, checkpoint=checkpoint, **options)

    def fork(
        self,
        *words: str,
        checkpoint: str | int = "latest",
        env_kwargs: Keys | None = None,
        config: Keys | None = None,
        callbacks: "Callbacks | None" = None,
        **keys: Any,
    ) -> "Run":
        """Train a new run from one of this run's checkpoints, as `rlx fork` does, and return it.

        :param checkpoint: "latest", "best" or a step. 0 trains again from the start.
        :param callbacks: Required if this run got callbacks from Python.
        """
        from rlx.api.training import fork

        with leaving_process_unchanged():
            request = Request.of(
                words, env_kwargs=env_kwargs, config=config, callbacks=callbacks, keys=keys
            )
            return fork(self.path, checkpoint, request)


def load(path: PathLike) -> Run:
    """Open the run in a folder. This does not import torch."""
    return Run(StoredRun.open(find_run(path)).path)


def find_run(path: PathLike) -> Path:
    """Return the absolute path of the one run at or under `path`."""
    folder = Path(path).expanduser()
    if not folder.exists():
        raise InputError(f"No such folder: {folder}. Check the path.")
    return one_run([folder]).path.absolute()


def status_html(runs: Sequence[Run]) -> str | None:
    """Return the table that shows some runs in a notebook, or None if they cannot be read."""
    with contextlib.suppress(InputError):
        return str(status(runs).dropna(axis="columns", how="all").to_html(index=False))
    return None

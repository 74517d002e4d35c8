"""Asking Optuna for settings, and telling it their scores."""

import contextlib
import logging
import math
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from hydra.errors import HydraException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf
from optuna.distributions import check_distribution_compatibility
from optuna.storages import RDBStorage
from optuna.trial import TrialState
from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from rlx.config.secrets import revealed
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder
from rlx.runs.search import SearchRecord, Trial
from rlx.sweeps.tuning.space import distribution, rounded
from rlx.system.atomic import replacing

log = logging.getLogger(__name__)


class Study:
    """The study of `rlx tune`, which is made anew from the search's record for each question.

    Optuna learns only from trials that have ended, and a paused one may yet go on. So it is told
    that each was pruned where it now stands. No database can then disagree with the record.
    """

    def __init__(self, search: SearchRecord) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.search = search
        self.space = {key: distribution(key, values) for key, values in search.space.items()}

    def ask(self) -> Trial:
        """The settings to try next."""
        search = self.search
        seed = (search.config["seed"] * 100_003 + len(search.trials)) % 2**32
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed)
        )
        for earlier in search.trials:
            study.enqueue_trial(earlier.params)
            asked = study.ask(self.space)
            for rung, score in enumerate([] if earlier.failure else earlier.scores):
                asked.report(score.value, rung)
            if len(earlier.scores) == len(search.rungs):
                study.tell(asked, earlier.scores[-1].value)
            elif earlier.scores or earlier.failure:
                # With no score it ranks last, so that the sampler learns to avoid what fails.
                study.tell(asked, state=TrialState.PRUNED)
        params = study.ask(self.space).params
        return Trial(params={key: rounded(params[key], self.space[key]) for key in self.space})

    def tell(self, trial: Trial) -> None:
        """Take note of a trial that has ended. Saying it twice does no harm."""


class StoredStudy(Study):
    """A study in a database, as the `hydra.sweeper` keys describe it. Searches can share it."""

    def __init__(self, search: SearchRecord, composed: DictConfig, sweep: SweepFolder) -> None:
        super().__init__(search)
        assert search.sweeper is not None
        keys, self._composed = search.sweeper, composed
        self._extend = None
        try:
            if keys["custom_search_space"]:
                self._extend = get_object(keys["custom_search_space"])
            sampler = self._sampler(dict(keys["sampler"]))
        except (HydraException, ImportError) as error:
            raise InputError(f"hydra.sweeper: {error}\nCheck that name and its keys.") from None
        if not keys["storage"]:
            sweep.path.mkdir(parents=True, exist_ok=True)
        storage = revealed(keys["storage"], "hydra.sweeper.storage")
        self._study = optuna.create_study(
            storage=_open_storage(storage or _url(sweep.study)),
            study_name=keys["study_name"],
            direction=keys["direction"],
            sampler=sampler,
            load_if_exists=True,
        )
        keys["study_name"] = self._study.study_name  # Optuna makes one up if there is none
        self._check_same_study(keys["direction"])
        for trial in search.trials:
            self.tell(trial)

    def ask(self) -> Trial:
        asked = self._study.ask(self.space)
        for key, _, value in (word.partition("=") for word in self.search.fixed):
            if not key.lstrip("+").startswith("hydra"):
                asked.set_user_attr(key, value)
        if self._extend:
            self._extend(self._composed, asked)
        return Trial(params=asked.params, study_number=asked.number)

    def tell(self, trial: Trial) -> None:
        if trial.is_due or trial.study_number is None:
            return
        value = trial.scores[-1].value if trial.scores else None
        state = TrialState.FAIL if value is None else TrialState.COMPLETE
        # The grid sampler raises this after its last setting, whose score is stored all the same.
        with contextlib.suppress(RuntimeError):
            self._study.tell(trial.study_number, value, state, skip_if_finished=True)

    def best(self) -> tuple[Trial, float]:
        """The best trial of all the searches that share the study, and its score."""
        return Trial(params=self._study.best_params), self._study.best_value

    def _sampler(self, keys: dict[str, Any]) -> Any:
        keys["n_ei_candidates"] = keys.pop("n_ehvi_candidates", None) or keys.get("n_ei_candidates")
        keys = {key: value for key, value in keys.items() if value is not None}
        if "seed" in keys:
            keys["seed"] += len(self.search.trials)  # or a resume would repeat the first trials
        if keys["_target_"].endswith(".GridSampler"):
            keys.pop("_partial_", None)
            keys["search_space"] = {key: _grid(key, each) for key, each in self.space.items()}
            size = math.prod(map(len, keys["search_space"].values()))
            self.search.tune["trials"] = min(self.search.tune["trials"] or size, size)
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            return instantiate(OmegaConf.create(keys), _convert_="all")

    def _check_same_study(self, direction: str) -> None:
        problems = [] if self._study.direction.name.lower() == direction else ["its direction"]
        for earlier in self._study.get_trials(deepcopy=False):
            for key in self.space.keys() & earlier.distributions.keys():
                try:
                    check_distribution_compatibility(earlier.distributions[key], self.space[key])
                except ValueError:
                    problems.append(f"the values of {key}")
        if problems:
            raise InputError(
                f"The study {self._study.study_name} differs from this search in {problems[0]}. "
                "Start another with hydra.sweeper.study_name=NAME."
            )


def _grid(key: str, values: Any) -> list[Any]:
    if hasattr(values, "choices"):
        return list(values.choices)
    if not values.step:
        raise InputError(f"A grid needs a list or a range for {key}, not an interval.")
    count = round((values.high - values.low) / values.step)
    return [values.low + at * values.step for at in range(count)]


def _open_storage(url: str) -> RDBStorage:
    """Open a database. An SQLite file of an older Optuna is upgraded, beside a copy of it."""
    try:
        address = make_url(url)
        if address.get_backend_name() == "sqlite" and address.database not in (
            None,
            "",
            ":memory:",
        ):
            file = Path(str(address.database)).absolute()
            url = address.set(database=str(file)).render_as_string()
            if file.is_file() and _is_older(file):
                _upgrade(file)
        return RDBStorage(url)
    except (SQLAlchemyError, RuntimeError, ImportError) as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise InputError(
            f"Cannot open the study's database: {cause}\n"
            "Mend it, or name another: hydra.sweeper.storage=sqlite:///FILE.db"
        ) from None


@contextlib.contextmanager
def _as_it_is(file: Path) -> Iterator[RDBStorage]:
    storage = RDBStorage(_url(file), skip_compatibility_check=True, skip_table_creation=True)
    try:
        yield storage
    finally:
        storage.engine.dispose()


def _url(file: Path) -> str:
    return URL.create("sqlite", database=str(file)).render_as_string()


def _is_older(file: Path) -> bool:
    if not file.stat().st_size:
        return False
    with _as_it_is(file) as storage:
        return storage.get_current_version() in storage.get_all_versions()[1:]


def _upgrade(file: Path) -> None:
    backup = file.with_name(f"{file.name}.before-optuna-{optuna.__version__}")
    with FileLock(file.with_name(f".{file.name}.lock")):
        if not _is_older(file):
            return  # another search has done it meanwhile
        shutil.copyfile(file, backup)
        # SQLite cannot undo a change of its tables that stops half-way.
        with replacing(file.resolve()) as partial:
            shutil.copy(file, partial)
            with _as_it_is(partial) as storage:
                storage.upgrade()
    log.info("Upgraded %s to Optuna %s. %s is the old file.", file, optuna.__version__, backup.name)

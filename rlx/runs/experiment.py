"""Which runs are repeats of one another, and which of those are independent.

Plots, reports, `rlx status` and `load_episodes` all ask `identify`. It reads only a run's folder:
it loads no torch and runs none of the user's code.
"""

import contextlib
import json
import zipfile
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rlx.config.changes import alters_scores
from rlx.runs.checkpoints import list_checkpoints
from rlx.runs.evaluations import read_evaluations
from rlx.runs.folder import RunFolder
from rlx.runs.history import (
    CALLBACKS,
    DIGEST,
    SOURCE,
    changes_of,
    is_from_python,
    may_follow_budget,
    named_code,
    origin_of,
    settings_of,
    stated,
    weights_digest,
    with_keys_from_seed,
)
from rlx.runs.record import INEXACT_RESUME, Change, RunRecord
from rlx.system.user_code import digest

EARLIER = "earlier."
# Stands for the code of a run from before rlx described code.
UNRECORDED = "code.unrecorded"
# These name things whose content other keys have. That of `vecnormalize` goes into `init`.
_NOT_DECIDING = "seed", "env.name", "zoo", "vecnormalize"
STEP_LIMIT = "eval.max_steps"


@dataclass(frozen=True, eq=False)
class Experiment:
    """All that decides a run's scores, but for its seed. Runs with equal ones are repeats.

    Beside the settings' own keys, `code.*` describes what was given from Python, `source.*` has a
    digest of each of the user's modules, and `earlier.KEY` has what KEY was before a change.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """A short text that is equal for equal experiments."""
        # 1 and 1.0 are one value.
        values = json.loads(json.dumps(self.settings), parse_int=lambda text: _number(int(text)))
        return digest(json.dumps(values, sort_keys=True))

    def without(self, *prefixes: str) -> "Experiment":
        """The experiment, whatever its values of some keys, and of the keys under them."""
        under = tuple(f"{each}." for each in prefixes)
        kept = [key for key in self.settings if not f"{key}.".startswith(under)]
        return Experiment({key: self.settings[key] for key in kept})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Experiment) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)


@dataclass(frozen=True)
class Identity:
    """What a run is a repeat of. Runs of one `lineage` share a history, and are one sample."""

    experiment: Experiment
    lineage: int
    settings: dict[str, Any]  # the experiment's, with the seed and the keys that alter no score


def identify(runs: Sequence[tuple[RunFolder, RunRecord]]) -> list[Identity]:
    """The identity of each run among these. Where a record leaves doubt, runs are kept apart."""
    settings = [settings_of(with_keys_from_seed(*each)) for each in runs]
    changes = [changes_of(*each) for each in runs]
    weights = [_init_weights(*each) for each in runs]
    for own, code in zip(settings, _unrecorded_code(runs), strict=True):
        own |= code
    seeds = [
        next((each.before for each in changed if each.key == "seed"), own.get("seed"))
        for own, changed in zip(settings, changes, strict=True)
    ]
    _name_inits(settings, weights)
    _name_seeds_in_code(settings, seeds)
    all_limits = _limits_that_cut(runs, settings, changes)
    experiments, marks = [], []
    for at, (own, limits) in enumerate(zip(settings, all_limits, strict=True)):
        own |= _earlier(own, changes[at], limits)
        experiments.append(Experiment(_deciding(own, limits)))
        # One seed makes the same run twice, however long it goes on and however it is scored.
        training = experiments[-1].without("total_timesteps", "eval", "stop", "earlier.eval")
        marks.append([(training, seeds[at]), origin_of(*runs[at]), weights[at]])
    return [*map(Identity, experiments, _connected(marks), settings)]


def lineages(of_runs: Iterable[int | None]) -> list[list[int]]:
    """The places of the runs of each lineage. A run without one, another tool's, stands alone."""
    found = defaultdict(list)
    for at, lineage in enumerate(of_runs):
        found[-1 - at if lineage is None else lineage].append(at)
    return list(found.values())


def _number(value: int) -> int | float:
    return float(value) if abs(value) < 2**53 else value


def _deciding(settings: Mapping[str, Any], limits: Collection[object]) -> dict[str, Any]:
    stops = any(settings.get(f"stop.{rule}") is not None for rule in ("score", "patience"))

    def decides(key: str, value: object) -> bool:
        if key in _NOT_DECIDING or (value is not None and stated(value) is None):
            return False
        if key == STEP_LIMIT:
            return value in limits
        return alters_scores(key) or (stops and key in ("eval.every", "eval.episodes"))

    return {key: value for key, value in settings.items() if decides(key, value)}


def _earlier(
    settings: Mapping[str, Any], changes: Iterable[Change], limits: Collection[object]
) -> dict[str, str]:
    """For each key whose change has left its mark on the scores, the values that it had."""
    changes = list(changes)
    at_start = {**settings, **{each.key: each.before for each in reversed(changes)}}
    follows_budget = may_follow_budget(settings) or may_follow_budget(at_start)
    found = defaultdict(list)
    for each in changes:
        if each.key == "seed" or (each.key == "total_timesteps" and not follows_budget):
            continue
        if (
            each.key == STEP_LIMIT
            and each.before not in limits
            and settings[each.key] not in limits
        ):
            continue
        before = each.before if isinstance(each.before, str) else json.dumps(each.before)
        found[EARLIER + each.key].append(f"{before} until step {each.step:,}")
    return {key: ", ".join(texts) for key, texts in found.items()}


def _limits_that_cut(
    runs: Sequence[tuple[RunFolder, RunRecord]],
    settings: Sequence[Mapping[str, Any]],
    changes: Sequence[list[Change]],
) -> list[set[object]]:
    """For each run, the values of eval.max_steps that cut an episode of it or of a run like it.

    Any other value alters no score.
    """
    kinds = [Experiment(_deciding(own, ())) for own in settings]
    limits: dict[Experiment, set[object]] = defaultdict(set)
    for (run, _), kind, own, changed in zip(runs, kinds, settings, changes, strict=True):
        for cut in (each for each in read_evaluations(run) if each.capped):
            then = [each for each in changed if each.key == STEP_LIMIT and each.step >= cut.step]
            limits[kind].add(then[0].before if then else own[STEP_LIMIT])
    return [limits[kind] for kind in kinds]


def _init_weights(run: RunFolder, record: RunRecord) -> str | None:
    if not record.config.get("init"):
        return None
    return record.init_weights or weights_digest(run.init) or _own_mark(run, record)


def _name_inits(settings: Sequence[dict[str, Any]], weights: Sequence[str | None]) -> None:
    """Give `init` one path for equal weights, and a digest where one path has held several."""
    paths: dict[str, str] = {}
    for own, start in zip(settings, weights, strict=True):
        if start:
            paths.setdefault(start, own["init"])
    for own, start in zip(settings, weights, strict=True):
        if start:
            is_shared = list(paths.values()).count(paths[start]) > 1
            own["init"] = f"{paths[start]} {DIGEST}{start[:6]}" if is_shared else paths[start]


def _name_seeds_in_code(settings: Sequence[dict[str, Any]], seeds: Sequence[object]) -> None:
    """A loop over seeds may hand each run's seed to its factory too, as ${seed} would."""
    places = defaultdict(list)
    for at, own in enumerate(settings):
        for key in own:
            if key.startswith("code.") and key.rstrip("'").lower().endswith("seed"):
                places[key].append(at)
    for key, runs in places.items():
        values = [settings[at][key] for at in runs]
        if values == [seeds[at] for at in runs] and len(set(values)) > 1:
            for at in runs:
                settings[at][key] = "${seed}"


def _own_mark(run: RunFolder, record: RunRecord) -> str:
    """What only this run has, or the jobs of its sweep, or its forks and copies."""
    if record.sweep:
        return digest(f"{record.working_dir} {record.sweep}")
    return digest(str(origin_of(run, record) or run.path))


def _connected(marks: Sequence[Sequence[Hashable]]) -> list[int]:
    """For each run, the place of the first that it is linked to by shared marks."""
    first = list(range(len(marks)))

    def root(at: int) -> int:
        while first[at] != at:
            at = first[at]
        return at

    holders: dict[Hashable, int] = {}
    for at, own in enumerate(marks):
        for mark in filter(None, own):
            low, high = sorted((root(at), root(holders.setdefault(mark, at))))
            first[high] = low
    return [root(at) for at in range(len(marks))]


def _unrecorded_code(runs: Sequence[tuple[RunFolder, RunRecord]]) -> list[dict[str, Any]]:
    """For each run whose record does not describe its code, what stands for that code.

    Its checkpoints have checksums of the user's source, and env.pkl has its factory. Where a run
    with a description has the same, the description holds for both.
    """
    unknown = [record.sources is None and _has_users_code(record) for _, record in runs]
    if not any(unknown):
        return [{} for _ in runs]
    evidence = [_evidence(*each) if _has_users_code(each[1]) else "" for each in runs]
    described: dict[str, set[Experiment]] = defaultdict(set)
    for (run, record), found in zip(runs, evidence, strict=True):
        if record.sources is not None:
            settings = settings_of(record)
            code = {key: settings[key] for key in settings if key.startswith(("code.", SOURCE))}
            for mark in found, _own_mark(run, record):
                described[mark].add(Experiment(code))

    def stand_in(record: RunRecord, found: str) -> dict[str, Any]:
        if len(described[found]) == 1:
            return dict(next(iter(described[found])).settings)
        names = {CALLBACKS: "+".join(record.python_callbacks)} if record.python_callbacks else {}
        return names | {UNRECORDED: DIGEST + found}

    return [
        stand_in(record, found) if is_unknown else {}
        for (_, record), found, is_unknown in zip(runs, evidence, unknown, strict=True)
    ]


def _has_users_code(record: RunRecord) -> bool:
    return bool(is_from_python(record) or record.python_callbacks or named_code(record.config))


def _evidence(run: RunFolder, record: RunRecord) -> str:
    """A digest of what a run's folder shows of its code."""
    from rlx.runs.archive import unpickle  # Only these runs wait for Gymnasium's import.

    inexact = [each.message for each in record.incidents if each.kind == INEXACT_RESUME]
    if any("the source of" in message for message in inexact):
        return digest(str(record.started))  # Its checkpoints show only the code after the edit.
    # Nothing shows the arguments of callbacks from Python.
    if not record.python_callbacks and (checkpoints := list_checkpoints(run)):
        with contextlib.suppress(Exception):  # A damaged pickle can raise anything.
            factory = digest(run.env_factory.read_bytes()) if is_from_python(record) else None
            with zipfile.ZipFile(checkpoints[-1].state(0)) as archive:
                name = next(each for each in archive.namelist() if each.endswith("/data.pkl"))
                state = unpickle(archive.read(name))["trainee"]
            checksums = state["sources"] | state["games"]["snapshots"][0]["sources"]
            return digest(json.dumps([factory, checksums], sort_keys=True))
    return _own_mark(run, record)

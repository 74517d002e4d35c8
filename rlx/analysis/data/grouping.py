"""Which runs are seeds of one configuration, and what to call each group."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from rlx.analysis.data.labels import experiment_labels, setting_word, value_text
from rlx.analysis.data.loading import Run
from rlx.analysis.options import X_AXES
from rlx.analysis.text import printable, rounded_numbers
from rlx.errors import InputError, suggest
from rlx.runs.filters import keys_ending, resolve_key
from rlx.runs.history import CALLBACKS

_ALIASES = {"algo": "algo.label", "env": "env.name"}
_FOLDER_KEYS = ("run", "parent")
_NAMED_SEED = re.compile(r"(?i)(?:^|[-_,./ ])(?:seed|run|trial)[-_= ]?\d+(?=$|[-_,/ ])")
_TRAILING_NUMBER = re.compile(r"(?:(.*?)[-_/])?s?(\d+)")


@dataclass(frozen=True)
class Group:
    """Runs that are pooled under one label."""

    label: str
    environment: str | None
    runs: list[Run]

    @property
    def experiments(self) -> int:
        """How many different experiments its runs are of. Only `by=` makes that more than one."""
        return len({run.identity.experiment for run in self.runs if run.identity})


def group_runs(runs: Sequence[Run], by: str | None = None, but: str | None = None) -> list[Group]:
    """Group by the comma-separated keys, or else by experiment, whatever the key `but`.

    Runs of different environments never share a group.
    """
    labels = _labels_by(runs, by) if by else _default_labels(runs, but)
    short = rounded_numbers([labels[run] for run in runs if run.settings])
    found = _partition(runs, lambda run: (run.environment, labels[run]))
    return [
        Group(short.get(labels[each[0]], labels[each[0]]), each[0].environment, each)
        for each in found
    ]


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """The keys, but for the seed, whose values differ between rlx's runs."""
    ours = [run for run in runs if run.settings]
    keys = dict.fromkeys(key for run in ours for key in run.settings if key != "seed")
    return [key for key in keys if len({setting_text(run, key) for run in ours}) > 1]


def setting_text(run: Run, key: str | None) -> str:
    """A run's value of a key as text; "-" if it has no such key."""
    if key is None or key not in run.settings:
        return "-"
    return value_text(run.settings[key])


def _partition(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())


def _default_labels(runs: Sequence[Run], but: str | None) -> dict[Run, str]:
    ours = [run for run in runs if run.settings]
    names = experiment_labels(
        [run.identity for run in ours if run.identity],
        [run.environment for run in ours],
        [word for run in ours if run.folder.record for word in run.folder.record.overrides],
        but,
    )
    labels = _with_names(dict(zip(ours, names, strict=True)), but)
    theirs = _folder_labels([run for run in runs if not run.settings])
    taken = set(labels.values())
    return labels | {run: f"{name}/" if name in taken else name for run, name in theirs.items()}


def _with_names(labels: dict[Run, str], but: str | None) -> dict[Run, str]:
    """Names label the groups where each has one, and part runs that would otherwise be twins."""
    names = {run: printable(run.settings["name"] or "") for run in labels}
    pairs = {(labels[run], names[run]) for run in labels}
    if all(names.values()) and len(pairs) == len({*labels.values()}) == len({*names.values()}):
        return names
    twins = _partition(
        labels,
        lambda run: (run.environment, labels[run], *(setting_text(run, k) for k in ("seed", but))),
    )
    if any(len({names[run] for run in each}) > 1 for each in twins):
        return {run: ", ".join(filter(None, [names[run], labels[run]])) for run in labels}
    return labels


def _label(run: Run, keys: Sequence[str]) -> str:
    words = []
    for key in keys:
        if key == "run":
            words.append(run.name)
        elif key == "parent":
            words.append(os.path.dirname(run.name) or _parent_name(run))
        elif key in run.settings:
            words.append(setting_word(key, run.settings, keys))
    return ", ".join(filter(None, words)) or "default"


def _parent_name(run: Run) -> str:
    return printable(os.path.basename(os.path.dirname(os.path.abspath(run.folder.path))))


def _folder_labels(runs: Sequence[Run]) -> dict[Run, str]:
    """Other tools record no settings, so seeds are known by their folders' names."""
    labels = {run: run.name for run in runs}
    for seeds in _partition(runs, _without_seed):
        numbered = [_TRAILING_NUMBER.fullmatch(run.name) for run in seeds]
        numbers = sorted({int(match[2]) for match in numbered if match})
        # ppo_0 and ppo_1 are seeds; batch_32 and batch_64 are not.
        counts_up = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
        if len(seeds) > 1 and (counts_up or _NAMED_SEED.search(seeds[0].name)):
            labels |= {run: _without_seed(run) or _parent_name(run) for run in seeds}
    # Beside rlx's runs from elsewhere, names start with a long path that tells nothing.
    shared = os.path.commonpath([os.path.dirname(run.name) for run in runs] or [""])
    return {
        run: os.path.basename(label) if label == shared else label.removeprefix(f"{shared}/")
        for run, label in labels.items()
    }


def _without_seed(run: Run) -> str:
    if _NAMED_SEED.search(run.name):
        return _NAMED_SEED.sub("", run.name).strip("-_,/ ")
    numbered = _TRAILING_NUMBER.fullmatch(run.name)
    return (numbered[1] or "") if numbered else run.name


def _labels_by(runs: Sequence[Run], by: str) -> dict[Run, str]:
    known = list(dict.fromkeys(key for run in runs for key in run.settings))
    words = [word.strip() for word in by.strip("[]").split(",")]
    keys = [key for word in words for key in _resolve(word, known, runs)]
    needs_settings = any(key not in _FOLDER_KEYS for key in keys)
    fallback = _folder_labels([run for run in runs if needs_settings and not run.settings])
    return {run: fallback.get(run) or _label(run, keys) for run in runs}


def swept_key(word: str, runs: Sequence[Run]) -> str:
    """The setting that `x=` names."""
    known = list(dict.fromkeys(key for run in runs for key in run.settings))
    try:
        return resolve_key(word, known)[0]
    except InputError:
        choices = [*X_AXES, *differing_settings(runs)]
        hint = suggest(word, choices) or f" Choose from {', '.join(choices)}."
        raise InputError(f"x={word} is no axis, and no setting of these runs.{hint}") from None


def _resolve(word: str, known: list[str], runs: Sequence[Run]) -> list[str]:
    key = _ALIASES.get(word, word)
    if word == "callbacks" and CALLBACKS in known:
        return [
            CALLBACKS,
            *(key for key in differing_settings(runs) if key.startswith("callbacks.")),
        ]
    if key in known or key in _FOLDER_KEYS or word == "env":
        return [key]
    if inside := [each for each in known if each.startswith(f"{word}.")]:
        return [each for each in differing_settings(runs) if each in inside] or inside[:1]
    if not known:
        raise InputError(
            f"by={word}: these logs are not rlx's and record no settings. "
            "Use by=run, or by=parent to pool the runs in each folder."
        )
    same_ending = keys_ending(word, known)
    if len(same_ending) == 1:
        return same_ending
    hint = suggest(word, [*known, *_ALIASES, *_FOLDER_KEYS, "rank", "file"])
    raise InputError(f"by={word}: no run has that setting.{hint or ' Try by=algo or by=run.'}")

"""Grouping runs that are seeds of one configuration, and giving each group a short label.

Runs are grouped by label. By default, an rlx run's label has just enough of its settings to tell
its experiment from the others, and another tool's run is labelled by its folder.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from rlx.analysis.text import printable, rounded_numbers
from rlx.config.words import key_of
from rlx.errors import InputError, suggest
from rlx.runs.discovery import keys_ending
from rlx.runs.experiment import EARLIER, STEP_LIMIT, Experiment, Identity
from rlx.runs.migration import UNRECORDED
from rlx.runs.record import CALLBACKS, DIGEST, SOURCE
from rlx.system.objects import with_short_handles

if TYPE_CHECKING:  # `rlx status` uses the labels, and should not wait for Arrow's import.
    from rlx.analysis.loading import LoadedRun

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

ALGO = "algo.label"
_ALIASES = {"algo": ALGO, "env": "env.name"}
_FOLDER_KEYS = ("run", "parent")
# Repeats of one experiment may differ in these keys, which can still make a good label.
_MAY_DIFFER = (ALGO, "env.name", "recipe", STEP_LIMIT)
# Keys with these prefixes are not settings: they describe a run's code and its history.
_DESCRIPTIONS = ("code.", SOURCE, EARLIER)
_LONG_DIGEST = re.compile(r"(?<![^#])([0-9a-f]{6})[0-9a-f]{10}\b")
_NAMED_SEED = re.compile(r"(?i)(?:^|[-_,./ ])(?:seed|run|trial)[-_= ]?\d+(?=$|[-_,/ ])")
_TRAILING_NUMBER = re.compile(r"(?:(.*?)[-_/])?s?(\d+)")


@dataclass(frozen=True)
class Group:
    """Runs of one environment that are pooled under one label."""

    label: str
    environment: str | None
    runs: list[LoadedRun]


def group_runs(
    runs: Sequence[LoadedRun], by: str | None = None, ignored_key: str | None = None
) -> list[Group]:
    """Group runs by the comma-separated keys in `by`, or else by experiment.

    Experiments that differ only in `ignored_key` count as one. Environments are never mixed.
    """
    labels = _labels_by_keys(runs, by) if by else _default_labels(runs, ignored_key)
    rounded = rounded_numbers([labels[run] for run in runs if run.settings])
    groups = partition(runs, lambda run: (run.environment, labels[run]))
    return [
        Group(rounded.get(label, label), environment, members)
        for (environment, label), members in groups.items()
    ]


def partition(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Split items by a key, keeping their order."""
    parts: dict[Key, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def setting_keys(runs: Sequence[LoadedRun]) -> list[str]:
    """Return the keys of all the runs' settings."""
    return list(dict.fromkeys(key for run in runs for key in run.settings))


def differing_settings(runs: Sequence[LoadedRun]) -> list[str]:
    """Return the keys, other than the seed, whose values differ between rlx's runs."""
    rlx_runs = [run for run in runs if run.settings]
    return [
        key
        for key in setting_keys(rlx_runs)
        if key != "seed" and len({setting_text(run, key) for run in rlx_runs}) > 1
    ]


def setting_text(run: LoadedRun, key: str | None) -> str:
    """Return a run's value of a key as text, or "-" if the run has no such key."""
    return _value_text(run.settings[key]) if key in run.settings else "-"


def _value_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(with_short_handles(text))


def _default_labels(runs: Sequence[LoadedRun], ignored_key: str | None) -> dict[LoadedRun, str]:
    identities = {run: run.identity for run in runs if run.identity}
    texts = experiment_labels(
        list(identities.values()),
        [run.environment for run in identities],
        [
            (run.environment, word)
            for run in identities
            if run.record
            for word in run.record.overrides
        ],
        ignored_key,
    )
    labels = _with_run_names(dict(zip(identities, texts, strict=True)), ignored_key)
    taken = set(labels.values())
    for run, label in _folder_labels([run for run in runs if not run.identity]).items():
        labels[run] = f"{label}/" if label in taken else label
    return labels


def experiment_labels(
    identities: Sequence[Identity],
    environments: Sequence[Hashable],
    overrides: Sequence[tuple[Hashable, str]],
    ignored_key: str | None = None,
) -> list[str]:
    """Return a label for each run. In one environment, only repeats share a label.

    `overrides` are the `key=value` words that the user typed, each with its run's environment.
    """
    ignored = [ignored_key, EARLIER + ignored_key] if ignored_key else []
    if ignored_key == ALGO:
        ignored.append("algo.name")
    # A cell is one experiment in one environment.
    cells = [
        (environment, identity.experiment.without(*ignored))
        for environment, identity in zip(environments, identities, strict=True)
    ]
    settings = {
        cell: _settings_to_show(cell[1], [identities[index] for index in indices])
        for cell, indices in partition(range(len(cells)), cells.__getitem__).items()
    }
    # All environments share one legend, so the algorithm is named in all of them or in none.
    algorithms = {_value_text(values[ALGO]) for values in settings.values()}
    first_keys = [ALGO] if ignored_key != ALGO and len(algorithms) > 1 else []
    labels: dict[tuple[Hashable, Experiment], str] = {}
    for environment, own_cells in partition(settings, lambda cell: cell[0]).items():
        typed_keys = {key_of(word) for place, word in overrides if place == environment}
        own_settings = [settings[cell] for cell in own_cells]
        keys = _distinguishing_keys(own_settings, first_keys, typed_keys, ignored_key) or [ALGO]
        labels |= {cell: _experiment_label(settings[cell], keys) for cell in own_cells}
    uses = Counter((environment, label) for (environment, _), label in labels.items())
    for (environment, experiment), label in labels.items():
        if uses[environment, label] > 1:  # Different values can look alike, as 1 and "1" do.
            labels[environment, experiment] += f" {DIGEST}{experiment.id[:6]}"
    return [labels[cell] for cell in cells]


def _settings_to_show(experiment: Experiment, repeats: Sequence[Identity]) -> dict[str, Any]:
    """Return an experiment's settings, plus the values that its repeats have for `_MAY_DIFFER`."""
    alternatives = {
        key: " or ".join(sorted({_value_text(repeat.settings.get(key)) for repeat in repeats}))
        for key in _MAY_DIFFER
    }
    return {**alternatives, **experiment.settings}


def _distinguishing_keys(
    settings: Sequence[Mapping[str, Any]],
    first_keys: Sequence[str],
    typed_keys: set[str],
    ignored_key: str | None,
) -> list[str]:
    """Choose a few keys that tell apart the experiments of one environment.

    Choosing an algorithm also changes a dozen tuned values. So the keys that the user typed come
    first, and another key is added only if it separates more experiments.
    """
    rows = [{key: _value_text(value) for key, value in row.items()} for row in settings]

    def count_distinct(keys: Sequence[str]) -> int:
        return len({tuple(map(row.get, keys)) for row in rows})

    differing = [
        key
        for key in dict.fromkeys(key for row in rows for key in row)
        if key != ignored_key and count_distinct([key]) > count_distinct([])
    ]
    chosen = [*first_keys, *(key for key in differing if key in typed_keys)]
    for key in sorted(differing, key=lambda key: _obscurity(key, [row.get(key) for row in rows])):
        if count_distinct([*chosen, key]) > count_distinct(chosen):
            chosen.append(key)
    return chosen


def _obscurity(key: str, values: Sequence[str | None]) -> tuple[bool, ...]:
    """Rank a key for use in labels: names come first, then other values, and then digests."""
    is_digest = key.startswith(SOURCE) or any(str(value).startswith(DIGEST) for value in values)
    is_name = key.endswith((".name", "._target_")) or key == CALLBACKS
    # Unless the user has typed them, these are seldom the difference that they have in mind.
    is_aside = key in (STEP_LIMIT, "recipe")
    return is_aside, key.endswith(DIGEST), is_digest, not is_name, key.startswith(EARLIER)


def _experiment_label(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    if words := [_label_word(key, settings, keys) for key in keys if key in settings]:
        return ", ".join(dict.fromkeys(words))
    only_descriptions = all(key.startswith(_DESCRIPTIONS) for key in keys)
    return _value_text(settings[ALGO]) if only_descriptions else "default"


def _label_word(key: str, settings: Mapping[str, Any], label_keys: Collection[str]) -> str:
    """Format one setting for a label that shows `label_keys`, such as "ppo" or "pay=100"."""
    value = settings[key]
    text = _value_text(value)
    if key in (ALGO, "algo.name", "env.name", "name"):
        return text
    if key == "algo._target_":
        return _value_text(re.split("[.:]", value)[-1] if value else settings[ALGO])
    if key.startswith(_DESCRIPTIONS):
        text = _LONG_DIGEST.sub(r"\1", text)
    if key == UNRECORDED:
        return f"unrecorded code {text}"
    if key.startswith(SOURCE):
        return printable(f"{key.removeprefix(SOURCE)}.py {DIGEST}{text}")
    if key.startswith("code.") and key.endswith(f".{DIGEST}"):
        return f"{printable(key.split('.')[-2])} {text}"
    name = key.removeprefix(EARLIER)
    if name.startswith("code."):
        last = name.rpartition(".")[2]
        is_unique = last != DIGEST and sum(other.endswith(f".{last}") for other in label_keys) <= 1
        name = last if is_unique else name.removeprefix("code.").removesuffix(f".{DIGEST}")
    name = printable(name.removeprefix("algo."))
    return f"{name} was {text}" if key.startswith(EARLIER) else f"{name}={text}"


def _with_run_names(labels: dict[LoadedRun, str], ignored_key: str | None) -> dict[LoadedRun, str]:
    """Apply the runs' `name` settings to their labels.

    Names replace the labels if each group has exactly one name of its own. They are added to the
    labels if some runs differ in nothing else, not even the seed.
    """
    names = {run: printable(run.settings["name"] or "") for run in labels}
    pairs = {(labels[run], names[run]) for run in labels}
    if all(names.values()) and len(pairs) == len({*labels.values()}) == len({*names.values()}):
        return names

    def all_but_name(run: LoadedRun) -> Hashable:
        seed, ignored = setting_text(run, "seed"), setting_text(run, ignored_key)
        return run.environment, labels[run], seed, ignored

    twins = partition(labels, all_but_name).values()
    if any(len({names[run] for run in alike}) > 1 for alike in twins):
        return {run: ", ".join(filter(None, [names[run], labels[run]])) for run in labels}
    return labels


def _folder_labels(runs: Sequence[LoadedRun]) -> dict[LoadedRun, str]:
    """Label other tools' runs. They record no settings, so seeds are known by folder names."""
    labels = {run: run.name for run in runs}
    for stem, candidates in partition(runs, _name_without_seed).items():
        matches = [_TRAILING_NUMBER.fullmatch(run.name) for run in candidates]
        numbers = sorted({int(match[2]) for match in matches if match})
        # ppo_0 and ppo_1 are seeds, but batch_32 and batch_64 are not.
        counts_up = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
        if len(candidates) > 1 and (counts_up or _NAMED_SEED.search(candidates[0].name)):
            labels |= {run: stem or _parent_name(run) for run in candidates}
    # If rlx's runs lie far away, all these names start with the same long path.
    common = os.path.commonpath([os.path.dirname(run.name) for run in runs] or [""])
    return {
        run: os.path.basename(label) if label == common else label.removeprefix(f"{common}/")
        for run, label in labels.items()
    }


def _name_without_seed(run: LoadedRun) -> str:
    if _NAMED_SEED.search(run.name):
        return _NAMED_SEED.sub("", run.name).strip("-_,/ ")
    numbered = _TRAILING_NUMBER.fullmatch(run.name)
    return (numbered[1] or "") if numbered else run.name


def _parent_name(run: LoadedRun) -> str:
    return printable(os.path.basename(os.path.dirname(os.path.abspath(run.folder.path))))


def _labels_by_keys(runs: Sequence[LoadedRun], by: str) -> dict[LoadedRun, str]:
    words = [word.strip() for word in by.strip("[]").split(",")]
    keys = [key for word in words for key in _resolve_by(word, runs)]
    needs_settings = any(key not in _FOLDER_KEYS for key in keys)
    fallback = _folder_labels([run for run in runs if needs_settings and not run.settings])
    return {run: fallback.get(run) or _label_with_keys(run, keys) for run in runs}


def _label_with_keys(run: LoadedRun, keys: Sequence[str]) -> str:
    words = []
    for key in keys:
        if key == "run":
            words.append(run.name)
        elif key == "parent":
            words.append(os.path.dirname(run.name) or _parent_name(run))
        elif key in run.settings:
            words.append(_label_word(key, run.settings, keys))
    return ", ".join(filter(None, words)) or "default"


def _resolve_by(word: str, runs: Sequence[LoadedRun]) -> list[str]:
    """Return the keys that one word of `by=` stands for."""
    known = setting_keys(runs)
    key = _ALIASES.get(word, word)
    if word == "callbacks" and CALLBACKS in known:
        arguments = [key for key in differing_settings(runs) if key.startswith("callbacks.")]
        return [CALLBACKS, *arguments]
    if key in known or key in _FOLDER_KEYS or word == "env":
        return [key]
    if section := [key for key in known if key.startswith(f"{word}.")]:
        return [key for key in differing_settings(runs) if key in section] or section[:1]
    if not known:
        raise InputError(
            f"by={word}: these logs are not rlx's and record no settings. "
            "Use by=run, or by=parent to pool the runs in each folder."
        )
    if len(same_ending := keys_ending(word, known)) == 1:
        return same_ending
    hint = suggest(word, [*known, *_ALIASES, *_FOLDER_KEYS, "rank", "file"])
    raise InputError(f"by={word}: no run has that setting.{hint or ' Try by=algo or by=run.'}")

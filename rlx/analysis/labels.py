"""The key `labels=`: the user's own names for groups of runs, and their order."""

import contextlib
import json
import logging
import re
from collections.abc import Sequence

from rlx.analysis.grouping import Group, partition
from rlx.analysis.loading import LoadedRun
from rlx.analysis.text import counted, printable
from rlx.errors import InputError, suggest

# Neither Hydra's grammar nor YAML would leave every name as typed: 1e-3, PPO (ours), a=1, #2.
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*\""""
_NAME = re.compile(rf"\s*({_QUOTED}|[^,]*?)\s*(?:,|\Z)")
_PAIR = re.compile(rf"\s*({_QUOTED}|[^:]+?)\s*:\s*({_QUOTED}|[^,]*?)\s*(?:,|\Z)")

log = logging.getLogger(__name__)


def parse_labels(text: str) -> list[str] | dict[str, str]:
    """Parse `[a,b]` or `{old:new,old:new}`. A name that holds a comma is written in quotes."""
    brackets = text[:1] + text[-1:]
    if text.startswith(("[", "{")) and brackets not in ("[]", "{}"):
        raise InputError(
            f"labels={printable(text)} lacks its closing bracket. "
            "Quote the whole word for the shell: 'labels=[Our PPO,A2C]'."
        )
    inner = text[1:-1] if brackets in ("[]", "{}") else text
    pattern, position = _PAIR if brackets == "{}" else _NAME, 0
    entries: list[list[str]] = []
    while position < len(inner) or not entries:
        entry = pattern.match(inner, position)
        if not entry or not all(names := list(map(_unquoted, entry.groups()))):
            raise InputError(
                f"labels={printable(text)} lacks a name. "
                "Write labels=[PPO,A2C] or 'labels={ppo:PPO,a2c:A2C}'."
            )
        entries.append(names)
        position = entry.end()
    if brackets == "{}":
        return {names[0]: names[1] for names in entries}
    return [names[0] for names in entries]


def _unquoted(name: str) -> str:
    if name.startswith('"'):
        with contextlib.suppress(ValueError):
            return printable(json.loads(name))
    return printable(name[1:-1] if re.fullmatch(_QUOTED, name) else name)


def label_order(text: str | None) -> list[str]:
    """Return the names that `labels=` gives, in its order."""
    labels = [] if text is None else parse_labels(text)
    return list(dict.fromkeys(labels.values() if isinstance(labels, dict) else labels))


def position_in(order: Sequence[str], label: str) -> int:
    """Return a sort key that puts the labels of `order` first."""
    return order.index(label) if label in order else len(order)


def apply_labels(groups: Sequence[Group], text: str | None) -> list[Group]:
    """Rename and order groups as `labels=` says. Runs that get the same name are pooled."""
    if text is None:
        return list(groups)
    labels = parse_labels(text)
    if isinstance(labels, dict) or not (names := _names_by_path(groups, labels)):
        renamed = renaming(list(dict.fromkeys(group.label for group in groups)), labels)
        names = {
            run: renamed.get(group.label, group.label) for group in groups for run in group.runs
        }
    order = label_order(text)
    relabelled = []
    for environment, runs in partition(names, lambda run: run.environment).items():
        by_name = partition(runs, names.__getitem__)
        in_order = sorted(by_name, key=lambda name: position_in(order, name))
        relabelled += [Group(name, environment, by_name[name]) for name in in_order]
    return relabelled


def _names_by_path(groups: Sequence[Group], labels: list[str]) -> dict[LoadedRun, str] | None:
    """Give each path's runs one name. Return None if the names are not one for each path."""
    group_of = {run: group for group in groups for run in group.runs}
    paths = sorted({run.folder.path_index for run in group_of})
    if len(paths) != len(labels):
        return None
    for runs in partition(group_of, lambda run: (run.folder.path_index, run.environment)).values():
        mixed = list(dict.fromkeys(group_of[run].label for run in runs))
        # Only rlx's runs prove that they differ. Other tools' groups are a guess from their names.
        if len(mixed) > 1 and any(run.record for run in runs):
            if {label.lower() for label in labels} == {group.label.lower() for group in groups}:
                return None
            raise InputError(
                f"labels= has a name for each path, but one path holds different experiments: "
                f"{'; '.join(mixed)}. Choose one with a filter such as algo=ppo, or rename the "
                f"groups: {_example(mixed)}."
            )
    return {run: labels[paths.index(run.folder.path_index)] for run in group_of}


def renaming(present: Sequence[str], labels: list[str] | dict[str, str]) -> dict[str, str]:
    """Return the new name for each of the `present` labels that gets one."""
    listing = "; ".join(present)
    if isinstance(labels, dict):
        for old in labels:
            if old not in present:
                hint = suggest(old, present) or f" The labels are: {listing}."
                raise InputError(f"labels=: no group has the label {old}.{hint}")
        return labels
    if len(labels) != len(present):
        raise InputError(
            f"labels= has {counted(len(labels), 'name')} for {counted(len(present), 'group')}: "
            f"{listing}. Give one for each path or each group, or rename some: {_example(present)}."
        )
    # A name that spells a present label belongs to that group, wherever it stands in the list.
    renamed, unused = {}, []
    for name in labels:
        alike = [old for old in present if old.lower() == name.lower() and old not in renamed]
        if alike:
            renamed[alike[0]] = name
        else:
            unused.append(name)
    by_position = dict(zip([old for old in present if old not in renamed], unused, strict=True))
    if len(by_position) > 1:
        log.info("Labels: %s.", "; ".join(f"{new} is {old}" for old, new in by_position.items()))
    return renamed | by_position


def _example(present: Sequence[str]) -> str:
    old = json.dumps(present[0], ensure_ascii=False) if ":" in present[0] else present[0]
    return f"'labels={{{old}:NAME}}'"

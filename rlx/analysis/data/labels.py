"""What to call experiments: few words, in the user's own names, that tell them all apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from rlx.analysis.text import printable
from rlx.config.overrides import key_of
from rlx.runs.experiment import EARLIER, STEP_LIMIT, UNRECORDED, Experiment, Identity
from rlx.runs.history import CALLBACKS, DIGEST, SOURCE

ALGO = "algo.label"
# Repeats may differ in these, which can still be what tells one experiment from another.
_MAY_DIFFER = ALGO, "env.name", STEP_LIMIT
# These are no settings: they describe a run's code and its past.
DESCRIPTIONS = ("code.", SOURCE, EARLIER)
_LONG_DIGEST = re.compile(r"(?<![^#])([0-9a-f]{6})[0-9a-f]{10}\b")


def experiment_labels(
    identities: Sequence[Identity],
    panels: Sequence[Hashable],
    overrides: Sequence[str],
    but: str | None = None,
) -> list[str]:
    """A label for each run. Within a panel, two runs share one only if they are repeats.

    `overrides` are the words that were typed for the runs. The key `but` is taken to be equal.
    """
    ignored = [but, EARLIER + but] if but else []
    ignored += ["algo.name"] if but == ALGO else []
    rows = [
        (panel, each.experiment.without(*ignored))
        for panel, each in zip(panels, identities, strict=True)
    ]
    repeats = defaultdict(list)
    for row, identity in zip(rows, identities, strict=True):
        repeats[row].append(identity.settings)
    shown = {
        row: {key: _either(each.get(key) for each in own) for key in _MAY_DIFFER}
        | {**row[1].settings}
        for row, own in repeats.items()
    }
    keys = _telling_keys(shown, set(map(key_of, overrides)), but) or [ALGO]
    labels = {row: _label(settings, keys) for row, settings in shown.items()}
    places = Counter((panel, label) for (panel, _), label in labels.items())
    for (panel, experiment), label in labels.items():
        if places[panel, label] > 1:  # 1 and "1" look alike.
            labels[panel, experiment] += f" {DIGEST}{experiment.id[:6]}"
    return [labels[row] for row in rows]


def _either(values: Iterable[object]) -> str:
    return " or ".join(sorted(set(map(value_text, values))))


def value_text(value: object) -> str:
    """A setting's value as text."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def setting_word(key: str, settings: Mapping[str, Any], beside: Collection[str]) -> str:
    """One setting in a label, such as ppo or pay=100, that stands `beside` those of other keys."""
    value = settings[key]
    if key in (ALGO, "algo.name", "env.name", "name"):
        return value_text(value)
    if key == "algo._target_":
        return value_text(re.split("[.:]", value)[-1] if value else settings[ALGO])
    text = value_text(value)
    if key.startswith(DESCRIPTIONS):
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
        is_unique = sum(each.endswith(f".{last}") for each in beside) <= 1 and last != DIGEST
        name = last if is_unique else name.removeprefix("code.").removesuffix(f".{DIGEST}")
    name = printable(name.removeprefix("algo."))
    return f"{name} was {text}" if key.startswith(EARLIER) else f"{name}={text}"


def _label(settings: Mapping[str, Any], keys: Sequence[str]) -> str:
    words = [setting_word(key, settings, keys) for key in keys if key in settings]
    is_described = all(key.startswith(DESCRIPTIONS) for key in keys)
    return ", ".join(dict.fromkeys(words)) or (
        value_text(settings[ALGO]) if is_described else "default"
    )


def _telling_keys(
    shown: Mapping[tuple[Hashable, Experiment], Mapping[str, Any]], typed: set[str], but: str | None
) -> list[str]:
    """Few keys that tell all experiments apart.

    Choosing an algorithm changes a dozen tuned values too, so what the user typed comes first
    and other keys are added only while they separate something more.
    """
    texts = [
        (panel, {key: value_text(value) for key, value in settings.items()})
        for (panel, _), settings in shown.items()
    ]

    def count(keys: Sequence[str]) -> int:
        return len({(panel, *map(own.get, keys)) for panel, own in texts})

    known = dict.fromkeys(key for _, own in texts for key in own)
    differing = [key for key in known if key != but and count([key]) > count([])]
    keys = [key for key in differing if key in typed]
    if but != ALGO and len({own[ALGO] for _, own in texts}) > 1:
        keys.insert(0, ALGO)
    for key in sorted(
        differing, key=lambda key: _obscurity(key, [own.get(key) for _, own in texts])
    ):
        if count([*keys, key]) > count(keys):
            keys.append(key)
    return keys


def _obscurity(key: str, texts: Sequence[str | None]) -> tuple[bool, ...]:
    """A sort key: a name says more than a value, and a value more than a digest."""
    is_digest = key.startswith(SOURCE) or any(str(each).startswith(DIGEST) for each in texts)
    is_name = key.endswith((".name", "._target_")) or key == CALLBACKS
    # Older runs have another step limit, which is seldom what sets them apart.
    return key == STEP_LIMIT, key.endswith(DIGEST), is_digest, not is_name, key.startswith(EARLIER)

"""What a run was trained with at each step: its settings and code, and where they changed."""

import contextlib
import dataclasses
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlx.config.algorithms import ALGORITHM_CONFIGS
from rlx.config.changes import alters_scores, is_note
from rlx.config.environments import FAMILY_CONFIGS, SUCCESS_KEY
from rlx.config.hyperparameters import SCHEDULE_KEYS
from rlx.config.overrides import key_of
from rlx.config.schema import SECTIONS, TrainConfig
from rlx.config.secrets import MASK, masked
from rlx.config.validation import defaults, flatten
from rlx.errors import InputError
from rlx.runs.checkpoints import Checkpoint, list_checkpoints
from rlx.runs.folder import MONITOR_SUFFIX, PolicyFolder, RunFolder
from rlx.runs.record import Change, RunRecord, read_record
from rlx.system.user_code import digest, is_library, source_digests

# The keys under which a run's code is described, beside those of its settings.
SOURCE, ENV, CALLBACKS, NAMED = "source.", "code.env", "code.callbacks", "code.named"
# Marks a digest. As the last part of a key, it holds that of a function's or a class's own code.
DIGEST = "#"

_IMPORT_PATH = re.compile(r"([^\W\d][\w.]*):[\w./-]+|([^\W\d][\w.]*)\.[^\W\d]\w*")
# The run up to any step is the same under these: they name things, or say when to stop. env.adapt
# cannot change, but a resume writes it into a record that lacks it.
_NO_PART_OF_THE_PAST = re.compile(r"zoo|init|vecnormalize|env\.(name|adapt)|stop\..*")


def settings_of(record: RunRecord) -> dict[str, Any]:
    """A run's settings and the descriptions of its code, under dotted keys.

    A run from before a key existed has that key's default.
    """
    config = masked(record.config)
    from_seed = config.pop("from_seed", None) or {}
    env, algo = config.get("env", {}), config.get("algo", {})
    sections = SECTIONS | {
        "env": FAMILY_CONFIGS.get(env.get("family")),
        "algo": ALGORITHM_CONFIGS.get(algo.get("name")),
    }
    for name, section in sections.items():
        config[name] = _with_defaults(config.get(name, {}), section)
    settings = flatten(_with_defaults(config, TrainConfig))
    # What rlx sets by itself tells no two runs apart.
    settings = {
        key: each for key, each in settings.items() if not (key == "tuned_by" or is_note(key))
    }
    # A value that is made from the seed, as by ${seed}, is one setting whatever the seed.
    derived = tuple(f"{key}." for key in from_seed)
    settings = {key: each for key, each in settings.items() if not key.startswith(derived)}
    settings |= from_seed
    if keys := settings.get("env.info_keys"):
        settings["env.info_keys"] = [key for key in keys if key != SUCCESS_KEY]
    settings["algo.label"] = algo_label(record.config, record.overrides)
    sources = {SOURCE + name: each for name, each in (record.sources or {}).items()}
    return settings | record.python_code | sources


def _with_defaults(values: Mapping[str, Any], section: type | None) -> dict[str, Any]:
    usual = defaults(section) if section else {}
    return {**values, **{key: value for key, value in usual.items() if key not in values}}


def algo_label(config: Mapping[str, Any], overrides: list[str]) -> str | None:
    """The choice of `algo` that the user typed."""
    algo = config.get("algo", {})
    typed = [word.removeprefix("algo=") for word in overrides if word.startswith("algo=")]
    return algo.get("label") or (typed[-1] if typed else algo.get("name"))


def named_code(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each import path in a run's settings that may be the user's own, with its module."""
    env = config.get("env", {})
    places = [env.get("id"), env.get("wrappers"), config.get("algo"), config.get("callbacks")]
    # To an environment of a library, "ant.xml" is a file.
    if _import_paths(env.get("id")):
        places += [env.get("kwargs"), config.get("eval", {}).get("kwargs")]
    return _import_paths(places)


def _import_paths(value: object) -> list[tuple[str, str]]:
    matches = filter(None, map(_IMPORT_PATH.fullmatch, _texts(value)))
    found = [(each[0], each[1] or each[2]) for each in matches]
    return [(path, module) for path, module in found if not is_library(module)]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(each)


def current_sources(record: RunRecord) -> dict[str, str]:
    """The digests of the user's modules that a run would be trained with now."""
    modules = [module for _, module in named_code(record.config) if module != "__main__"]
    return source_digests([*modules, *record.python_modules], record.working_dir)


def weights_digest(policy: PolicyFolder) -> str | None:
    """A digest of a saved policy's weights and statistics; None if they cannot be read."""
    try:
        with zipfile.ZipFile(policy.model) as archive:
            members = [each for each in archive.infolist() if each.filename.endswith("policy.pth")]
            parts = [digest(archive.read(each)) for each in members]
        others = [path for path in policy.policy_files() if path != policy.model]
        return digest("".join([*parts, *(digest(path.read_bytes()) for path in others)]))
    except (OSError, zipfile.BadZipFile):
        return None


def budget_schedules(settings: Mapping[str, Any]) -> list[str]:
    """The keys whose values follow the share of `total_timesteps` that is spent."""
    keys = [f"algo.{name}" for name in SCHEDULE_KEYS]
    found = [key for key in keys if isinstance(settings.get(key), str)]
    first, last = (settings.get(f"algo.exploration_{end}_eps") for end in ("initial", "final"))
    # A fall that is over within the first step is none.
    falls = (
        first != last and settings["algo.exploration_fraction"] * settings["total_timesteps"] > 1
    )
    return [*found, "algo.exploration_fraction"] if falls else found


def may_follow_budget(settings: Mapping[str, Any]) -> bool:
    """Whether a run's course may depend on its budget, which a subclass or callback can read."""
    has_callbacks = any(key.startswith(("callbacks.", CALLBACKS)) for key in settings)
    return bool(budget_schedules(settings) or settings.get("algo._target_") or has_callbacks)


def continued(run: RunFolder, checkpoint: Checkpoint | None, record: RunRecord) -> RunRecord:
    """`record`, as it goes on from a checkpoint of `run`: with today's sources, and the changes."""
    saved = record_at(run, checkpoint) if checkpoint else None
    lacks_env = is_from_python(record) and not any(
        key.startswith(ENV) for key in record.python_code
    )
    if lacks_env or (saved and saved.sources is None):
        # Nothing says what the code was up to here, so today's must not stand for the whole run.
        record = dataclasses.replace(record, sources=None, python_code={})
    else:
        record = dataclasses.replace(record, sources=current_sources(record))
    if not (checkpoint and saved):
        return dataclasses.replace(record, changes=[])
    earlier = [each for each in changes_of(run, saved) if each.step <= checkpoint.step]
    changes = [*earlier, *_differences(saved, record, checkpoint.step)]
    return dataclasses.replace(record, changes=changes)


def is_from_python(record: RunRecord) -> bool:
    """Whether a run's environment was given to `rlx.train` as a class or a function."""
    return record.config.get("env", {}).get("family") == "python"


def record_at(run: RunFolder, checkpoint: Checkpoint) -> RunRecord:
    """The record under which a checkpoint was made."""
    try:
        return read_record(RunFolder(checkpoint.path))
    except InputError:
        return read_record(run)


def _differences(before: RunRecord, after: RunRecord, step: int) -> list[Change]:
    old, new = settings_of(before), settings_of(after)
    return [
        Change(step, key, old.get(key))
        for key in old | new
        if stated(old.get(key)) != stated(new.get(key))
        if alters_scores(key) and not _NO_PART_OF_THE_PAST.fullmatch(key)
    ]


def stated(value: object) -> object:
    """A setting's value; None for an empty group of keys, and for a secret, which may rotate."""
    return None if value == {} or value == MASK else value


def changes_of(run: RunFolder, record: RunRecord) -> list[Change]:
    """What resumes and forks have changed in a run. If it was not recorded, what shows of it."""
    if record.changes is not None:
        return record.changes
    inherited = _changes_at_fork(record) if record.parent and record.parent.step else []
    start = record.parent.step if record.parent else 0
    resumes = [each.step for each in record.incidents if each.kind == "resume"]
    if not (resumes := [step for step in resumes if step > start]):
        return inherited
    first = record_at(run, kept[0]) if (kept := list_checkpoints(run)) else record
    if budget := _first_budget(run, record):
        first = dataclasses.replace(first, config=first.config | {"total_timesteps": budget})
    spent = [step for step in resumes if step >= first.config.get("total_timesteps", 0)]
    return inherited + _differences(first, record, (spent or resumes)[0])


def _first_budget(run: RunFolder, record: RunRecord) -> int | None:
    """A resume leaves the typed words, and Hydra's record of the first command, as they were."""
    texts = [
        word.partition("=")[2] for word in record.overrides if key_of(word) == "total_timesteps"
    ]
    texts = re.findall(r"(?m)^total_timesteps: (.*)", _first_config(run)) + texts
    with contextlib.suppress(ValueError, IndexError):
        return int(float(texts[-1]))
    return None


def _first_config(run: RunFolder) -> str:
    """The YAML that Hydra composed for a run's first command, if the run has it."""
    with contextlib.suppress(OSError):
        return (run.path / ".hydra/config.yaml").read_text(errors="replace")
    return ""


def with_keys_from_seed(run: RunFolder, record: RunRecord) -> RunRecord:
    """An older run's record, with the keys that its first command made from the seed."""
    if record.config.get("from_seed") or not re.search(r"\$\{.*seed", _first_config(run)):
        return record
    from rlx.config.resolving import stored_keys_from_seed  # Only these runs wait for OmegaConf.

    found = {"from_seed": stored_keys_from_seed(run.path)}
    return dataclasses.replace(record, config=record.config | found)


def _changes_at_fork(record: RunRecord) -> list[Change]:
    assert record.parent is not None
    parent, step = RunFolder(Path(record.parent.path)), record.parent.step
    with contextlib.suppress(InputError):
        # Another run may have taken the parent's place since, and that one is younger.
        if (saved := read_record(parent)).started < record.started:
            earlier = [each for each in changes_of(parent, saved) if each.step <= step]
            return earlier + _differences(saved, record, step)
    return [Change(step, "parent", os.path.basename(record.parent.path))]


def origin_of(run: RunFolder, record: RunRecord) -> float:
    """When the first run in a line of forks started, which identifies it wherever it lies."""
    if record.origin or not (record.parent and record.parent.step):
        return record.origin or record.started
    # A fork's logs begin as copies of its parent's, with their headers.
    starts = [record.started]
    for path in run.monitors.glob(f"*{MONITOR_SUFFIX}"):
        with (
            contextlib.suppress(OSError, ValueError, KeyError, TypeError),
            open(path, "rb") as file,
        ):
            starts.append(float(json.loads(file.readline().removeprefix(b"#"))["t_start"]))
    return min(starts)

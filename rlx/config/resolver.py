"""Resolving the words of a new run into its config.

A value comes from the last of these that sets it:

1. The key's default, in the schema.
2. The recipe: the tuned values for the algorithm and the task.
3. A YAML file: a preset such as env=pong, or a file of the user's.
4. A key=value word.

Hydra merges 1 and 3, once for each choice of groups. That decides the algorithm and the task, so
the recipe then fills in the keys that no file has set. The other words are applied last.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import pickle
import re
import secrets
import string
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra._internal.config_repository import IConfigRepository
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import FAMILIES, is_id
from rlx.config.interpolation import Interpolator
from rlx.config.recipes import Recipe, tuned_ids
from rlx.config.rules import MOST_JOBS, check_rules, warn_of_idle_keys
from rlx.config.schema import TASK_KEYS, TRACKERS, Origin, TrainConfig, parse_config
from rlx.config.secrets import REFERENCE, revealed
from rlx.config.settings import defaults, flatten, merged
from rlx.config.sources import FileLoader, Layer, preset_of, set_hydra_globals, shipped_presets
from rlx.config.sweeps import SweepConfig
from rlx.config.words import FILE_FLAGS, Command, concealed_words, hydra_spelling, key_of
from rlx.errors import InputError, suggest
from rlx.system.console import warn_once

# The top-level keys that have no say in which recipe a run gets.
_PLAIN_KEYS = defaults(TrainConfig).keys() - {"zoo"}
# Keys that users of SB3 and RL Zoo try, with what rlx calls them.
_KEYS_ELSEWHERE = {
    "algo.seed": "seed",
    "algo.device": "hardware.device",
    "algo.n_envs": "n_envs",
    "algo.n_timesteps": "total_timesteps",
    "env.normalize": "normalize.obs and normalize.reward",
}
_TUNED_ENV_IS_GONE = (
    "The tuned/env group is no longer read. Move the values of tuned/env/ALGO/ENV.yaml into a file "
    "tuning/NAME.yaml that begins with `# @package _global_`, and add +tuning=NAME."
)


@dataclasses.dataclass(frozen=True)
class Resolved:
    """What the words of one run or job resolve to."""

    tree: DictConfig  # all keys, Hydra's own included, with their `${...}` still in place
    origins: dict[str, Origin]
    words: list[str]  # those that set rlx's keys
    hydra_words: list[str]  # those that set Hydra's

    @functools.cached_property
    def config(self) -> TrainConfig:
        """The checked config. The first use raises an InputError if a value or a rule fails."""
        values = self._plain_values()
        try:
            config = parse_config(values)
        except InputError as error:
            if not values.get("zoo"):
                raise
            raise InputError(
                f"{error}\nIf that comes from zoo={values['zoo']}, mend it there, or name the "
                "algo= that the file is for."
            ) from None
        check_rules(config)
        warn_of_idle_keys(config)
        return config

    def folder(self, key: str) -> Path:
        """Return the folder in a key such as hydra.run.dir. A secret gives its variable's name."""
        value = _interpolated(Interpolator(self.tree), [key])[key]
        return Path(REFERENCE.sub(r"\1", str(value)))

    def _plain_values(self) -> dict[str, Any]:
        keys = [str(key) for key in self.tree if key not in ("hydra", *defaults(SweepConfig))]
        interpolator = Interpolator(self.tree)
        values = _interpolated(interpolator, keys)
        if isinstance(algo := values.get("algo"), dict):
            algo["label"] = self.tree.hydra.runtime.choices.get("algo") or algo.get("label")
            algo["user_keys"] = sorted(
                key.removeprefix("algo.")
                for key, origin in self.origins.items()
                if key.startswith("algo.") and origin is Origin.USER
            )
        origins = dict.fromkeys(keys, Origin.DEFAULT) | self.origins
        return values | {"from_seed": interpolator.from_seed, "origins": origins}


def resolve_one_run(arguments: Sequence[str]) -> Resolved:
    """Resolve the arguments of `rlx train` for a caller that cannot sweep or print."""
    command = Command.parse(concealed_words(arguments))
    for flag in command.flags.keys() - set(FILE_FLAGS):
        raise InputError(f"{flag} is for the command line. For a sweep, call rlx.train in a loop.")
    resolver = Resolver(command)
    for word in command.overrides:
        if len(resolver.choices(word)) != 1:
            raise InputError(f"{word} is several runs. Call rlx.train in a loop.")
    return resolver.resolve(command.overrides)


class Resolver:
    """Resolves words over the YAML files that a command names, or else over rlx's own.

    It reads the files once for each choice of groups. That keeps a sweep quick to plan, and a file
    that is edited meanwhile changes no job.
    """

    def __init__(self, command: Command | None = None) -> None:
        command = command or Command.parse([])
        _prepare_omegaconf()
        self._file_flags = command.config_name, command.flags.get("--config-dir")
        self._loader = FileLoader(*self._file_flags)
        self._search_path = [w for w in command.overrides if key_of(w) == "hydra.searchpath"]
        self._recipe_values: dict[Recipe, dict[str, Any]] = {}
        self._cache = _Cache()

    def resolve(self, words: Sequence[str], job_number: int | None = None) -> Resolved:
        """Resolve the words of one run, or of one job of a sweep."""
        words = [hydra_spelling(word) for word in words]
        if any(key_of(word).startswith("tuned/env") for word in words):
            raise InputError(_TUNED_ENV_IS_GONE)
        with self._explaining_errors(words):
            FileLoader.validate_sweep_overrides_legal(self._parse(words), RunMode.RUN, False)
            words = _without_replaced_preset(words, self._outline(words))
            tree, origins, users_files = self._files_and_recipe(words)
            values = self._parse([word for word in words if not self._chooses_files(word)])
            FileLoader._apply_overrides_to_config(values, tree)
        for override in values:
            origins |= dict.fromkeys(
                flatten({override.key_or_group: override.value()}), Origin.USER
            )
        # An env file of the user's that has no `name:` goes by its file name.
        env_choice = tree.hydra.runtime.choices.env
        is_named = origins.get("env.name") is Origin.USER or any(map(_names_task, words))
        if f"env/{env_choice}" in users_files and not is_named:
            tree.env.name = env_choice
        hydra_words = [word for word in words if _is_for_hydra(word)]
        words = [word for word in words if not _is_for_hydra(word)]
        # Hydra has seen only the words that choose files, so its record of them is completed here.
        job = tree.hydra.job
        tree.hydra.overrides.task = words
        job.override_dirname = get_overrides_dirname(
            self._parse(words), **job.config.override_dirname
        )
        if job_number is not None:
            job.id = job.num = job_number
        return Resolved(tree, origins, words, hydra_words)

    def choices(self, word: str, *, intervals: bool = True) -> list[str]:
        """Expand a sweep such as seed=0,1 into one word for each value.

        An interval, which only a search can use, gives its two ends.
        """
        try:
            (override,) = self._parse([word])
            if not override.is_sweep_override():
                return [word]
            if not override.is_interval_sweep():
                values = list(itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1))
            elif intervals:
                interval: Any = override.value()
                values = [interval.start, interval.end]
            else:
                raise InputError(f"{word} is for rlx tune. A sweep takes a list of values.")
        except HydraException as error:
            raise InputError(
                f"Cannot read {word}: {str(error).splitlines()[0]}\n"
                "Keys are written key=value; quote a value that has spaces or commas in it."
            ) from None
        if len(values) > MOST_JOBS:
            raise InputError(f"{word} is more than the limit of {MOST_JOBS:,} jobs. Split it.")
        if override.is_hydra_override() or override.key_or_group == "parallel":
            raise InputError(f"{word}: all jobs share this key. Give it one value.")
        return [f"{override.get_key_element()}={value}" for value in values]

    def is_group(self, key: str) -> bool:
        """Return True if a key names a config group: a folder of files to choose from."""
        if key not in self._cache.is_group:
            self._cache.is_group[key] = self._repository().group_exists(key)
        return self._cache.is_group[key]

    def loader_for_launcher(self) -> FileLoader:
        """Return a config loader through which Hydra's own code gets the same trees.

        This sets Hydra's global state, which that code needs, so it is for the command line only.
        """
        set_hydra_globals()
        return _ResolvingLoader(self, *self._file_flags)

    def _repository(self) -> IConfigRepository:
        if self._cache.repository is None:
            self._cache.repository = self._loader.repository_under(self._search_path)
        return self._cache.repository

    def _parse(self, words: list[str]) -> list[Override]:
        parsed = self._cache.overrides
        if new := [word for word in words if word not in parsed]:
            overrides = OverridesParser.create(self._loader).parse_overrides(new)
            parsed.update(zip(new, overrides, strict=True))
        return [parsed[word] for word in words]

    def _chooses_files(self, word: str) -> bool:
        """Return True for a word that Hydra must see as it merges the files."""
        (override,) = self._parse([word])
        chooses_option = self.is_group(override.key_or_group) and not isinstance(
            override.value(), dict
        )
        return chooses_option or _is_for_hydra(word)

    def _files(self, words: list[str]) -> tuple[DictConfig, list[Layer]]:
        """Return a fresh copy of the defaults and the files that the words choose."""
        key = tuple(filter(self._chooses_files, words))
        if key not in self._cache.files:
            tree, layers = self._loader.compose(list(key))
            _check_files(tree, self._loader.config_name, self._repository())
            self._cache.files[key] = pickle.dumps((tree, layers))  # far quicker than deepcopy
        return pickle.loads(self._cache.files[key])

    def _outline(self, words: list[str]) -> DictConfig:
        """Return the tree under only the words that may decide the task and the recipe."""
        words = [word for word in words if self._chooses_files(word) or _may_decide_recipe(word)]
        if (key := tuple(words)) not in self._cache.outlines:
            tree, _ = self._files(words)
            values = self._parse([word for word in words if not self._chooses_files(word)])
            FileLoader._apply_overrides_to_config(values, tree)
            self._cache.outlines[key] = tree
        return self._cache.outlines[key]

    def _files_and_recipe(self, words: list[str]) -> tuple[DictConfig, dict[str, Origin], set[str]]:
        """Return a fresh tree with the recipe, who set its keys, and the paths of users' files."""
        recipe = _recipe_for(self._outline(words))
        key = tuple(filter(self._chooses_files, words)), recipe
        if key not in self._cache.with_recipe:
            if recipe not in self._recipe_values:
                self._recipe_values[recipe] = recipe.values()
            tree, layers = self._files(words)
            origins = _add_recipe(tree, layers, self._recipe_values[recipe], recipe.origin)
            users_files = {layer.path for layer in layers if layer.is_users}
            self._cache.with_recipe[key] = pickle.dumps((tree, origins, users_files))
        return pickle.loads(self._cache.with_recipe[key])

    @contextlib.contextmanager
    def _explaining_errors(self, words: list[str]) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            raise _missing_option_error(error, self._loader) from None
        except (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
            if unknown := re.match(r"Could not override '([^']+)'", str(error)):
                with contextlib.suppress(HydraException):
                    groups = [
                        w for w in words if re.match(r"(env|algo|hardware|logger|hydra/\w+)=", w)
                    ]
                    hint = _hint_for_unknown_key(unknown[1], self._files(groups)[0])
                    raise InputError(f"Unknown key {unknown[1]}.{hint}") from None
            raise _plain_error(error) from None


@dataclasses.dataclass
class _Cache:
    """What a `Resolver` has worked out so far, mostly by the words that it depends on."""

    repository: IConfigRepository | None = None
    is_group: dict[str, bool] = dataclasses.field(default_factory=dict)
    overrides: dict[str, Override] = dataclasses.field(default_factory=dict)
    files: dict[tuple[str, ...], bytes] = dataclasses.field(default_factory=dict)
    outlines: dict[tuple[str, ...], DictConfig] = dataclasses.field(default_factory=dict)
    with_recipe: dict[tuple[tuple[str, ...], Recipe], bytes] = dataclasses.field(
        default_factory=dict
    )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A launcher pickles the resolver to disk, and the user's files may hold secrets.
        return _Cache, ()


class _ResolvingLoader(FileLoader):
    """Answers Hydra's requests for a config from a `Resolver`, so that they include the recipe."""

    def __init__(self, resolver: Resolver, config_name: str, config_dir: str | None) -> None:
        super().__init__(config_name, config_dir)
        self._resolver = resolver

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> DictConfig:
        return self._resolver.resolve(overrides).tree


def _is_for_hydra(word: str) -> bool:
    return key_of(word).startswith(("hydra.", "hydra/"))


def _names_task(word: str) -> bool:
    return key_of(word) in TASK_KEYS


def _may_decide_recipe(word: str) -> bool:
    key = key_of(word)
    return key in TASK_KEYS or ("." not in key and key not in _PLAIN_KEYS)


# The recipe.


def _recipe_for(outline: DictConfig) -> Recipe:
    choices, zoo_file = outline.hydra.runtime.choices, outline.get("zoo")
    env_choice = str(choices.env)
    preset = shipped_presets().get(env_choice)
    env_id: str | None
    if is_id(env_choice):
        env_id = env_choice
    elif preset and preset.task_key == "id":
        env_id = preset.task
    else:
        # rlx's own values come only with a known choice, but a Zoo file may have any id.
        env_keys: Any = OmegaConf.to_container(outline.env)
        env_id = str(env_keys["id"]) if zoo_file and "id" in env_keys else None
    algo, family = choices.get("algorithm@algo"), choices.get("family@env")
    return Recipe(algo, family, env_choice, env_id, str(zoo_file) if zoo_file else None)


def _add_recipe(
    tree: DictConfig, layers: list[Layer], values: dict[str, Any], origin: Origin
) -> dict[str, Origin]:
    """Merge a recipe's values into the keys that no file has set. Return who set which key."""
    last_layer = {key: layer for layer in layers for key in layer.values}
    taken = {
        key
        for key, layer in last_layer.items()
        if not layer.holds_defaults and layer.values[key] != {}
    }
    values = _without_keys(_with_replaceable_net_arch(values), taken)
    with open_dict(tree):
        tree.merge_with(values)
    set_by_user = [key for key, layer in last_layer.items() if layer.is_users]
    origins = dict.fromkeys(flatten(values), origin) | dict.fromkeys(set_by_user, Origin.USER)
    # A file that only inherits has an empty `env` or `algo`, which sets nothing.
    return {key: who for key, who in origins.items() if key not in ("env", "algo")}


def _without_keys(
    values: dict[str, Any], keys: Collection[str], prefix: str = ""
) -> dict[str, Any]:
    """Return nested values without those that are at, above or below any of the dotted keys."""
    kept = {}
    for name, value in values.items():
        path = f"{prefix}{name}"
        if path in keys:
            continue
        if isinstance(value, dict) and value:
            if inner := _without_keys(value, keys, f"{path}."):
                kept[name] = inner
        elif not any(key.startswith(f"{path}.") for key in keys):
            kept[name] = value
    return kept


def _with_replaceable_net_arch(values: dict[str, Any]) -> dict[str, Any]:
    """Make `net_arch` one value, which a word replaces whole, be it a list or a dict."""
    options = values.get("algo", {}).get("policy_kwargs")
    if not isinstance(options, dict) or not isinstance(options.get("net_arch"), list | dict):
        return values
    layers = json.dumps(options["net_arch"]).replace('"', "")
    return merged(values, {"algo": {"policy_kwargs": {"net_arch": f"${{oc.create:{layers}}}"}}})


def _without_replaced_preset(words: list[str], outline: DictConfig) -> list[str]:
    """Correct the words if they give a preset another task, as `env=hopper env.id=Ant-v5` does.

    Neither the preset's name nor its tuned values may reach the other task.
    """
    choice, typed_keys = str(outline.hydra.runtime.choices.env), set(map(key_of, words))
    chosen = preset_of(choice)
    inherited = shipped_presets().get(OmegaConf.select(outline, "env.name"))
    preset = chosen or (None if "env.name" in typed_keys else inherited)
    if preset is None:
        return words
    key = f"env.{preset.task_key}"
    task = OmegaConf.select(outline, key)
    if task is None or str(task).rpartition(":")[2] == preset.task.rpartition(":")[2]:
        return words
    if is_id(choice) and key not in typed_keys:
        return words  # the choice is a user's file that is named like an id
    if not chosen:  # a user's file has inherited the preset's name, but none of its tuned values
        return [*words, f"env.name='${{{key}}}'"]
    if any(word.startswith("env=") for word in words):
        warn_once(f"{key}={task} is not {choice}, so it trains as env={preset.family}.")
    return [f"env={preset.family}", *(word for word in words if not word.startswith("env="))]


# Errors, with a cause and a remedy.


def _check_files(tree: DictConfig, config_name: str, repository: IConfigRepository) -> None:
    choices = tree.hydra.runtime.choices
    if "env" not in choices:
        raise InputError(
            f"{config_name}.yaml does not inherit rlx's keys. Begin it with the line "
            "`defaults: [config, _self_]`."
        )
    for name in "env", "algo":
        if not OmegaConf.is_dict(tree.get(name)):
            raise InputError(
                f"{name} is a group of keys, and a YAML file gives it one value. Choose it "
                f"with {name}=NAME, or with `- override {name}: NAME` in the defaults list."
            )
    # Ignoring such a file would silently train with other values.
    if repository.config_exists(f"tuned/env/{choices.get('algorithm@algo')}/{choices.env}.yaml"):
        raise InputError(_TUNED_ENV_IS_GONE)


def _interpolated(interpolator: Interpolator, keys: list[str]) -> dict[str, Any]:
    try:
        return interpolator.values(keys)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} has no value. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise _plain_error(error) from None


def _plain_error(error: Exception) -> InputError:
    """Return the first lines of an error from Hydra or OmegaConf."""
    cause = error.__cause__ if isinstance(error, HydraException) else None
    lines = [*str(error).splitlines()[:3], *str(cause or "").splitlines()[:1]]
    return InputError("\n".join(line for line in lines if line and not line.startswith("See http")))


def _missing_option_error(error: MissingConfigException, loader: FileLoader) -> InputError:
    missing = str(error.missing_cfg_file)
    group, _, choice = missing.rpartition("/")
    folders = [source.path for source in loader.get_sources() if source.scheme() == "file"]
    for folder, suffix in itertools.product(folders, (".yml", ".YAML", ".yaml.txt")):
        if (path := Path(folder, missing + suffix)).is_file():
            return InputError(f"Hydra cannot find {path}. Rename it to {choice}.yaml.")
    if not error.options:
        return _plain_error(error)
    ids = tuned_ids() if group == "env" else []
    others = ", and any Gymnasium id, as Id-v0 or module:Id" if ids else ""
    return InputError(
        f"Unknown {group}={choice}.{suggest(choice, [*error.options, *ids])}\n"
        f"The choices are {', '.join(error.options)}{others}; --config-dir adds your own."
    )


def _hint_for_unknown_key(key: str, tree: DictConfig) -> str:
    """Return a sentence that says what to write instead. `tree` has the keys that do exist."""
    if key in _KEYS_ELSEWHERE:
        return f" Set {_KEYS_ELSEWHERE[key]}."
    tracker = re.match(r"logger\.(\w+)\.", key)
    if tracker and tracker[1] in TRACKERS and tracker[1] not in tree.logger:
        return f" Add logger={tracker[1]}."
    group, _, name = key.partition(".")
    registry: Any = {"algo": ALGORITHMS, "env": FAMILIES}.get(group, {})
    owners = [
        f"{group}={choice}"
        for choice, entry in registry.items()
        if name in defaults(entry.config) and getattr(entry, "is_choice", True)
    ]
    if owners:
        return f" It belongs to {', '.join(owners)}."
    values: Any = OmegaConf.to_container(tree)
    known = [other for other in flatten(values) if other.startswith("hydra.") == ("hydra." in key)]
    same_name = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
    return (
        suggest(key, [*known, "env", "algo", "hardware"])
        or (f" Did you mean {same_name[0]}?" if same_name else "")
        or " `rlx train --help` lists the keys."
    )


# The functions that `${...}` can call.


def _prepare_omegaconf() -> None:
    try:
        OmegaConf.create([os.getcwd()])  # Hydra puts this path into every config
    except OmegaConfBaseException:
        raise InputError(
            f"Hydra cannot work in {os.getcwd()}: it takes the ${{ in that path for the start of "
            "a key. Rename the folder, or run rlx from another."
        ) from None
    setup_globals()
    OmegaConf.register_new_resolver("rlx_tag", _random_tag, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("rlx.env", _read_reference, replace=True)


def _read_reference(name: str, digest: str) -> str:
    return str(revealed(f"${{rlx.env:{name},{digest}}}"))


def _random_tag() -> str:
    """Return four characters that keep apart the folders of runs that start in the same second."""
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(4))


def new_run_folder() -> Path:
    """Return a new folder of the form that `hydra.run.dir` has by default."""
    return Path(
        "outputs", time.strftime("%Y-%m-%d"), f"{time.strftime('%H-%M-%S')}-{_random_tag()}"
    )

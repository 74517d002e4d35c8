"""Resolving the words of a new run into its config.

A value comes from the last of these that sets it:

1. The key's default, in the schema.
2. The recipe: the tuned values for the algorithm and the task.
3. A YAML file: a preset such as env=pong, or a file of the user's.
4. A key=value word.

Hydra merges 1 and 3, once for each choice of groups. That decides the algorithm and the task, so
the recipe then fills in the keys that no file has set. The other words are applied last.

The general recipe also depends on the environment itself. So a command that trains calls
`Resolver.fit` next, with a function that can look at the environment.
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
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import yaml
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra._internal.config_repository import IConfigRepository
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rlx.config.algorithms import MaskablePPOConfig, RecurrentPPOConfig, is_policy_path
from rlx.config.changes import with_factory
from rlx.config.demos import VALUES_WITH_DEMOS
from rlx.config.environments import is_id
from rlx.config.general_recipe import Task, data_efficient_values, general_values, wants_copies
from rlx.config.hydra_errors import hint_for_unknown_key, missing_option_error, plain_error
from rlx.config.interpolation import Interpolator
from rlx.config.recipes import Recipe
from rlx.config.rules import MOST_JOBS, check_rules, warn_of_idle_keys
from rlx.config.schema import TASK_KEYS, Origin, TrainConfig, parse_config
from rlx.config.secrets import REFERENCE, concealed, revealed
from rlx.config.settings import defaults, flatten, merged
from rlx.config.sources import FileLoader, Layer, preset_of, set_hydra_globals, shipped_presets
from rlx.config.sweeps import SweepConfig
from rlx.config.words import FILE_FLAGS, Command, concealed_words, hydra_spelling, key_of
from rlx.errors import InputError
from rlx.system.console import warn_once
from rlx.system.user_code import digest

# Looks at a config's environment. The flag asks whether there may be many copies of it.
Inspect = Callable[[TrainConfig, bool], Task]

# The top-level keys that do not affect which recipe a run gets.
_PLAIN_KEYS = defaults(TrainConfig).keys() - {"recipe", "zoo"}
_CHOICE_OF_GROUP = re.compile(r"(env|algo|hardware|logger|hydra/\w+)=")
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
    recipe: Recipe
    is_algo_chosen: bool  # by a word or by a file of the user's
    factory: bytes | None = None  # the pickle of an environment that was given from Python

    @functools.cached_property
    def draft(self) -> TrainConfig:
        """The config with each value checked, but not the rules that involve several keys."""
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
        return with_factory(config, self.factory) if self.factory else config

    @functools.cached_property
    def config(self) -> TrainConfig:
        """The checked config. The first use raises an InputError if a value or a rule fails."""
        check_rules(self.draft)
        warn_of_idle_keys(self.draft)
        return self.draft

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


def resolve_one_run(arguments: Sequence[str], inspect: Inspect | None = None) -> Resolved:
    """Resolve the arguments of `rlx train` for a caller that cannot sweep or print.

    Without `inspect`, the values of the general recipe are left out.
    """
    command = Command.parse(concealed_words(arguments))
    if flag := next((flag for flag in command.flags if flag not in FILE_FLAGS), None):
        raise InputError(f"{flag} is for the command line. Use rlx.sweep, or rlx.train in a loop.")
    resolver = Resolver(command)
    for word in command.overrides:
        if len(resolver.choices(word)) != 1:
            raise InputError(f"{word} is several runs. Use rlx.sweep, or rlx.train in a loop.")
    return resolver.fit(resolver.resolve(command.overrides), inspect)


class Resolver:
    """Resolves words over the YAML files that a command names, or else over rlx's own.

    It reads the files once for each choice of groups. That keeps a sweep quick to plan, and a file
    that is edited meanwhile changes no job.

    `factory` is the pickle of an environment that was given from Python. Every config gets it.
    """

    def __init__(self, command: Command | None = None, factory: bytes | None = None) -> None:
        self.factory = factory
        command = command or Command.parse([])
        _prepare_omegaconf()
        self._file_flags = command.config_name, command.flags.get("--config-dir")
        self._loader = FileLoader(*self._file_flags)
        self._search_path = [
            word for word in command.overrides if key_of(word) == "hydra.searchpath"
        ]
        # Unlike the cache, these are pickled with a launcher's jobs, so those need no zoo= file
        # and no second look at an environment.
        self._recipe_values: dict[Recipe, dict[str, Any]] = {}
        self._tasks: dict[str, Task] = {}
        self._cache = _Cache()

    def resolve(self, words: Sequence[str], job_number: int | None = None) -> Resolved:
        """Resolve the words of one run, or of one job of a sweep."""
        words = [hydra_spelling(word) for word in words]
        if any(key_of(word).startswith("tuned/env") for word in words):
            raise InputError(_TUNED_ENV_IS_GONE)
        with self._explaining_errors(words):
            FileLoader.validate_sweep_overrides_legal(self._parse(words), RunMode.RUN, False)
            words = _without_replaced_preset(words, self._draft(words))
            recipe = _recipe_for(self._draft(words))
            tree, layers, origins = self._merge_files_and_recipe(words, recipe)
            origins |= dict.fromkeys(self._set_values(tree, words), Origin.USER)
        _suit_demonstrations(tree, origins)
        if origins.get("env.name") is not Origin.USER and not set(TASK_KEYS) & _keys_of(words):
            _name_after_users_file(tree, layers)
        hydra_words = [word for word in words if _is_for_hydra(word)]
        words = [word for word in words if not _is_for_hydra(word)]
        _describe_job(tree, self._parse(words), job_number)
        is_algo_chosen = any(word.startswith("algo=") for word in words) or any(
            layer.is_users and "algo" in layer.groups for layer in layers
        )
        return Resolved(tree, origins, words, hydra_words, recipe, is_algo_chosen, self.factory)

    def fit(self, resolved: Resolved, inspect: Inspect | None = None) -> Resolved:
        """Complete the recipe with all that depends on the environment itself.

        `inspect` is called once for each environment. Without it, only one that has been inspected
        before is fitted.
        """
        recipe, may_choose_algo = resolved.recipe, not resolved.is_algo_chosen
        if recipe.may_be_data_efficient:
            return _with_recipe_values(resolved, data_efficient_values(resolved.draft))
        # No task with an entry has masks of its own, but a wrapper may add them.
        may_have_masks = recipe.looks_at_task and bool(resolved.tree.env.get("wrappers"))
        may_use_masks = may_choose_algo or "use_masks" in resolved.tree.algo
        if not (recipe.is_general or (may_have_masks and may_use_masks)):
            return resolved
        draft = resolved.draft
        task = self._task(draft, recipe.is_general and wants_copies(draft), inspect)
        if task and may_choose_algo and _suits_maskable_ppo(draft, task):
            words = ["algo=maskable_ppo", *resolved.words, *resolved.hydra_words]
            number = OmegaConf.select(resolved.tree, "hydra.job.num")
            return self.fit(self.resolve(words, number), inspect)
        if not task:
            return resolved
        values = general_values(draft, task) if recipe.is_general else {}
        if _suits_recurrent_masks(draft, task):
            values["algo.use_masks"] = True
        return _with_recipe_values(resolved, values)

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

        This sets Hydra's global state, which that code needs. A library call must be inside
        `own_hydra_globals`.
        """
        set_hydra_globals()
        return _ResolvingLoader(self, *self._file_flags)

    def _task(self, config: TrainConfig, with_copies: bool, inspect: Inspect | None) -> Task | None:
        subclass = config.algo if config.algo._target_ else None
        key = digest(repr((vars(config.env), subclass, config.callbacks, config.init, with_copies)))
        if inspect and key not in self._tasks:
            self._tasks[key] = inspect(config, with_copies)
        return self._tasks.get(key)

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
        has_keys = isinstance(override.value(), dict)  # as in hardware={device:cpu}
        return _is_for_hydra(word) or (self.is_group(override.key_or_group) and not has_keys)

    def _merge_files(self, words: list[str]) -> tuple[DictConfig, list[Layer]]:
        """Return a new tree of the defaults and of the files that the words choose."""
        choices = tuple(filter(self._chooses_files, words))
        if choices not in self._cache.files:
            tree, layers = self._loader.compose(list(choices))
            _check_files(tree, self._loader.config_name, self._repository())
            # Unpickling is far quicker than a deepcopy. Plain pickle fails on Hydra's plugins.
            self._cache.files[choices] = cloudpickle.dumps((tree, layers))
        return pickle.loads(self._cache.files[choices])

    def _set_values(self, tree: DictConfig, words: list[str]) -> list[str]:
        """Apply the words that choose no files, and return the dotted keys that they set."""
        overrides = self._parse([word for word in words if not self._chooses_files(word)])
        FileLoader._apply_overrides_to_config(overrides, tree)
        values = [{override.key_or_group: override.value()} for override in overrides]
        return [key for value in values for key in flatten(value)]

    def _draft(self, words: list[str]) -> DictConfig:
        """Return a draft of the tree, from only the words that may decide the task and recipe."""
        words = [word for word in words if self._chooses_files(word) or _may_decide_recipe(word)]
        if tuple(words) not in self._cache.drafts:
            tree, _ = self._merge_files(words)
            self._set_values(tree, words)
            self._cache.drafts[tuple(words)] = tree
        return self._cache.drafts[tuple(words)]

    def _merge_files_and_recipe(
        self, words: list[str], recipe: Recipe
    ) -> tuple[DictConfig, list[Layer], dict[str, Origin]]:
        """Return the result of `_merge_files` with the recipe added, and who set which key."""
        if recipe not in self._recipe_values:
            self._recipe_values[recipe] = concealed(recipe.values())
        key = tuple(filter(self._chooses_files, words)), recipe
        if key not in self._cache.files_and_recipe:
            tree, layers = self._merge_files(words)
            origins = _add_recipe(tree, layers, self._recipe_values[recipe], recipe.origin)
            self._cache.files_and_recipe[key] = cloudpickle.dumps((tree, layers, origins))
        return pickle.loads(self._cache.files_and_recipe[key])

    @contextlib.contextmanager
    def _explaining_errors(self, words: list[str]) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            raise missing_option_error(error, self._loader) from None
        except (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
            if unknown := re.match(r"Could not override '([^']+)'", str(error)):
                with contextlib.suppress(HydraException):
                    tree, _ = self._merge_files(list(filter(_CHOICE_OF_GROUP.match, words)))
                    hint = hint_for_unknown_key(unknown[1], tree)
                    raise InputError(f"Unknown key {unknown[1]}.{hint}") from None
            raise plain_error(error) from None


class _Cache:
    """What a `Resolver` has worked out so far, under the words that each result depends on."""

    def __init__(self) -> None:
        self.repository: IConfigRepository | None = None
        self.is_group: dict[str, bool] = {}
        self.overrides: dict[str, Override] = {}
        self.files: dict[tuple[str, ...], bytes] = {}
        self.files_and_recipe: dict[tuple[tuple[str, ...], Recipe], bytes] = {}
        self.drafts: dict[tuple[str, ...], DictConfig] = {}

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
        tree = self._resolver.fit(self._resolver.resolve(overrides)).tree
        # A launcher pickles Hydra's keys with each job's result.
        variables = OmegaConf.to_container(tree.hydra.job.env_set)
        tree.hydra.job.env_set = concealed(variables, "hydra.job.env_set")
        return tree


def _is_for_hydra(word: str) -> bool:
    return key_of(word).startswith(("hydra.", "hydra/"))


def _keys_of(words: list[str]) -> set[str]:
    return {key_of(word) for word in words}


def _may_decide_recipe(word: str) -> bool:
    key = key_of(word)
    return key in TASK_KEYS or ("." not in key and key not in _PLAIN_KEYS)


def _name_after_users_file(tree: DictConfig, layers: list[Layer]) -> None:
    """If `env=` chose a file of the user's, name the environment after that file."""
    choice = tree.hydra.runtime.choices.env
    if any(layer.is_users and layer.path == f"env/{choice}" for layer in layers):
        tree.env.name = choice


def _describe_job(tree: DictConfig, overrides: list[Override], job_number: int | None) -> None:
    """Complete Hydra's keys about the job. Hydra has seen only the words that choose files."""
    job = tree.hydra.job
    tree.hydra.overrides.task = [override.input_line for override in overrides]
    job.override_dirname = get_overrides_dirname(overrides, **job.config.override_dirname)
    if job_number is not None:
        job.id = job.num = job_number


# The recipe.


def _recipe_for(draft: DictConfig) -> Recipe:
    """Return the recipe for the algorithm and the task that a tree has chosen."""
    choices, zoo_file = draft.hydra.runtime.choices, draft.get("zoo")
    env_keys: Any = OmegaConf.to_container(draft.env)
    return Recipe(
        name=str(draft.get("recipe")),
        algo=choices.get("algorithm@algo"),
        family=choices.get("family@env"),
        env_choice=str(choices.env),
        env_id=str(env_keys["id"]) if "id" in env_keys else _id_or_none(str(choices.env)),
        zoo_file=str(zoo_file) if zoo_file else None,
    )


def _id_or_none(choice: str) -> str | None:
    return choice if is_id(choice) else None


def _with_recipe_values(resolved: Resolved, values: dict[str, Any]) -> Resolved:
    for key, value in values.items():
        OmegaConf.update(resolved.tree, key, value, force_add=True)
    origins = resolved.origins | dict.fromkeys(values, Origin.RECIPE)
    return dataclasses.replace(resolved, origins=origins)


def _suit_demonstrations(tree: DictConfig, origins: dict[str, Origin]) -> None:
    """Give a run with `demos.source` the values that it needs, unless the user has set them."""
    if not OmegaConf.select(tree, "demos.source", throw_on_resolution_failure=False):
        return
    values = dict(VALUES_WITH_DEMOS)
    if tree.algo.get("noisy"):  # Noisy layers explore without any epsilon.
        del values["algo.exploration_initial_eps"]
    for key, value in values.items():
        if key.removeprefix("algo.") in tree.algo and origins.get(key) is not Origin.USER:
            OmegaConf.update(tree, key, value)
            origins[key] = Origin.RECIPE


def _suits_maskable_ppo(config: TrainConfig, task: Task) -> bool:
    """Return whether the task has masks, and the user's `algo` keys mean the same with them."""
    own_keys = {key.partition(".")[0] for key in config.algo.user_keys or []}
    shared_keys = defaults(MaskablePPOConfig).keys() - {"_target_", "rollout_buffer_class"}
    has_own_policy = is_policy_path(config.algo.policy)
    return task.has_masks and not (task.is_continuous or has_own_policy or own_keys - shared_keys)


def _suits_recurrent_masks(config: TrainConfig, task: Task) -> bool:
    """Return whether recurrent PPO is to use the task's masks. User code may do its own masking."""
    algo = config.algo
    is_stock = isinstance(algo, RecurrentPPOConfig) and not algo._target_
    is_unset = config.origin("algo.use_masks") is Origin.DEFAULT
    return is_stock and is_unset and task.has_masks and not task.is_continuous


def _add_recipe(
    tree: DictConfig, layers: list[Layer], values: dict[str, Any], origin: Origin
) -> dict[str, Origin]:
    """Give a recipe's values to the keys that no file has set. Return who has set which key."""
    # In a merge, ??? leaves the earlier value in place.
    last_layer = {
        key: layer for layer in layers for key, value in layer.values.items() if value != MISSING
    }
    set_by_files = [
        key
        for key, layer in last_layer.items()
        if not layer.holds_defaults and layer.values[key] != {}
    ]
    values = _without_keys(_with_replaceable_net_arch(values), set_by_files)
    with open_dict(tree):
        tree.merge_with(values)
    # A file that only inherits leaves an empty `env` or `algo`, which sets nothing.
    set_by_user = {key for key, layer in last_layer.items() if layer.is_users} - {"env", "algo"}
    return dict.fromkeys(flatten(values), origin) | dict.fromkeys(set_by_user, Origin.USER)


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
    """Wrap `net_arch` in `${oc.create:}`, so that a word can replace a list by a dict."""
    options = values.get("algo", {}).get("policy_kwargs")
    if not isinstance(options, dict) or not isinstance(options.get("net_arch"), list | dict):
        return values
    layers = json.dumps(options["net_arch"]).replace('"', "")
    return merged(values, {"algo": {"policy_kwargs": {"net_arch": f"${{oc.create:{layers}}}"}}})


def _without_replaced_preset(words: list[str], draft: DictConfig) -> list[str]:
    """Drop a preset whose task the words replace, as `env=hopper env.id=Ant-v5` does.

    Otherwise Ant would train under Hopper's name, and with Hopper's tuned values.
    """
    choice, typed_keys = str(draft.hydra.runtime.choices.env), _keys_of(words)
    chosen = preset_of(choice)
    inherited = shipped_presets().get(OmegaConf.select(draft, "env.name"))
    preset = chosen or (None if "env.name" in typed_keys else inherited)
    if preset is None:
        return words
    key = f"env.{preset.task_key}"
    task = OmegaConf.select(draft, key)
    if task is None or str(task).rpartition(":")[2] == preset.task.rpartition(":")[2]:
        return words
    if is_id(choice) and key not in typed_keys:
        return words  # the choice is a user's file that is named like an id
    if not chosen:  # a user's file has inherited the preset's name, but none of its tuned values
        return [*words, f"env.name='${{{key}}}'"]
    others = [word for word in words if not re.match(r"env=(?!\{)", word)]
    if others != words:
        warn_once(f"{key}={task} is not {choice}, so it trains as env={preset.family}.")
    return [f"env={preset.family}", *others]


# Checks.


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
        raise plain_error(error) from None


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

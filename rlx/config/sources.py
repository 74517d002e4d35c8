"""What Hydra composes a config from, and in which order it looks for a name such as algo/ppo.

1. The files in conf/.
2. The choices of `env=` and `algo=`, which are generated from the registries.
3. The user's folders and packages.
4. The other generated options, which a user's file may replace: the defaults of the schema, the
   trackers, and every Gymnasium id.

`FileLoader` keeps all of this to itself, so rlx can compose inside a program that uses Hydra too.
Hydra's public API has only global state, and does not tell which file set a value. So this module
extends classes that are private to Hydra, and pyproject.toml pins Hydra 1.3.
"""

import contextlib
import copy
import functools
import importlib.resources
import itertools
import os
import re
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.core_plugins.importlib_resources_config_source import (
    ImportlibResourcesConfigSource,
)
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader

from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import FAMILIES, env_keys, is_id
from rlx.config.optuna_sweeper import SWEEPER_PLACEHOLDERS
from rlx.config.schema import SECTIONS, TENSORBOARD, TRACKERS, TrainConfig, traits_of
from rlx.config.settings import defaults, flatten
from rlx.config.sweeps import SweepConfig
from rlx.errors import InputError
from rlx.system.files import decode_text

# The `provider` of rlx's own sources. Hydra calls the folder of the primary config "main".
_SHIPPED, _GENERATED = "main", "rlx"
_YAML_INTEGER, _YAML_FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"

# The contents of generated options by path. The key "_package_" stands for `# @package`.
Options = dict[str, dict[str, Any]]


class Layer(NamedTuple):
    """A file or a generated option that Hydra has merged into a config."""

    path: str
    is_users: bool
    values: dict[str, Any]  # under dotted keys
    groups: list[str]  # those in which its defaults list makes a choice

    @property
    def holds_defaults(self) -> bool:
        """Whether it has the schema's defaults, which a recipe may replace."""
        return not self.is_users and self.path.startswith(("schema", "family/", "algorithm/"))


class FileLoader(ConfigLoaderImpl):
    """Hydra's config loader over rlx's sources. It also notes which layers it merges."""

    def __init__(self, config_name: str, config_dir: str | None) -> None:
        search_path = create_config_search_path("pkg://rlx.conf")
        if config_dir is not None:
            if not os.path.isdir(config_dir):
                raise InputError(f"--config-dir {config_dir} is not a folder. Check the path.")
            folder = f"file://{os.path.abspath(config_dir)}"
            search_path.prepend("command-line", folder, SearchPathQuery(provider="schema"))
        self.config_name = config_name
        self.config_search_path = search_path
        self.repository = _Repository(search_path)
        self._layers: list[Layer] | None = None

    def compose(self, words: list[str]) -> tuple[DictConfig, list[Layer]]:
        """Merge the files that some words choose. Return the result, and its layers in order."""
        self._layers = layers = list[Layer]()
        try:
            with own_hydra_globals():
                tree = self._load_configuration_impl(self.config_name, words, RunMode.RUN, False)
        finally:
            self._layers = None
        return tree, layers

    def repository_under(self, words: list[str]) -> IConfigRepository:
        """Return the sources, with those that `hydra.searchpath` adds in the words or a file."""
        with own_hydra_globals():
            return self._parse_overrides_and_create_caching_repo(self.config_name, words)[1]

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        loaded, path = super()._load_single_config(default, repo), str(default.config_path)
        if self._layers is not None and not path.startswith("hydra/"):
            contents: Any = OmegaConf.to_container(loaded.config)
            is_users = loaded.provider not in (_SHIPPED, _GENERATED)
            items = loaded.defaults_list or []
            choices = [item for item in items if isinstance(item, GroupDefault)]
            groups = [str(choice.group).strip("/") for choice in choices]
            self._layers.append(Layer(path, is_users, flatten(contents), groups))
        return loaded


def set_hydra_globals() -> None:
    """Set the two singletons that Hydra reads as it composes a config or runs a job."""
    version.setbase("1.3")
    JobRuntime().set("name", "train")


@contextlib.contextmanager
def own_hydra_globals(*more: type) -> Iterator[None]:
    """Set Hydra's singletons for a block, and then give the calling program its own back.

    `more` are the classes of other singletons that the block changes.
    """
    instances, classes = Singleton._instances, (version.VersionBase, JobRuntime, *more)
    before: dict[type, Any] = {cls: instances.pop(cls) for cls in classes if cls in instances}
    try:
        set_hydra_globals()
        yield
    finally:
        for cls in classes:
            instances.pop(cls, None)
        instances.update(before)


class _Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        hydras, shipped, *users, config_store = self.sources
        for index, source in enumerate(users):
            if reader := {"file": _UserFolder, "pkg": _UserPackage}.get(source.scheme()):
                users[index] = reader(source.provider, source.full_path())
        choices, others = _GeneratedSource(_registry_choices()), _SourceWithIds(_other_options())
        self.sources = [hydras, shipped, choices, *users, others, config_store]

    def load_config(self, config_path: str) -> ConfigResult | None:
        loaded = super().load_config(config_path)
        if loaded and loaded.provider in (_SHIPPED, _GENERATED):
            # Otherwise Hydra merges in whatever another program has stored under the same name.
            loaded.is_schema_source = True
        return loaded

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Repository":
        # Hydra copies the repository for each composition, but changes only its list of sources.
        return copy.copy(self)


# Generated options.


def _registry_choices() -> Options:
    """Return the options of `algo=` and `env=`. Each selects its defaults in conf/config.yaml."""
    options: Options = {}
    for name, algorithm in ALGORITHMS.items():
        for choice in name, *algorithm.aliases:
            options[f"algo/{choice}"] = {"defaults": [{"override /algorithm@_here_": name}]}
    for name, family in FAMILIES.items():
        if family.is_choice:
            options[f"env/{name}"] = {"defaults": [{"override /family@_here_": name}]}
    return options


def _other_options() -> Options:
    """Return the options that hold the defaults of the schema, and those of `logger=`."""
    sections = {name: defaults(cls) for name, cls in SECTIONS.items()}
    top_level = defaults(TrainConfig) | defaults(SweepConfig)
    options: Options = {"schema": {"env": {}, "algo": {}} | top_level | sections}
    for name, family in FAMILIES.items():
        keys = {"family": name} | defaults(family.config)
        for key in [key for key in keys if traits_of(f"env.{key}").names_task]:
            keys["name"] = f"${{oc.select:.{key},''}}"  # so that a folder can use ${env.name}
        options[f"family/{name}"] = keys
    for name, algorithm in ALGORITHMS.items():
        options[f"algorithm/{name}"] = {"name": name} | defaults(algorithm.config)
    for name, tracker in TRACKERS.items():
        options[f"logger/{name}"] = {name: defaults(tracker.config)}
    return options | {"algorithm/unknown": {}, f"logger/{TENSORBOARD}": {}} | SWEEPER_PLACEHOLDERS


class _GeneratedSource(ConfigSource):
    """Offers Hydra options that are in no file."""

    def __init__(self, options: Options) -> None:
        super().__init__(_GENERATED, "rlx://")
        self._options = options

    @staticmethod
    def scheme() -> str:
        return "rlx"

    def contents(self, path: str) -> dict[str, Any] | None:
        """Return the contents of the option at a path, or None if there is no such option."""
        return self._options.get(path)

    def load_config(self, config_path: str) -> ConfigResult:
        contents = dict(self.contents(config_path.removesuffix(".yaml")) or {})
        header = {"package": contents.pop("_package_", None)}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(contents), header)

    def is_config(self, config_path: str) -> bool:
        return self.contents(config_path.removesuffix(".yaml")) is not None

    def is_group(self, config_path: str) -> bool:
        return any(path.startswith(f"{config_path}/") for path in self._options)

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter is ObjectType.GROUP:
            return []
        paths = (path.rpartition("/") for path in self._options)
        return sorted(name for group, _, name in paths if group == config_path)


class _SourceWithIds(_GeneratedSource):
    """Also offers every Gymnasium id as an option of `env=`."""

    def contents(self, path: str) -> dict[str, Any] | None:
        group, _, choice = path.partition("/")
        if group != "env" or not is_id(choice):
            return super().contents(path)
        family, keys = env_keys(choice)
        return {"_package_": "_global_", "defaults": [f"/env/{family}", "_self_"], "env": keys}


class Preset(NamedTuple):
    """A choice of `env=` that stands for one task, such as hopper or Hopper-v5."""

    family: str
    task_key: str  # "id" or "game"
    task: str


def preset_of(choice: str) -> Preset | None:
    """Return the task that a choice of `env=` stands for. A family or a user's file has none."""
    if not is_id(choice):
        return shipped_presets().get(choice)
    return _preset(*env_keys(choice))


@functools.cache
def shipped_presets() -> dict[str, Preset]:
    """Return the presets in conf/env, by name."""
    presets = {}
    for file in importlib.resources.files("rlx.conf").joinpath("env").iterdir():
        keys = yaml.safe_load(file.read_bytes()) if file.name.endswith(".yaml") else {}
        if preset := _preset(keys.get("defaults", ["gym"])[0], keys):
            presets[keys["name"]] = preset
    return presets


def _preset(family: str, keys: dict[str, Any]) -> Preset | None:
    task_key = next((key for key in keys if traits_of(f"env.{key}").names_task), None)
    return Preset(family, task_key, keys[task_key]) if task_key else None


# The user's YAML files.


class _UserFolder(FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        return _load_users_file(self, Path(self.path), config_path)


class _UserPackage(ImportlibResourcesConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        return _load_users_file(self, importlib.resources.files(self.path), config_path)


def _load_users_file(source: ConfigSource, root: Traversable, config_path: str) -> ConfigResult:
    """Load a file for Hydra by the rules of `read_yaml`."""
    path = root / source._normalize_file_name(config_path)
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    contents = _parse_yaml(text, path)
    if not isinstance(contents, dict | list | None):
        raise InputError(f"{path} has no keys. Write a line for each, as `key: value`.")
    # Hydra would miss `# @package` after a comment or a `---`.
    top = itertools.takewhile(re.compile(r"\s*(#|---|$)").match, text.splitlines())
    header = "\n".join(line for line in top if re.match(r"\s*#\s*@package", line))
    config = OmegaConf.create({} if contents is None else contents)
    return ConfigResult(
        source.provider, source.full_path(), config, source._get_header_dict(header)
    )


def read_yaml(path: Path) -> Any:
    """Read a user's YAML file. As in OmegaConf, 1e-3 is a number and a key may stand only once."""
    return _parse_yaml(decode_text(path.read_bytes()), path)


def _parse_yaml(text: str, path: Traversable) -> Any:
    loader = get_yaml_loader()  # a new class each time, so changing it affects no one else
    loader.add_constructor(_YAML_INTEGER, _construct_number)
    loader.add_constructor(_YAML_FLOAT, _construct_number)
    loader.add_implicit_resolver(_YAML_FLOAT, re.compile(r"[-+]\.\d+$"), list("-+"))
    # Text that is copied from a web page has no-break spaces. Those after a quote are left alone.
    text = re.sub(r'(?m)^[^"\'\n]+', lambda start: start[0].replace("\xa0", " "), text)
    try:
        return yaml.load(text, loader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{line} is not valid YAML: {problem}. Write `key: value` with a space after the "
            "colon, and indent with spaces."
        ) from None


def _construct_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float | str:
    """Keep 12:00:00 and 010 as text, as the command line does. YAML 1.1 reads base 60 and 8."""
    if ":" in node.value or re.fullmatch(r"[-+]?0[\d_]+", node.value):
        return str(node.value)
    is_whole = node.tag == _YAML_INTEGER
    return loader.construct_yaml_int(node) if is_whole else loader.construct_yaml_float(node)

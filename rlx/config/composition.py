"""Between Hydra and the schema: its defaults going in, a checked TrainConfig coming out."""

import contextlib
import copy
import functools
import itertools
import os
import pickle
import re
import secrets
import string
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from rlx.config.algorithms import ALGORITHM_CONFIGS
from rlx.config.environments import FAMILY_CONFIGS, TASK_KEYS
from rlx.config.hydra_errors import explain
from rlx.config.limits import MOST_JOBS
from rlx.config.overrides import as_word, key_of, parse_value
from rlx.config.presets import offer_id, offer_tuned_values, without_other_tasks_preset
from rlx.config.provenance import note_files, note_overrides, noting_files, user_keys
from rlx.config.resolving import Resolver
from rlx.config.rules import check_rules, warn_of_idle_keys
from rlx.config.schema import SECTIONS, TrainConfig, parse_config
from rlx.config.secrets import concealed, revealed
from rlx.config.suites import is_id
from rlx.config.sweeps import SAMPLERS, SweepConfig, SweeperConfig
from rlx.config.trackers import TENSORBOARD, TRACKERS
from rlx.config.validation import defaults
from rlx.config.yaml_files import reading_users_files
from rlx.errors import InputError

CONFIG_MODULE = "rlx.conf"
CONFIG_NAME = "config"
VERSION_BASE = "1.3"

# These hold whatever the user's classes take, so a new key in them needs no "+".
_FREE_FORM_KEY = re.compile(
    r"((env|eval)\.kwargs|algo\.(\w+_)?kwargs|hardware\.sbatch)(\.[\w.-]+)?=|callbacks(\.[\w.-]+=|=\{)"
)
_NAME = r"([\w./:-]|[^\x00-\x7f])+"


def _register_schema() -> None:
    """Offer the schema's defaults to Hydra, so that they are written in one place only."""
    store = ConfigStore.instance()
    sections = {name: defaults(cls) for name, cls in SECTIONS.items()}
    keys = defaults(TrainConfig) | defaults(SweepConfig)
    store.store("schema", {"env": {}, "algo": {}} | keys | sections)
    for name, family in FAMILY_CONFIGS.items():
        # A search's study is named after the environment, so the name must not be empty.
        task = next(key for key in TASK_KEYS if key[4:] in defaults(family))
        keys = defaults(family) | {"name": f"${{oc.select:.{task[4:]},''}}"}
        store.store(name, {"family": name} | keys, group="family")
    for name, algo in ALGORITHM_CONFIGS.items():
        store.store(name, {"name": name} | defaults(algo), group="algorithm")
    store.store("unknown", {}, group="algorithm")
    for name, tracker in TRACKERS.items():
        store.store(name, {name: defaults(tracker.config)}, group="logger")
    store.store(TENSORBOARD, {}, group="logger")
    Plugins.instance()  # Hydra's Optuna plugin, if it is installed, stores the same names
    sweeper = defaults(SweeperConfig) | {"defaults": ["_self_", {"sampler": "tpe"}]}
    store.store("optuna", sweeper, group="hydra/sweeper")
    for name, sampler in SAMPLERS.items():
        store.store(name, sampler, group="hydra/sweeper/sampler")


@contextlib.contextmanager
def composing(config_name: str, config_dir: str | None) -> Iterator["Composer"]:
    """Compose as Hydra is about to, but before it has made any folder."""
    try:
        OmegaConf.create([os.getcwd()])
    except OmegaConfBaseException:
        raise InputError(
            f"Hydra cannot work in {os.getcwd()}: it takes the ${{ in that path for the start of "
            "a key. Rename the folder, or run rlx from another."
        ) from None
    _register_schema()
    OmegaConf.register_new_resolver("rlx_tag", _tag, use_cache=True, replace=True)
    OmegaConf.register_new_resolver("rlx.env", _checked_variable, replace=True)
    with (
        reading_users_files(),
        sharing_config_store(),
        _searching(config_dir) if config_dir is not None else contextlib.nullcontext(),
        hydra.initialize_config_module(CONFIG_MODULE, version_base=VERSION_BASE),
    ):
        yield Composer(config_name)


@contextlib.contextmanager
def sharing_config_store() -> Iterator[None]:
    """Spare Hydra a copy of all stored schemas at each composition, which is a third of its time.

    Composing only reads the store, and the store copies each schema that is read.
    """
    store = ConfigStore.instance()
    vars(store)["__deepcopy__"] = lambda memo: store
    try:
        yield
    finally:
        vars(store).pop("__deepcopy__", None)


@contextlib.contextmanager
def hydra_set_aside() -> Iterator[None]:
    """Compose beside a program that uses Hydra itself, and leave Hydra as that program had it."""
    store, instances = ConfigStore.instance(), Singleton._instances
    stored, own = store.repo, (GlobalHydra, VersionBase, JobRuntime)
    before: dict[type, Any] = {cls: instances.pop(cls) for cls in own if cls in instances}
    Plugins.instance()  # finding the plugins stores their configurations, once and for all
    store.repo = copy.deepcopy(stored)
    try:
        yield
    finally:
        store.repo = stored
        for cls in own:
            instances.pop(cls, None)
        instances.update(before)


def write_hydra_record(composed: DictConfig, folder: Path) -> None:
    """Write the .hydra/ that Hydra leaves in the folder of a run that it starts itself."""
    if composed.hydra.output_subdir is None:
        return
    record = folder / composed.hydra.output_subdir
    record.mkdir(parents=True, exist_ok=True)
    task = storable(composed)
    OmegaConf.save({"hydra": task.pop("hydra")}, record / "hydra.yaml")
    OmegaConf.save(task, record / "config.yaml")
    OmegaConf.save(composed.hydra.overrides.task, record / "overrides.yaml")


def storable(composed: DictConfig) -> dict[str, Any]:
    """A configuration as it was written, for Hydra's records, but without its secrets."""
    values: Any = OmegaConf.to_container(composed, enum_to_str=True)
    job = values["hydra"]["job"]
    job["env_set"] |= {name: f"${{oc.env:{name}}}" for name in job["env_copy"]}
    return concealed(values, hold=False)


def has_written_secrets(composed: DictConfig) -> bool:
    """Whether Hydra's own records of a configuration would hold a secret."""
    return storable(composed) != OmegaConf.to_container(composed, enum_to_str=True)


def _checked_variable(name: str, digest: str) -> str:
    return str(revealed(f"${{rlx.env:{name},{digest}}}"))


class Composer:
    """Composes configurations from overrides, with readable errors."""

    def __init__(self, config_name: str) -> None:
        self._config_name = config_name
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        self._parsed = functools.cache(lambda override: parser.parse_overrides([override])[0])
        self._outlines: dict[tuple[str, ...], DictConfig] = {}
        self._bases: dict[tuple[str, ...], bytes] = {}
        self._groups: dict[str, bool] = {}

    def compose(self, overrides: list[str]) -> DictConfig:
        """The configuration under some overrides, with Hydra's own keys."""
        with self._explaining(overrides):
            overrides = without_other_tasks_preset(self._outline(overrides), overrides)
            offer_tuned_values(self._outline(overrides))
            with noting_files() as files:
                composed = self._compose(overrides)
            note_files(composed, files)
            note_overrides(composed, map(self._parsed, overrides))
            _name_after_users_file(composed, [path for path, is_users, _ in files if is_users])
            return composed

    def compose_job(self, overrides: list[str], number: int) -> DictConfig:
        """As `compose`, for one of many jobs: files are read once for each choice of groups.

        That is far quicker, and a file that is edited meanwhile changes no job.
        """
        with self._explaining(overrides):
            overrides = without_other_tasks_preset(self._outline(overrides), overrides)
            base = tuple(filter(self.chooses_files, overrides))
            if base not in self._bases:
                self._bases[base] = pickle.dumps(self.compose(list(base)))
            composed: DictConfig = pickle.loads(self._bases[base])
            own = [each for each in overrides if not key_of(each).startswith(("hydra.", "hydra/"))]
            task = list(map(self._parsed, own))
            values = [each for each in task if each.input_line not in base]
            ConfigLoaderImpl._apply_overrides_to_config(values, composed)
            note_overrides(composed, values)
        job = composed.hydra.job
        composed.hydra.overrides.task, job.id, job.num = own, number, number
        job.override_dirname = get_overrides_dirname(task, **job.config.override_dirname)
        return composed

    def chooses_files(self, override: str) -> bool:
        """Whether an override has a say in which files and tuned values are composed."""
        key = key_of(override)
        if key in (*TASK_KEYS, "env.name", "zoo") or key.startswith("hydra") or "@" in key:
            return True
        return self.is_group(key)

    def is_group(self, key: str) -> bool:
        """Whether a key is the name of a config group."""
        if key not in self._groups:
            self._groups[key] = bool(GlobalHydra.instance().config_loader().get_group_options(key))
        return self._groups[key]

    @contextlib.contextmanager
    def _explaining(self, overrides: list[str]) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, ValueError, yaml.YAMLError) as error:
            raise explain(error, self._known_keys(overrides)) from None

    def _outline(self, overrides: list[str]) -> DictConfig:
        """The configuration under only the overrides that decide which tuned values it gets."""
        plain = defaults(TrainConfig).keys() - {"zoo"}
        deciding = tuple(
            each
            for each in overrides
            if (key := key_of(each)) in (*TASK_KEYS, "hydra.searchpath")
            or not ("." in key or key in plain)
        )
        if deciding not in self._outlines:
            self._outlines[deciding] = self._compose(list(deciding))
        return self._outlines[deciding]

    def _compose(self, overrides: list[str]) -> DictConfig:
        try:
            composed = hydra.compose(self._config_name, overrides, return_hydra_config=True)
        except MissingConfigException as error:
            group, _, choice = str(error.missing_cfg_file).partition("/")
            if group != "env" or not is_id(choice):
                _refuse_other_extension(str(error.missing_cfg_file))
                raise
            offer_id(choice)
            composed = hydra.compose(self._config_name, overrides, return_hydra_config=True)
        if "env" not in composed.hydra.runtime.choices:
            raise InputError(
                f"{self._config_name}.yaml does not inherit rlx's keys. Begin it with the line "
                "`defaults: [config, _self_]`."
            )
        for name in "env", "algo":
            if not OmegaConf.is_dict(composed.get(name)):
                raise InputError(
                    f"{name} is a group of keys, and a YAML file gives it one value. Choose it "
                    f"with {name}=NAME, or with `- override {name}: NAME` in the defaults list."
                )
        return composed

    def choices(self, override: str, *, intervals: bool = True) -> list[str]:
        """The overrides that a sweep stands for; for a tuner's interval, its two ends."""
        try:
            parsed = self._parsed(override)
            if not parsed.is_sweep_override():
                return [override]
            sweep: Any = parsed.value()
            ends = parsed.is_interval_sweep()
            if ends and not intervals:
                raise InputError(f"{override} is for rlx tune. A sweep takes a list of values.")
            every = [sweep.start, sweep.end] if ends else parsed.sweep_string_iterator()
            values = list(itertools.islice(every, MOST_JOBS + 1))
        except HydraException as error:
            raise InputError(
                f"Cannot read {override}: {str(error).splitlines()[0]}\n"
                "Keys are written key=value; quote a value that has spaces or commas in it."
            ) from None
        if len(values) > MOST_JOBS:
            raise InputError(f"{override} is more than the limit of {MOST_JOBS:,} jobs. Split it.")
        if parsed.is_hydra_override() or parsed.key_or_group == "parallel":
            raise InputError(f"{override}: all jobs share this key. Give it one value.")
        return [f"{parsed.get_key_element()}={value}" for value in values]

    def _known_keys(self, overrides: list[str]) -> DictConfig | None:
        groups = [
            each for each in overrides if re.match(r"(env|algo|hardware|logger|hydra/\w+)=", each)
        ]
        with contextlib.suppress(Exception):
            return hydra.compose(self._config_name, groups, return_hydra_config=True)
        return None


def _refuse_other_extension(missing: str) -> None:
    """Hydra reads only NAME.yaml, and would say that there is no such choice."""
    sources = GlobalHydra.instance().config_loader().get_sources()
    for folder in (source.path for source in sources if source.scheme() == "file"):
        for path in (Path(folder, missing + suffix) for suffix in (".yml", ".YAML", ".yaml.txt")):
            if path.is_file():
                raise InputError(
                    f"Hydra cannot find {path}. Rename it to {Path(missing).name}.yaml."
                )


def _name_after_users_file(composed: DictConfig, users_files: list[str]) -> None:
    """An environment's YAML file that has no `name:` goes by the name that the user gave it."""
    choice = composed.hydra.runtime.choices.get("env")
    typed = map(key_of, typed_words(composed.hydra.overrides.task))
    is_named = "env.name" in user_keys(composed) or not set(TASK_KEYS).isdisjoint(typed)
    if f"env/{choice}" in users_files and not is_named:
        composed.env.name = choice


def typed_words(overrides: Any) -> list[str]:
    """One of the lists in `hydra.overrides`, with its interpolations as they were typed."""
    words: Any = OmegaConf.to_container(overrides)
    return list(words)


def new_run_folder() -> Path:
    """The folder that `hydra.run.dir` names by default."""
    return Path("outputs", time.strftime("%Y-%m-%d"), f"{time.strftime('%H-%M-%S')}-{_tag()}")


def _tag() -> str:
    """Keeps apart the folders of runs that start in the same second."""
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(4))


@contextlib.contextmanager
def _searching(config_dir: str) -> Iterator[None]:
    if not os.path.isdir(config_dir):
        raise InputError(f"--config-dir {config_dir} is not a folder. Check the path.")

    class UsersFolder(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            search_path.append("command-line", f"file://{os.path.abspath(config_dir)}")

    plugins = Plugins.instance()
    plugins.register(UsersFolder)
    try:
        yield
    finally:
        plugins.plugin_type_to_subclass_list[SearchPathPlugin].remove(UsersFolder)


def lenient(override: str) -> str:
    """Spell an override as Hydra needs it, where what the user means is plain."""
    if _FREE_FORM_KEY.match(override.lstrip("+")):
        override = f"++{override.lstrip('+')}"
    elif override.startswith("callbacks="):
        override = f"+{override}"  # a config group of the user's
    elif override.startswith("+algo._target_="):
        override = override[1:]
    key, equals, value = override.partition("=")
    if not equals or not value or value[0] in "[{'\"":
        return override
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        # Hydra's grammar has only ASCII letters, and Zürich,Bern is two values all the same.
        if re.fullmatch(rf"{_NAME}(,{_NAME})+", value):
            choices = (as_word(parse_value("key", each)) for each in value.split(","))
            return f"{key}={','.join(choices)}"
        if not re.match(r"\w+\(", value):
            return "{}='{}'".format(key, value.replace("'", "\\'"))
    return override


def to_train_config(composed: DictConfig) -> TrainConfig:
    """Resolve and check what Hydra has composed."""
    keys = [str(key) for key in composed if key not in ("hydra", *defaults(SweepConfig))]
    resolver = Resolver(composed)
    try:
        values = resolver.values(keys) | {"from_seed": resolver.from_seed}
    except MissingMandatoryValue as error:
        key = error.full_key
        raise InputError(f"{key} has no value. Add {key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise explain(error, None) from None
    if isinstance(values.get("algo"), dict):
        own = [key.removeprefix("algo.") for key in user_keys(composed) if key.startswith("algo.")]
        label = composed.hydra.runtime.choices.get("algo") or values["algo"].get("label")
        values["algo"] |= {"label": label, "user_keys": own}
    try:
        config = parse_config(values)
    except InputError as error:
        if not values.get("zoo"):
            raise
        raise InputError(
            f"{error}\nIf that comes from zoo={values['zoo']}, mend it there, or name the algo= "
            "that the file is for."
        ) from None
    check_rules(config)
    warn_of_idle_keys(config)
    return config

"""The one loader of saved policies, for evaluation, video, export, `init=` and the Python API.

    saved = find_policy([Path("outputs/run")], "best", ["env.kwargs.gravity=5"])
    policy = saved.load()

Finding a run's policy is quick. torch is imported only when the policy is loaded.
"""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rlx.config import resolve
from rlx.config.changes import changed_config
from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.config.settings import Count, merged
from rlx.config.words import parse_words
from rlx.errors import InputError
from rlx.policies.files import PolicyFiles, choose_policy_folder
from rlx.runs.folder import PolicyFolder, RunFolder, is_checkpoint, one_run, run_of_checkpoint
from rlx.runs.history import current_sources
from rlx.runs.run import Run
from rlx.system.children import kill_descendants_on_exit
from rlx.system.console import short_path
from rlx.system.user_code import add_to_module_path

if TYPE_CHECKING:
    from rlx.algorithms.policy import Policy
    from rlx.envs.wrapper_functions import Conversion

CheckpointChoice = Literal["latest", "best"] | Count
CHECKPOINT_HELP = "latest, best (by evaluation), or a checkpoint's step."

# A `key=value` that says which environment a policy acts in, or how to rebuild a plain model.
_POLICY_OVERRIDE = re.compile(
    r"\+{0,2}((env|eval\.kwargs|algo\.policy_kwargs)(\.[\w.-]+)?"
    r"|eval\.n_envs|recipe|zoo|algo|algo\.policy|vecnormalize)="
)
_ARCHIVE_ONLY_KEY = re.compile(r"env$|algo|recipe|zoo|vecnormalize")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedPolicy:
    """A policy on disk, and the settings under which it is scored, recorded or exported.

    Attributes:
        working_dir: Where the user's modules are imported from.
        run: The run that the files lie in, if there is one.
        has_new_env: Whether the user has named the environment, which may differ from training's.
    """

    files: PolicyFiles
    config: TrainConfig
    working_dir: str
    run: Run | None = None
    has_new_env: bool = False

    @classmethod
    def from_run(cls, paths: list[Path], checkpoint: str | int) -> "SavedPolicy":
        """Return the policy that `checkpoint` picks from a run, or that in a checkpoint."""
        if len(paths) == 1 and is_checkpoint(paths[0]):
            parent, name = run_of_checkpoint(paths[0]), paths[0].resolve().name
            if parent and parent.exists() and name.isdecimal():
                return cls.from_run([parent.path], int(name))
            # A checkpoint that was copied out of its run has a run.json of its own.
            copy = Run.open(paths[0])
            return dataclasses.replace(cls.in_folder(copy, copy), run=None)
        run = Run.open(one_run(paths).path)
        return cls.in_folder(run, choose_policy_folder(run, checkpoint))

    @classmethod
    def in_folder(cls, run: Run, folder: PolicyFolder) -> "SavedPolicy":
        """Return the policy that a run has saved in a folder."""
        files = dataclasses.replace(PolicyFiles.in_folder(folder), source=run)
        return cls(files, run.config, run.record.working_dir, run)

    @classmethod
    def from_archive(cls, files: PolicyFiles, config: TrainConfig) -> "SavedPolicy":
        """Return the policy in a model.zip, to act in the environment of `config`."""
        from rlx.envs.adaptation import RECIPE_ATTRIBUTE
        from rlx.envs.quick_check import with_batched_key
        from rlx.runs.archive import read_attributes

        if isinstance(config.env, GymConfig):
            # Adapt the spaces exactly as training did. Plain SB3 did not adapt them at all.
            recipe = read_attributes(files.model).get(RECIPE_ATTRIBUTE, {})
            as_trained = {"adapt": bool(recipe), "adapt_images": recipe.get("images", False)}
            config = dataclasses.replace(config, env=dataclasses.replace(config.env, **as_trained))
            config = with_batched_key(config)
        if files.source_run is None:
            return cls(files, config, os.getcwd(), has_new_env=True)
        config = dataclasses.replace(config, algo=files.source_run.config.algo)
        return cls(files, config, files.source_run.record.working_dir, has_new_env=True)

    def with_changes(self, changes: Mapping[str, object]) -> "SavedPolicy":
        """Return the same policy under other values of `env.*` and `eval.*` keys."""
        if not changes:
            return self
        values: dict[str, Any] = {}
        for key, value in changes.items():
            if _ARCHIVE_ONLY_KEY.match(key):
                raise InputError(
                    f"{key}={value} is for a model.zip: a run has settings of its own. "
                    "Change its env.* keys, or name its model.zip."
                )
            # As eval.kwargs they win over the run's own, and mark the environment as a variant.
            values[re.sub(r"^env\.kwargs", "eval.kwargs", key)] = value
        if "eval.kwargs" in values:
            values["eval.kwargs"] = merged(self.config.eval.kwargs, values["eval.kwargs"])
        config = changed_config(self.config, values)
        return dataclasses.replace(self, config=config, has_new_env=config.env != self.config.env)

    def load(self) -> "Policy":
        """Load the policy onto the CPU. Raises InputError if it would not act as in training."""
        add_to_module_path(self.working_dir)
        add_to_module_path(os.getcwd())
        from rlx.policies import compatibility
        from rlx.policies.saved_model import SavedModel

        saved = SavedModel.read(self.files)
        compatibility.check_files(saved)
        compatibility.check_subclass_not_needed(saved)
        self._warn_of_edited_sources()
        policy = saved.to_policy(self.config.algo)
        if self.has_new_env:
            is_variant = self.run is not None
            compatibility.check_environment(
                saved, policy.algorithm, self.config, is_variant=is_variant
            )
        return policy

    @contextlib.contextmanager
    def playing(self) -> Iterator["Policy"]:
        """Load the policy to play on one thread. Processes that the block starts end with it."""
        with kill_descendants_on_exit():
            policy = self.load()
            from rlx.algorithms.resources import use_threads

            with use_threads(1):
                yield policy

    def for_raw_env(
        self,
        policy: "Policy",
        remedy: str | None,
        can_apply: "Callable[[Conversion], bool]" = lambda conversion: True,
    ) -> "Policy":
        """Move the run's wrappers into the loaded policy, so that it acts in the raw environment.

        A wrapper stays outside if it is not a pure function, or if `can_apply` rejects it. If the
        caller could forget such a wrapper without any error, this raises InputError with `remedy`.
        With no `remedy`, it returns the partial policy.
        """
        from rlx.envs.wrapper_functions import split_wrappers

        policy.wrappers = split_wrappers(self.config.env, policy.env_state, can_apply)
        if remedy and policy.wrappers.easily_missed:
            names = ", ".join(dict.fromkeys(policy.wrappers.easily_missed))
            raise InputError(
                f"The policy was trained under {names}, which rlx cannot make a part of it, so it "
                f"would act wrongly in the raw environment. {remedy}"
            )
        return policy

    def _warn_of_edited_sources(self) -> None:
        if self.files.source_run is None:
            return
        # A checkpoint has the record of its own time. The run may have been resumed since.
        record = (Run.try_open(self.files.model.parent) or self.files.source_run).record
        current = current_sources(record)
        edited = [name for name, old in record.sources.items() if current.get(name, old) != old]
        if edited:
            log.warning(
                "The source of %s has changed since this policy was trained, so its score and "
                "its actions may differ from the run's.",
                ", ".join(edited),
            )


def split_policy_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split a command's arguments into the overrides for `find_policy`, and the rest."""
    overrides = [
        word for word in arguments if _POLICY_OVERRIDE.match(word) and not os.path.exists(word)
    ]
    return overrides, [word for word in arguments if word not in overrides]


def one_path(paths: list[Path]) -> Path:
    """Return the path among a command's arguments. None or several must hold exactly one run."""
    return paths[0] if len(paths) == 1 else one_run(paths).path


def find_policy(
    paths: list[Path], checkpoint: str | int = "latest", overrides: Sequence[str] = ()
) -> SavedPolicy:
    """Return the policy that a command's arguments name.

    `paths` name a run, a checkpoint's folder or a model.zip. `overrides` are `key=value` words that
    change the run's environment, or that name the environment of a model.zip.
    """
    if len(paths) == 1 and _holds_only_archive(paths[0]):
        paths = [PolicyFolder(paths[0]).model]
    if len(paths) != 1 or not paths[0].is_file():
        return SavedPolicy.from_run(paths, checkpoint).with_changes(parse_words(overrides))

    model, folder = paths[0], RunFolder(paths[0].parent)
    if checkpoint != "latest":
        raise InputError(f"checkpoint={checkpoint} is for a run. Leave it out, or name the run.")
    is_in_run = model == folder.model and (folder.exists() or is_checkpoint(folder.path))
    if is_in_run and not any(re.match(r"\+*env(\.id)?=", word) for word in overrides):
        return find_policy([folder.path], checkpoint, overrides)
    if not any(re.match(r"\+*env[.=]", word) for word in overrides):
        raise InputError(f"{model} does not say what it was trained on. Add env=NAME, or env=ID.")
    return _archive_in_named_env(model, overrides)


def _holds_only_archive(path: Path) -> bool:
    """Return whether a folder has a model.zip, but is neither a run nor a checkpoint."""
    folder = RunFolder(path)
    is_from_rlx = folder.exists() or folder.has_lost_record() or is_checkpoint(path)
    return folder.model.is_file() and not is_from_rlx


def _archive_in_named_env(model: Path, overrides: Sequence[str]) -> SavedPolicy:
    add_to_module_path(os.getcwd())
    vecnormalize, words = None, []
    for word in overrides:
        if word.startswith("vecnormalize="):
            vecnormalize = word.removeprefix("vecnormalize=")
        else:
            words.append(word)
    config = resolve(words)
    files = PolicyFiles.from_archive(model, vecnormalize, os.getcwd())
    if files.normalizer:
        log.info("Normalising with %s.", short_path(files.normalizer))
    return SavedPolicy.from_archive(files, config)

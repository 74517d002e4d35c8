"""A saved policy with the environment to try it in. torch is loaded only when it has to act."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from rlx.config.changes import changed_config
from rlx.config.environments import GymConfig
from rlx.config.schema import EvalConfig, TrainConfig
from rlx.config.validation import Count, merged
from rlx.errors import InputError
from rlx.runs.checkpoints import choose_checkpoint, list_checkpoints
from rlx.runs.evaluations import Evaluation
from rlx.runs.folder import PolicyFolder, RunFolder, is_checkpoint, one_run, run_of_checkpoint
from rlx.runs.history import current_sources
from rlx.runs.policy_files import PolicyFiles
from rlx.runs.recent import read_recent
from rlx.runs.record import read_config, read_record
from rlx.system.children import guarding_descendants
from rlx.system.imports import look_for_modules_in

if TYPE_CHECKING:
    from rlx.algorithms.policy import Policy
    from rlx.envs.wrapper_functions import Conversion
    from rlx.evaluation.scoring import EvaluatedEpisode

Which = Literal["latest", "best"] | Count
WHICH_HELP = "latest, best (by evaluation), or a checkpoint's step."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedPolicy:
    """A policy's files, and the settings under which it is scored and recorded."""

    files: PolicyFiles
    config: TrainConfig
    working_dir: str
    run: RunFolder | None = None  # None where no run lies around the files
    # Whether the environment is one that the user has named, and may differ from that of training.
    is_moved: bool = False

    @classmethod
    def of_run(cls, paths: list[Path], which: str | int) -> "SavedPolicy":
        """The policy that `checkpoint=` picks from a run, or that of a checkpoint's folder."""
        folder: PolicyFolder
        if len(paths) == 1 and is_checkpoint(paths[0]):
            home = run_of_checkpoint(paths[0])
            if home and home.exists() and paths[0].resolve().name.isdecimal():
                return cls.of_run([home.path], int(paths[0].resolve().name))
            # A checkpoint on its own has a spare record.
            run, folder = None, PolicyFolder(paths[0])
        else:
            run = one_run(paths)
            # The checkpoints may have been deleted to save space.
            only_policy = which == "latest" and run.model.exists() and not list_checkpoints(run)
            folder = run if only_policy else choose_checkpoint(run, which)
        recorded = run or RunFolder(folder.path)
        working_dir = read_record(recorded).working_dir
        files = dataclasses.replace(PolicyFiles.in_folder(folder), source=recorded)
        return cls(files, read_config(recorded), working_dir, run)

    @classmethod
    def of_archive(cls, files: PolicyFiles, config: TrainConfig) -> "SavedPolicy":
        """The policy in a model.zip, to be tried in the environment of `config`."""
        from rlx.envs.spaces.adaptation import RECIPE_ATTRIBUTE
        from rlx.runs.archive import read_attributes

        if isinstance(config.env, GymConfig):
            # The spaces are adapted exactly as they were in training, which is mostly not at all.
            recipe = read_attributes(files.model).get(RECIPE_ATTRIBUTE, {})
            as_trained = {"adapt": bool(recipe), "adapt_images": recipe.get("images", False)}
            config = dataclasses.replace(config, env=dataclasses.replace(config.env, **as_trained))
        if files.source is None:
            return cls(files, config, os.getcwd(), is_moved=True)
        config = dataclasses.replace(config, algo=read_config(files.source).algo)
        return cls(files, config, read_record(files.source).working_dir, is_moved=True)

    def load(self) -> "Policy":
        """Load the policy onto the CPU, or raise and say what it lacks."""
        look_for_modules_in(self.working_dir)
        look_for_modules_in(os.getcwd())
        from rlx.algorithms.policy import Policy
        from rlx.algorithms.saved_model import SavedModel
        from rlx.evaluation.policy_checks import check_can_act, check_complete, check_environment

        saved = SavedModel.read(self.files)
        check_complete(saved)
        check_can_act(saved)
        self._warn_of_edits()
        policy = Policy.load(saved, self.config.algo)
        if self.is_moved:
            check_environment(saved, policy.algorithm, self.config, is_variant=bool(self.run))
        return policy

    def _warn_of_edits(self) -> None:
        """Say which of the user's modules have changed since the policy was trained."""
        if self.files.source is None:
            return
        record = read_record(self.files.source)
        with contextlib.suppress(InputError):
            record = read_record(RunFolder(self.files.model.parent))  # a checkpoint's own copy
        before, now = record.sources or {}, current_sources(record)
        if edited := [name for name in before if now.get(name, before[name]) != before[name]]:
            log.warning(
                "The source of %s has changed since this policy was trained, so its score and "
                "its actions may differ from the run's.",
                ", ".join(edited),
            )

    def for_raw_env(
        self,
        policy: "Policy",
        remedy: str | None,
        can_apply: "Callable[[Conversion], bool]" = lambda conversion: True,
    ) -> "Policy":
        """Move the run's wrappers into a loaded policy, for a caller who has the raw environment.

        If one stays outside that the caller could forget unnoticed, this raises with `remedy`.
        """
        from rlx.envs.wrapper_functions import split_wrappers

        policy.wrappers = split_wrappers(self.config.env, policy.env_state, can_apply)
        if remedy and (missed := policy.wrappers.easily_missed):
            raise InputError(
                f"The policy was trained under {', '.join(dict.fromkeys(missed))}, which rlx "
                f"cannot make a part of it, so it would act wrongly in the raw environment. "
                + remedy
            )
        return policy

    @contextlib.contextmanager
    def playing(self) -> Iterator["Policy"]:
        """Load the policy, to play on one thread in environments that end with the block."""
        with guarding_descendants():
            policy = self.load()
            from rlx.algorithms.threads import use_threads

            with use_threads(1):
                yield policy

    def under(self, changes: Mapping[str, Any]) -> "SavedPolicy":
        """The same policy, under other `env.*` and `eval.*` keys."""
        if not changes:
            return self
        for key in [each for each in changes if re.match(r"env$|algo|zoo|vecnormalize", each)]:
            raise InputError(
                f"{key}={changes[key]} is for a model.zip: a run has settings of its own. "
                "Change its env.* keys, or name its model.zip."
            )
        # As eval.kwargs, they win over the run's own, and mark the environment as a variant.
        keys = {re.sub(r"^env\.kwargs", "eval.kwargs", key): each for key, each in changes.items()}
        if "eval.kwargs" in keys:
            keys["eval.kwargs"] = merged(self.config.eval.kwargs, keys["eval.kwargs"])
        config = changed_config(self.config, keys)
        return dataclasses.replace(self, config=config, is_moved=config.env != self.config.env)

    def evaluate(self, seed: int | None, **chosen: object) -> "Result":
        """Score the policy under the run's `eval` keys, and those of `chosen` that are not None."""
        from rlx.evaluation.sampling import score_sampling_too
        from rlx.evaluation.scoring import Evaluator, summarize

        given: Any = {"episodes": self.config.eval.episodes or EvalConfig().episodes}
        given |= {key: value for key, value in chosen.items() if value is not None}
        settings = dataclasses.replace(self.config.eval, **given)
        seed = self.config.seed if seed is None else seed
        evaluator = Evaluator(dataclasses.replace(self.config, eval=settings, seed=seed))
        latest = read_recent(self.run).latest if self.run else []
        evaluator.longest_training_episode = max((each[2] for each in latest), default=0)
        with self.playing() as policy, contextlib.closing(evaluator):
            played = evaluator.play(policy, deterministic=settings.deterministic)
            summary = summarize(policy.model.num_timesteps, played)
            sampling = score_sampling_too(evaluator, policy, summary, self._returns(summary.step))
        if sampling:
            log.warning("%s", sampling[1])
        return Result(summary, played, settings.deterministic, sampling[0] if sampling else None)

    def _returns(self, step: int) -> list[float]:
        """The latest training returns, if they are this policy's in this environment."""
        if self.run is None or read_record(self.run).timesteps != step:
            return []
        if read_config(self.run).env != self.config.env:
            return []
        return [each[1] for each in read_recent(self.run).latest]


class Result(NamedTuple):
    """An evaluation of a saved policy. `sampled` is there if it scored far below training."""

    summary: Evaluation
    episodes: list["EvaluatedEpisode"]
    deterministic: bool
    sampled: Evaluation | None

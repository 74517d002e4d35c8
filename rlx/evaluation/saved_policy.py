"""A saved policy with the environment to try it in. torch is loaded only when it has to act."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rlx.config.schema import EvalConfig, TrainConfig
from rlx.config.validation import Count
from rlx.errors import InputError
from rlx.runs.checkpoints import choose_checkpoint, list_checkpoints
from rlx.runs.folder import PolicyFolder, RunFolder, is_checkpoint, one_run, run_of_checkpoint
from rlx.runs.policy_files import PolicyFiles
from rlx.runs.record import read_config, read_record
from rlx.system.children import guarding_descendants
from rlx.system.imports import look_for_modules_in

if TYPE_CHECKING:
    from rlx.algorithms.policy import Policy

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
    is_plain: bool = False  # SB3 saved it, so `config` describes only the environment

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
        return cls(PolicyFiles.in_folder(folder), read_config(recorded), working_dir, run)

    @classmethod
    def of_archive(cls, model: Path, config: TrainConfig) -> "SavedPolicy":
        """The policy in a plain SB3 model.zip, to be tried in the environment of `config`."""
        files = PolicyFiles.beside(model)
        if files.normalizer:
            log.info("Normalising with %s.", files.normalizer)
        return cls(files, config, os.getcwd(), is_plain=True)

    def load(self) -> "Policy":
        """Load the policy onto the CPU."""
        look_for_modules_in(self.working_dir)
        look_for_modules_in(os.getcwd())
        from rlx.algorithms.policy import Policy
        from rlx.algorithms.saved_model import SavedModel

        saved = SavedModel.read(self.files)
        if self.is_plain:
            from rlx.envs.vector.backend_choice import read_spaces

            if misfits := saved.space_misfits(*read_spaces(self.config.env, self.config.hardware)):
                raise InputError(
                    f"{self.files.model} does not fit {self.config.env.name}: "
                    f"{'; '.join(misfits)}. Give env= and the env.* keys that it was trained with."
                )
        return Policy.load(saved, None if self.is_plain else self.config.algo)

    @contextlib.contextmanager
    def playing(self) -> Iterator["Policy"]:
        """Load the policy, to play on one thread in environments that end with the block."""
        with guarding_descendants():
            policy = self.load()
            from rlx.algorithms.threads import use_threads

            with use_threads(1):
                yield policy

    def eval_settings(self, **chosen: object) -> EvalConfig:
        """The run's `eval` keys, under those of `chosen` that are not None."""
        saved = self.config.eval
        changes = {"episodes": saved.episodes or EvalConfig().episodes}
        given = {key: value for key, value in chosen.items() if value is not None}
        return dataclasses.replace(saved, **changes | given)  # type: ignore[arg-type]

"""Find a saved policy's files: in a run, in a checkpoint, or wherever SB3 left them."""

import dataclasses
import functools
import pickletools
import shutil
from dataclasses import dataclass
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.runs.checkpoints import choose_checkpoint, list_checkpoints
from rlx.runs.folder import PolicyFolder, RunFolder, is_checkpoint, one_run, run_of_checkpoint
from rlx.runs.run import Run


@dataclass(frozen=True)
class PolicyFiles:
    """The paths of a model.zip and of the files that go with it. A file that it lacks is None.

    `source` is the run or checkpoint whose run.json says how the model was trained. rlx runs the
    pickled code of a model only if it has a source.
    """

    model: Path
    normalizer: Path | None = None
    env_state: Path | None = None
    algorithm_state: Path | None = None
    source: RunFolder | None = None

    @classmethod
    def in_folder(cls, folder: PolicyFolder) -> "PolicyFiles":
        """Return the files that a folder has under rlx's names."""
        normalizer, env_state, algorithm_state = (
            path if path.exists() else None
            for path in (folder.normalizer, folder.env_state, folder.algorithm_state)
        )
        return cls(folder.model, normalizer, env_state, algorithm_state, _source_of(folder))

    @classmethod
    def from_archive(cls, model: Path, vecnormalize: str | None, working_dir: str) -> "PolicyFiles":
        """Return an archive's files. The normaliser is `vecnormalize`, or else is searched for."""
        folder = PolicyFolder(model.parent)
        files = cls.in_folder(folder) if model == folder.model else cls(model)
        if vecnormalize is None and files.source:
            return files
        if vecnormalize is None:
            from rlx.policies.normalizer import find_normalizer

            normalizer = find_normalizer(model)
        elif vecnormalize.lower() == "none":
            normalizer = None
        else:
            normalizer = Path(working_dir, Path(vecnormalize).expanduser())
        return dataclasses.replace(files, normalizer=normalizer)

    @functools.cached_property
    def source_run(self) -> Run | None:
        """The opened `source`."""
        return Run.open(self.source.path) if self.source else None

    def read_env_state(self) -> bytes | None:
        """Return the pickled state of the environment and its wrappers, if rlx saved one."""
        if self.env_state is None:
            return None
        state = self.env_state.read_bytes()
        try:
            list(pickletools.genops(state))  # parses the pickle without running it
        except ValueError:
            raise InputError(
                f"{self.env_state} is damaged. Restore it from a checkpoint or a backup."
            ) from None
        return state

    def copy_to(self, folder: PolicyFolder) -> None:
        """Copy the files into a new folder, under rlx's names."""
        folder.path.mkdir(exist_ok=True)
        shutil.copyfile(self.model, folder.model)
        if self.normalizer:
            shutil.copyfile(self.normalizer, folder.normalizer)
        if self.algorithm_state:
            shutil.copyfile(self.algorithm_state, folder.algorithm_state)
        if state := self.read_env_state():
            folder.env_state.write_bytes(state)


def _source_of(folder: PolicyFolder) -> RunFolder | None:
    source = RunFolder(folder.path)
    if not source.record_file.exists():
        source = run_of_checkpoint(folder.path) or source
    # Other tools write a run.json too, so that file alone proves nothing.
    is_from_rlx = (
        is_checkpoint(folder.path) or source.monitors.is_dir() or source.lock_file.exists()
    )
    return source if is_from_rlx and source.record_file.exists() else None


def choose_policy_folder(run: Run, checkpoint: str | int) -> PolicyFolder:
    """Return the folder of a run's "latest" or "best" policy, or of the policy at a step."""
    if checkpoint == "latest" and run.model.exists() and not list_checkpoints(run):
        return run  # its checkpoints have been deleted to save space
    return choose_checkpoint(run, checkpoint)


def find_init(config: TrainConfig, working_dir: str) -> PolicyFiles:
    """Return the files of the policy that `init=` names: a run, a checkpoint or an archive."""
    path = Path(working_dir, Path(str(config.init)).expanduser())
    if not path.exists():
        raise InputError(f"init={config.init}: there is no such run, checkpoint or model.zip.")
    model = path if path.is_file() else PolicyFolder(path).model
    if path.is_dir() and (list_checkpoints(RunFolder(path)) or not model.exists()):
        model = choose_policy_folder(Run.open(one_run([path]).path), "latest").model
    return PolicyFiles.from_archive(model, config.vecnormalize, working_dir)

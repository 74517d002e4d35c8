"""Finding a saved policy's files: in a run, in a checkpoint, or wherever SB3 left them."""

import dataclasses
import pickletools
import shutil
from dataclasses import dataclass
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.runs.checkpoints import choose_checkpoint, list_checkpoints
from rlx.runs.folder import PolicyFolder, RunFolder, is_checkpoint, one_run, run_of_checkpoint

NO_NORMALIZER = "none"


@dataclass(frozen=True)
class PolicyFiles:
    """A model's archive, and those of the files that go with it that exist."""

    model: Path
    normalizer: Path | None = None
    env_state: Path | None = None
    algorithm_state: Path | None = None
    # The run or checkpoint whose run.json says how it was trained. Its pickled code is trusted.
    source: RunFolder | None = None

    @classmethod
    def in_folder(cls, folder: PolicyFolder) -> "PolicyFiles":
        """The files under the names that rlx gives them."""
        home = RunFolder(folder.path)
        if not home.record.exists():
            home = run_of_checkpoint(folder.path) or home
        # Other tools have a run.json too.
        is_rlxs = is_checkpoint(folder.path) or home.monitors.is_dir() or home.lock_file.exists()
        normalizer, env_state, algorithm_state = (
            path if path.exists() else None
            for path in (folder.normalizer, folder.env_state, folder.algorithm_state)
        )
        source = home if is_rlxs and home.record.exists() else None
        return cls(folder.model, normalizer, env_state, algorithm_state, source)

    @classmethod
    def of_archive(cls, model: Path, vecnormalize: str | None, working_dir: str) -> "PolicyFiles":
        """An archive, with the normaliser that `vecnormalize=` names or that rlx finds for it."""
        from rlx.runs.normalizer_search import find_normalizer

        folder = PolicyFolder(model.parent)
        files = cls.in_folder(folder) if model == folder.model else cls(model)
        if vecnormalize is None:
            normalizer = files.normalizer if files.source else find_normalizer(model)
        elif vecnormalize.lower() == NO_NORMALIZER:
            normalizer = None
        else:
            normalizer = Path(working_dir, Path(vecnormalize).expanduser())
        return dataclasses.replace(files, normalizer=normalizer)

    def read_env_state(self) -> bytes | None:
        """The state of the environment and its wrappers, which only rlx saves beside a model."""
        if self.env_state is None:
            return None
        state = self.env_state.read_bytes()
        try:
            list(pickletools.genops(state))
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


def find_init(config: TrainConfig, working_dir: str) -> PolicyFiles:
    """The policy that `init=` names: a run's latest, a checkpoint's, or an archive."""
    path = Path(working_dir, Path(str(config.init)).expanduser())
    if not path.exists():
        raise InputError(f"init={config.init}: there is no such run, checkpoint or model.zip.")
    model = path if path.is_file() else PolicyFolder(path).model
    if path.is_dir() and (list_checkpoints(RunFolder(path)) or not model.exists()):
        run = one_run([path])
        has_only_policy = run.model.exists() and not list_checkpoints(run)
        model = run.model if has_only_policy else choose_checkpoint(run, "latest").model
    return PolicyFiles.of_archive(model, config.vecnormalize, working_dir)

"""Finding a saved policy's files: in a run, in a checkpoint, or wherever SB3 left them."""

import pickletools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from rlx.errors import InputError
from rlx.runs.checkpoints import choose_checkpoint, list_checkpoints
from rlx.runs.folder import PolicyFolder, is_checkpoint, one_run


@dataclass(frozen=True)
class PolicyFiles:
    """A model's archive, and its VecNormalize statistics if it has any."""

    model: Path
    normalizer: Path | None

    @classmethod
    def in_folder(cls, folder: PolicyFolder) -> "PolicyFiles":
        """The files under the names that rlx gives them."""
        return cls(folder.model, folder.normalizer if folder.normalizer.exists() else None)

    @classmethod
    def beside(cls, model: Path) -> "PolicyFiles":
        """An archive, with the statistics that SB3's callbacks, RL Zoo or a script left by it."""
        folder = model.parent
        if numbered := re.fullmatch(r"(.*)_(\d+_steps)", model.stem):
            own = folder / f"{numbered[1]}_vecnormalize_{numbered[2]}.pkl"
            if own.exists():
                return cls(model, own)
        found = [
            path
            for path in sorted(folder.glob("*.pkl"))
            if re.search(r"norm(ali[sz]e|$|[_-])", path.stem.lower())
            and not path.stem.endswith("_steps")
        ]
        # RL Zoo saves ENV.zip and ENV/vecnormalize.pkl.
        found += [
            path
            for path in sorted(folder.glob("*/vecnormalize.pkl"))
            if (folder / f"{path.parent.name}.zip").exists()
        ]
        found = [path for path in found if path.stem.startswith(f"{model.stem}_")] or found
        if len(found) > 1:
            raise InputError(
                f"Several normalisers lie beside {model}: {', '.join(map(str, found))}. "
                "Copy the model and its own normaliser to a folder by themselves."
            )
        return cls(model, found[0] if found else None)

    def read_env_state(self) -> bytes | None:
        """The state of the environment and its wrappers, which only rlx saves beside a model."""
        folder = PolicyFolder(self.model.parent)
        if self.model != folder.model or not folder.env_state.exists():
            return None
        state = folder.env_state.read_bytes()
        try:
            list(pickletools.genops(state))
        except ValueError:
            raise InputError(
                f"{folder.env_state} is damaged. Restore it, or move it away to go on without "
                "the state that the environment and its wrappers had."
            ) from None
        return state

    def copy_to(self, folder: PolicyFolder) -> None:
        """Copy the files into a new folder, under rlx's names."""
        folder.path.mkdir(exist_ok=True)
        shutil.copyfile(self.model, folder.model)
        if self.normalizer:
            shutil.copyfile(self.normalizer, folder.normalizer)
        if state := self.read_env_state():
            folder.env_state.write_bytes(state)


def find_init(text: str, working_dir: str) -> PolicyFiles:
    """The policy that `init=` names: a run's latest, a checkpoint's, or an archive."""
    path = Path(working_dir, Path(text).expanduser())
    if path.is_file():
        return PolicyFiles.beside(path)
    if not path.is_dir():
        raise InputError(f"init={text}: there is no such run, checkpoint or model.zip.")
    if is_checkpoint(path):
        return PolicyFiles.in_folder(PolicyFolder(path))
    if PolicyFolder(path).model.exists() and not (path / "checkpoints").exists():
        return PolicyFiles.beside(PolicyFolder(path).model)
    run = one_run([path])
    only_policy = run.model.exists() and not list_checkpoints(run)
    return PolicyFiles.in_folder(run if only_policy else choose_checkpoint(run, "latest"))

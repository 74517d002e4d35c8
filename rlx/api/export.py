"""`export`: write a saved policy as a file that runs without rlx."""

import contextlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.analysis.outputs import output_path, writing
from rlx.analysis.text import counted
from rlx.config.settings import PositiveCount, section, setting, validate
from rlx.errors import InputError
from rlx.policies.loading import CHECKPOINT_HELP, CheckpointChoice, SavedPolicy, find_policy
from rlx.system.console import short_path

if TYPE_CHECKING:
    from rlx.policies.export import Agreement

_DEFAULT_NAME = "policy.onnx"

log = logging.getLogger(__name__)


@section
class ExportOptions:
    """The keys of `rlx export`, which are also the arguments of `export`."""

    out: str | None = setting(None, "FILE.onnx; by default, policy.onnx in the run's folder.")
    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    episodes: PositiveCount = setting(3, "How many episodes the check plays.")
    max_steps: PositiveCount = setting(1_000, "The check cuts an episode here.")
    partial: bool = setting(False, "Write the file even if a wrapper that it needs stays outside.")


def export(
    policy: SavedPolicy | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | int = ExportOptions.checkpoint,
    episodes: int = ExportOptions.episodes,
    max_steps: int = ExportOptions.max_steps,
    partial: bool = False,
    show: Callable[[str], object] = log.info,
) -> Path:
    """Write the deterministic policy as one file, and return the file's path.

    The file first plays episodes, and is written only if it acts as the policy does.

    :param policy: A run, a checkpoint's folder, or a policy that `find_policy` has found.
    :param out: FILE.onnx. By default, policy.onnx in the run's folder.
    :param checkpoint: "latest", "best" or a step, if `policy` is a run.
    :param episodes: How many episodes the check plays, each for at most `max_steps` steps.
    :param partial: Write the file even if a wrapper that it needs stays outside.
    :param show: Gets each line of the summary: the file's inputs, its outputs, and the check.
    """
    given = {"checkpoint": checkpoint, "episodes": episodes, "max_steps": max_steps}
    options = validate(ExportOptions, given | {"partial": partial})
    saved = policy if isinstance(policy, SavedPolicy) else _find(policy, options.checkpoint)
    default = (saved.run.path if saved.run else Path()) / _DEFAULT_NAME
    path = output_path("out", os.fspath(out or default), [".onnx"])
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("rlx export needs other packages: pip install 'rlx[export]'")
    from rlx.policies.export import export as export_policy

    with contextlib.redirect_stdout(sys.stderr):  # the environment may print
        exported = export_policy(
            saved, options.episodes, options.max_steps, partial=options.partial
        )
    with writing(path) as file:
        file.write(exported.content)
    show(f"Wrote {short_path(path)}: the deterministic policy at {exported.step:,} steps.")
    show(f"Inputs:  {', '.join(exported.inputs)}")
    show(f"Outputs: {', '.join(exported.outputs)}")
    show(f"Outside: {'; '.join(exported.outside) or 'nothing'}")
    show(f"Checked: {_describe_check(exported.agreement)}")
    if not saved.config.eval.deterministic:
        show(
            "This run's evaluations sampled their actions. To score the file, give rlx eval "
            "deterministic=true."
        )
    return path


def _find(location: str | os.PathLike[str], checkpoint: str | int) -> SavedPolicy:
    path = Path(location).expanduser()
    if not path.exists():
        raise InputError(f"No such file or folder: {path}. Check the path.")
    return find_policy([path], checkpoint)


def _describe_check(agreement: "Agreement") -> str:
    played = f"{counted(agreement.steps, 'step')} of {counted(agreement.episodes, 'episode')}"
    difference = agreement.largest_difference
    closeness = f"within {difference:.1g} of their range" if difference else "exactly"
    if agreement.ties:
        closeness += f", but for {counted(agreement.ties, 'near tie')}"
    return f"in {played}, its actions were the policy's {closeness}."

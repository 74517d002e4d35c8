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
from rlx.api.process import leaving_process_unchanged
from rlx.config.settings import PositiveCount, section, setting, validate
from rlx.errors import InputError
from rlx.policies.loading import CHECKPOINT_HELP, CheckpointChoice, SavedPolicy, find_policy
from rlx.system.console import short_path

if TYPE_CHECKING:
    from rlx.policies.export_check import Agreement

_DEFAULT_NAME = "policy.onnx"

log = logging.getLogger(__name__)


@section
class ExportOptions:
    """The keys of `rlx export`, which are also the arguments of `export`."""

    out: str | None = setting(None, "FILE.onnx or FILE.c; by default, policy.onnx in the run.")
    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    episodes: PositiveCount = setting(3, "How many episodes the check plays.")
    max_steps: PositiveCount = setting(1_000, "The check cuts an episode here.")
    partial: bool = setting(False, "Write the file even if a wrapper that it needs stays outside.")
    double: bool = setting(False, "For C: take and give doubles, where floats are too coarse.")


@leaving_process_unchanged()
def export(
    policy: SavedPolicy | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    checkpoint: str | int = ExportOptions.checkpoint,
    episodes: int = ExportOptions.episodes,
    max_steps: int = ExportOptions.max_steps,
    partial: bool = False,
    double: bool = False,
    show: Callable[[str], object] = log.info,
) -> Path:
    """Write the deterministic policy as one ONNX or C file, and return the file's path.

    The file first plays episodes, and is written only if it acts as the policy does. A C file
    is written unchecked, with a warning, if this machine has no C compiler.

    :param policy: A run, a checkpoint's folder, or a policy that `find_policy` has found.
    :param out: FILE.onnx or FILE.c. By default, policy.onnx in the run's folder.
    :param checkpoint: "latest", "best" or a step, if `policy` is a run.
    :param episodes: How many episodes the check plays, each for at most `max_steps` steps.
    :param partial: Write the file even if a wrapper that it needs stays outside.
    :param double: Have the C function take and give doubles, where floats are too coarse.
    :param show: Gets each line of the summary: the file's inputs, its outputs, and the check.
    """
    given = {"checkpoint": checkpoint, "episodes": episodes, "max_steps": max_steps}
    options = validate(ExportOptions, given | {"partial": partial, "double": double})
    saved = policy if isinstance(policy, SavedPolicy) else _find(policy, options.checkpoint)
    default = (saved.run.path if saved.run else Path()) / _DEFAULT_NAME
    path = output_path("out", os.fspath(out or default), [".onnx", ".c"])
    is_c = path.suffix.lower() == ".c"
    if is_c:
        _refuse_overwriting_source(path)
    elif options.double:
        raise InputError("double=true is for a C file. Leave it out, or add out=policy.c.")
    elif not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError(
            "An ONNX file needs other packages: pip install 'rlx[export]'. "
            "A C file needs none: out=policy.c."
        )
    from rlx.policies.export import export as export_policy

    with contextlib.redirect_stdout(sys.stderr):  # the environment may print
        exported = export_policy(
            saved,
            options.episodes,
            options.max_steps,
            language="c" if is_c else "onnx",
            partial=options.partial,
            double=options.double,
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


def _refuse_overwriting_source(path: Path) -> None:
    """Raise InputError for a C file that no export wrote, such as the user's own controller.c."""
    from rlx.policies.export_c import SIGNATURE

    with contextlib.suppress(OSError):  # a file that cannot be written is reported later
        content = path.read_bytes() if path.is_file() else b""
        if content and SIGNATURE.encode() not in content:
            raise InputError(
                f"out={path} exists, and rlx did not write it. Choose another name, or delete it."
            )


def _describe_check(agreement: "Agreement | None") -> str:
    if agreement is None:
        return "no. The file is unchecked, since this machine has no working C compiler."
    played = f"{counted(agreement.steps, 'step')} of {counted(agreement.episodes, 'episode')}"
    difference = agreement.largest_difference
    closeness = f"within {difference:.1g} of their range" if difference else "exactly"
    if agreement.ties:
        closeness += f", but for {counted(agreement.ties, 'near tie')}"
    return f"in {played}, its actions were the policy's {closeness}."

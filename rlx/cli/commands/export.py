"""`rlx export`: write a saved policy as an ONNX file."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.analysis.outputs import output_path, writing
from rlx.analysis.text import counted
from rlx.cli.arguments import parse_arguments
from rlx.config.settings import PositiveCount, section, setting
from rlx.errors import InputError
from rlx.policies.loading import (
    CHECKPOINT_HELP,
    CheckpointChoice,
    find_policy,
    split_policy_overrides,
)
from rlx.system.console import short_path

if TYPE_CHECKING:
    from rlx.policies.export import Agreement

USAGE = """\
usage: rlx export RUN [key=value...]
       rlx export MODEL.zip env=NAME [key=value...]

Writes the deterministic policy as one ONNX file, from raw observations to the environment's
actions. It first plays episodes through onnxruntime, and compares each step with the policy."""
_DEFAULT_NAME = "policy.onnx"


@section
class ExportOptions:
    """The keys of `rlx export`."""

    out: str | None = setting(None, "FILE.onnx; by default, policy.onnx in the run's folder.")
    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    episodes: PositiveCount = setting(3, "How many episodes the check plays.")
    max_steps: PositiveCount = setting(1_000, "The check cuts an episode here.")
    partial: bool = setting(False, "Write the file even if a wrapper that it needs stays outside.")


def main(arguments: list[str]) -> int:
    """Export a saved policy."""
    overrides, arguments = split_policy_overrides(arguments)
    paths, options = parse_arguments(ExportOptions, arguments, USAGE)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("rlx export needs other packages: pip install 'rlx[export]'")
    saved = find_policy(paths, options.checkpoint, overrides)
    default = (saved.run.path if saved.run else Path()) / _DEFAULT_NAME
    out = output_path("out", options.out or str(default), [".onnx"])
    from rlx.policies.export import export

    with contextlib.redirect_stdout(sys.stderr):  # the environment may print
        exported = export(saved, options.episodes, options.max_steps, partial=options.partial)
    with writing(out) as file:
        file.write(exported.content)
    print(f"Wrote {short_path(out)}: the deterministic policy at {exported.step:,} steps.")
    print(f"Inputs:  {', '.join(exported.inputs)}")
    print(f"Outputs: {', '.join(exported.outputs)}")
    print(f"Outside: {'; '.join(exported.outside) or 'nothing'}")
    print(f"Checked: {_describe_check(exported.agreement)}")
    if not saved.config.eval.deterministic:
        print(
            "This run's evaluations sampled their actions. To score the file, give rlx eval "
            "deterministic=true."
        )
    return 0


def _describe_check(agreement: "Agreement") -> str:
    played = f"{counted(agreement.steps, 'step')} of {counted(agreement.episodes, 'episode')}"
    difference = agreement.largest_difference
    closeness = f"within {difference:.1g} of their range" if difference else "exactly"
    if agreement.ties:
        closeness += f", but for {counted(agreement.ties, 'near tie')}"
    return f"in {played}, its actions were the policy's {closeness}."

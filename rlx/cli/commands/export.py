"""`rlx export`: write a saved policy as an ONNX or C file."""

from rlx.api.export import ExportOptions, export
from rlx.cli.arguments import parse_arguments
from rlx.policies.loading import find_policy, split_policy_overrides

USAGE = """\
usage: rlx export RUN [key=value...]
       rlx export MODEL.zip env=NAME [key=value...]

Writes the deterministic policy as one file, from raw observations to the environment's actions:
ONNX for any network, or with out=FILE.c, C99 for an MLP. It first plays episodes with the file, and
compares each step with the policy."""


def main(arguments: list[str]) -> int:
    """Export a saved policy."""
    overrides, arguments = split_policy_overrides(arguments)
    paths, options = parse_arguments(ExportOptions, arguments, USAGE)
    export(find_policy(paths, options.checkpoint, overrides), **vars(options), show=print)
    return 0

"""`rlx check`."""

import contextlib
import os
import re
import sys
import textwrap

from rlx.cli.arguments import parse_arguments
from rlx.config.validation import PositiveCount, section, setting
from rlx.errors import InputError
from rlx.system.children import kill_descendants_on_exit
from rlx.system.clock import StallWatch, warn_of_stalls
from rlx.system.user_code import add_to_module_path

USAGE = """\
usage: rlx check env=ID [steps=N] [key=value...]

Plays an environment at random, and reports what would hinder training, with a remedy for each.
It takes the keys of `rlx train`, and fails only if the environment cannot train."""
_INDENT = 24


@section
class CheckOptions:
    """The keys of `rlx check` that are not those of `rlx train`."""

    steps: PositiveCount = setting(300, "The least number of random steps.")


def main(arguments: list[str]) -> int:
    """Check an environment, and fail if it cannot train."""
    own = [each for each in arguments if re.fullmatch(r"steps=.*|-h|--help", each)]
    _, options = parse_arguments(CheckOptions, own, USAGE)
    words = [each for each in arguments if each not in own]
    if not any(re.match(r"env(\.id)?=|--config-name|-cn", each) for each in words):
        raise InputError("Name the environment: rlx check env=module:Id, or env=LunarLander-v3.")
    from rlx.config.hydra_command import compose_one_run
    from rlx.evaluation.env_report import check_environment

    add_to_module_path(os.getcwd())
    _, config, _ = compose_one_run(words)
    can_train, out = True, sys.stdout
    with (
        kill_descendants_on_exit(),
        warn_of_stalls(StallWatch(), config.hardware.timeout),
        contextlib.redirect_stdout(sys.stderr),
    ):
        for verdict, topic, text in check_environment(config, options.steps):
            can_train &= verdict != "FAILED"
            text = textwrap.indent(text, " " * _INDENT).lstrip()
            print(f"{verdict:<9}{topic:<{_INDENT - 9}}{text}", file=out, flush=True)
    return 0 if can_train else 1

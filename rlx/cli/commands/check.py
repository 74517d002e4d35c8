"""`rlx check`: report what would hinder training in an environment."""

import contextlib
import os
import re
import sys
import textwrap

from rlx.cli.arguments import parse_arguments
from rlx.config import resolve
from rlx.config.settings import PositiveCount, section, setting
from rlx.errors import InputError
from rlx.system.children import kill_descendants_on_exit
from rlx.system.clock import StallWatch, warn_of_stalls
from rlx.system.user_code import add_to_module_path

USAGE = """\
usage: rlx check env=ID [steps=N] [key=value...]

Plays an environment at random, and reports what would hinder training, with a remedy for each.
It takes the keys of `rlx train`, and fails only if the environment cannot train."""
_VERDICT_WIDTH, _TOPIC_WIDTH = 9, 15


@section
class CheckOptions:
    """The keys of `rlx check` that are not those of `rlx train`."""

    steps: PositiveCount = setting(300, "The least number of random steps.")


def main(arguments: list[str]) -> int:
    """Check an environment. Return 1 if it cannot train."""
    own_words = [word for word in arguments if re.fullmatch(r"steps=.*|-h|--help", word)]
    _, options = parse_arguments(CheckOptions, own_words, USAGE)
    words = [word for word in arguments if word not in own_words]
    if not any(re.match(r"env(\.id)?=|--config-name|-cn", word) for word in words):
        raise InputError("Name the environment: rlx check env=module:Id, or env=LunarLander-v3.")
    from rlx.evaluation.env_report import Verdict, check_environment

    add_to_module_path(os.getcwd())
    config = resolve(words)
    can_train, stdout = True, sys.stdout
    with (
        kill_descendants_on_exit(),
        warn_of_stalls(StallWatch(), config.hardware.timeout),
        contextlib.redirect_stdout(sys.stderr),  # the environment may print
    ):
        for verdict, topic, text in check_environment(config, options.steps):
            can_train &= verdict is not Verdict.FAILED
            label = verdict.ljust(_VERDICT_WIDTH) + topic.ljust(_TOPIC_WIDTH)
            text = textwrap.indent(text, " " * len(label)).lstrip()
            print(label + text, file=stdout, flush=True)
    return 0 if can_train else 1

"""`rlx check`: report what would hinder training in an environment, and recommend a command."""

import contextlib
import os
import re
import shlex
import sys

from rlx.api.checking import CheckOptions, check_request, format_finding
from rlx.api.request import Request
from rlx.cli.arguments import parse_arguments
from rlx.config.words import concealed_words
from rlx.system.user_code import add_to_module_path

USAGE = """\
usage: rlx check env=ID [steps=N] [key=value...]

Plays an environment at random, and reports what would hinder training, with a remedy for each.
It ends with the command that it recommends, and the time that this will take. It takes the keys of
`rlx train`, and fails only if the environment cannot train."""


def main(arguments: list[str]) -> int:
    """Check an environment. Return 1 if it cannot train."""
    own_words = [word for word in arguments if re.fullmatch(r"steps=.*|-h|--help", word)]
    _, options = parse_arguments(CheckOptions, own_words, USAGE)
    request = Request(concealed_words(word for word in arguments if word not in own_words))
    add_to_module_path(os.getcwd())
    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # the environment may print
        result = check_request(
            request, options, lambda found: print(format_finding(found), file=stdout, flush=True)
        )
    if result.estimate is None:
        return 1
    print(f"\n{result.estimate}:\n{shlex.join(['rlx', 'train', *request.words, *result.words])}")
    return 0

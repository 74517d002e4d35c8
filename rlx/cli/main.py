"""The `rlx` command: picks a subcommand and turns its errors into exit codes."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from rlx.config.overrides import concealed_words
from rlx.errors import InputError, RlxError, explain, is_disk_full, suggest
from rlx.system.console import (
    JOB_LABEL_VARIABLE,
    log_to_console,
    open_closed_streams,
    redact_traceback,
)

# Only the chosen command is imported, which keeps --help instant and torch out of `rlx plot`.
COMMANDS = {
    "train": "Train an agent: rlx train env=pacman algo=a2c n_envs=8 (-m sweeps)",
    "tune": "Find settings that hold on new seeds: rlx tune env=Acrobot-v1 algo=ppo",
    "resume": "Continue a run, sweep or search: rlx resume RUN [total_timesteps=N]",
    "fork": "Go on from a checkpoint in a new folder: rlx fork RUN [key=value...]",
    "plot": "Draw curves from Monitor logs, rlx's or anyone's: rlx plot PATH...",
    "eval": "Score a policy: rlx eval RUN [episodes=N] [checkpoint=latest|best|STEP]",
    "record": "Record a video: rlx record RUN [out=FILE.mp4|FILE.gif]",
    "export": "Write a policy as one ONNX file, and check it: rlx export RUN [out=FILE.onnx]",
    "status": "List runs with their state, progress, speed and score: rlx status [PATH]",
    "report": "Compare configurations over seeds: rlx report PATH... [out=FILE.html]",
    "sync": "Send runs to W&B or MLflow afterwards: rlx sync PATH... [logger=wandb]",
    "check": "Test an environment before training on it: rlx check env=module:Id",
    "doctor": "Check this machine and say how to mend what does not work",
    "completion": 'Set up Tab completion: eval "$(rlx completion bash)", or zsh',
}
_TAKING_SETTINGS = ("resume", "fork", "eval", "record", "export", "sync", "check")
USAGE = "\n".join(
    [
        "usage: rlx COMMAND [PATH...] [key=value...]",
        "",
        *(f"  {name:<12}{summary}" for name, summary in COMMANDS.items()),
        "",
        "rlx COMMAND --help lists a command's keys.",
    ]
)

log = logging.getLogger(__name__)


def console() -> NoReturn:
    """The entry point of the `rlx` script."""
    sys.exit(main(sys.argv[1:]))


def main(arguments: list[str]) -> int:
    """Run one command, and return its exit code."""
    open_closed_streams()
    log_to_console(os.environ.get(JOB_LABEL_VARIABLE, ""))
    with redact_traceback():
        return exit_code_of(lambda: _dispatch(arguments))


def exit_code_of(work: Callable[[], int]) -> int:
    """Do `work`, and turn its expected errors into a message and an exit code."""
    try:
        return work()
    except RlxError as error:
        log.error("%s", error)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, say `head`, has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if not is_disk_full(error):
            raise
        log.error("%s", explain(error))
        return 1


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(USAGE)
        return 0
    command, *rest = arguments
    if command == "--version":
        from importlib.metadata import version

        print(f"rlx {version('rlx')}")
        return 0
    if command not in COMMANDS:
        hint = suggest(command, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise InputError(f"Unknown command {command}.{hint}")
    if command in _TAKING_SETTINGS:
        rest = concealed_words(rest)
    return importlib.import_module(f"rlx.cli.commands.{command}").main(rest)

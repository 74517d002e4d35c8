"""The `rlx` command: it picks a subcommand, and turns errors into exit codes."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from rlx.config.words import concealed_words
from rlx.errors import InputError, RlxError, explain, is_disk_full, suggest
from rlx.system.console import (
    JOB_LABEL_VARIABLE,
    log_to_console,
    open_closed_streams,
    redact_traceback,
)

# Each command is the function `main` of the module rlx.cli.commands.NAME. Only the chosen one is
# imported, which keeps --help fast and torch out of `rlx plot`.
COMMANDS = {
    "train": "Train an agent: rlx train env=pacman algo=a2c n_envs=8 (-m sweeps)",
    "tune": "Find settings that hold on new seeds: rlx tune env=Acrobot-v1 algo=ppo",
    "resume": "Continue a run, sweep or search: rlx resume RUN [total_timesteps=N]",
    "fork": "Continue from a checkpoint in a new folder: rlx fork RUN [key=value...]",
    "plot": "Draw curves from Monitor logs, rlx's or anyone's: rlx plot PATH...",
    "eval": "Score a policy: rlx eval RUN [episodes=N] [checkpoint=latest|best|STEP]",
    "record": "Record a video: rlx record RUN [out=FILE.mp4|FILE.gif]",
    "export": "Write a policy as one ONNX or C file, and check it: rlx export RUN [out=FILE.c]",
    "status": "List runs with their state, progress, speed and score: rlx status [PATH]",
    "report": "Compare configurations over seeds: rlx report PATH... [out=FILE.html]",
    "sync": "Send runs to W&B or MLflow afterwards: rlx sync PATH... [logger=wandb]",
    "check": "Test an environment before training on it: rlx check env=module:Id",
    "doctor": "Check this machine and say how to fix what does not work",
    "completion": 'Set up Tab completion: eval "$(rlx completion bash)", or zsh',
}
# These commands take keys of a run, whose values may be secrets. `train` and `tune` hide their own.
_COMMANDS_WITH_SETTINGS = ("resume", "fork", "eval", "record", "export", "sync", "check")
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
    """Run the command in `sys.argv` and exit. This is the entry point of the `rlx` script."""
    sys.exit(main(sys.argv[1:]))


def main(arguments: list[str]) -> int:
    """Run one command, and return its exit code."""
    open_closed_streams()
    log_to_console(os.environ.get(JOB_LABEL_VARIABLE, ""))
    with redact_traceback():
        return exit_code_of(lambda: _dispatch(arguments))


def exit_code_of(work: Callable[[], int]) -> int:
    """Call `work` and return its exit code. An expected error becomes a message and a code."""
    try:
        return work()
    except RlxError as error:
        log.error("%s", error)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Without this, Python's last flush would fail too.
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
    if command in _COMMANDS_WITH_SETTINGS:
        rest = concealed_words(rest)
    return importlib.import_module(f"rlx.cli.commands.{command}").main(rest)

"""The `rlx completion` command: a script for the shell, and the completions that it asks for."""

import importlib
import typing
from typing import Literal

from rlx.cli.arguments import exit_on_help
from rlx.cli.main import COMMANDS
from rlx.cli.train_help import group_choices, key_groups
from rlx.config.schema import RESUMABLE_KEYS
from rlx.config.settings import defaults
from rlx.config.sweeps import TuneConfig
from rlx.errors import InputError

USAGE = """\
usage: rlx completion bash|zsh

Prints the script that completes commands, keys and values with Tab. In ~/.bashrc, or in ~/.zshrc
after compinit:

  eval "$(rlx completion bash)\""""

_BOOLEANS = ["true", "false"]
_SCRIPTS = {
    # Bash replaces only what follows the last = or : of a word.
    "bash": """\
_rlx() {
    local line=${COMP_LINE:0:COMP_POINT}
    local word=${line##* } found
    local kept=${word%"$2"}
    COMPREPLY=()
    while IFS= read -r found; do
        COMPREPLY+=("${found#"$kept"}")
        [[ $found == *= ]] && compopt -o nospace 2> /dev/null
    done < <("$1" completion --line "$line" 2> /dev/null)
    [[ $word == *=* || $line != *" "*" "* ]] || compopt -o plusdirs 2> /dev/null
    return 0
}
complete -o default -F _rlx rlx""",
    "zsh": """\
_rlx() {
    local -a found
    found=(${(f)"$(${words[1]} completion --line "${words[1,CURRENT]}" 2> /dev/null)"})
    compadd -Q -S '' -- ${(M)found:#*=}
    compadd -Q -- ${found:#*=}
    if (( CURRENT > 2 )); then
        compset -P '*='
        _files
    fi
}
compdef _rlx rlx""",
}
# The prefixes of the keys of `rlx train` that each command takes, besides its own options.
_TRAIN_KEYS = {
    **dict.fromkeys(["train", "tune", "fork", "status", "plot", "report"], ("",)),
    **dict.fromkeys(["check", "eval", "record", "export"], ("env",)),
    "resume": RESUMABLE_KEYS,
    "sync": ("logger",),
}


def main(arguments: list[str]) -> int:
    """Print a shell's script. With --line, print the completions of that command line instead."""
    if len(arguments) == 2 and arguments[0] == "--line":
        for word in completions(arguments[1]):
            print(word)
        return 0
    exit_on_help(arguments, USAGE)
    if len(arguments) != 1 or arguments[0] not in _SCRIPTS:
        raise InputError("Name the shell: rlx completion bash, or rlx completion zsh.")
    print(_SCRIPTS[arguments[0]])
    return 0


def completions(line: str) -> list[str]:
    """Return what the last word of a command line may become: a command, `key=` or `key=value`."""
    words = line.split()[1:]
    partial = words.pop() if words and not line.endswith(" ") else ""
    if not words:
        choices = list(COMMANDS)
    elif words[0] == "completion":
        choices = list(_SCRIPTS)
    elif words[0] not in COMMANDS:
        choices = []
    elif "=" not in partial:
        choices = [f"{key}=" for key in _keys(words[0], words[1:])]
    else:
        keys, key = _keys(words[0], words[1:]), partial.partition("=")[0]
        values = keys.get(key, [])
        if key == "env" and key in keys:
            from rlx.config.recipes import tuned_ids

            values = [*values, *tuned_ids()]
        choices = [f"{key}={value}" for value in values]
    return sorted({choice for choice in choices if choice.startswith(partial)})


def _keys(command: str, words: list[str]) -> dict[str, list[str]]:
    """Return each key of a command, with its possible values if there are only a few."""
    help_lines = [line for group in key_groups(words).values() for line in group]
    train_keys: dict[str, list[str]] = {}
    for key, _, default in (line.split()[0].partition("=") for line in help_lines):
        train_keys[key] = _BOOLEANS if default in _BOOLEANS else []
    train_keys |= group_choices()
    prefixes = _TRAIN_KEYS.get(command, ())
    keys = {key: values for key, values in train_keys.items() if key.startswith(prefixes)}
    if command == "tune":
        keys |= _option_keys(TuneConfig, "tune.")
    if command in ("train", "tune", "resume"):
        keys["parallel"] = ["auto"]
    else:
        module = importlib.import_module(f"rlx.cli.commands.{command}")
        if options := getattr(module, f"{command.capitalize()}Options", None):
            keys |= _option_keys(options)
    return keys


def _option_keys(options: type, prefix: str = "") -> dict[str, list[str]]:
    types = typing.get_type_hints(options)
    return {prefix + key: _possible_values(types[key]) for key in defaults(options)}


def _possible_values(annotation: object) -> list[str]:
    if annotation is bool:
        return _BOOLEANS
    if typing.get_origin(annotation) is Literal:
        return list(map(str, typing.get_args(annotation)))
    return [value for part in typing.get_args(annotation) for value in _possible_values(part)]

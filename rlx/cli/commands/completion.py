"""`rlx completion`: the shell's script, and the answers that it asks for."""

import importlib
import typing
from typing import Any, Literal

from rlx.cli.arguments import exit_on_help
from rlx.cli.main import COMMANDS
from rlx.cli.train_help import group_choices, key_groups
from rlx.config.changes import SAFE
from rlx.config.sweeps import TuneConfig
from rlx.config.validation import defaults
from rlx.errors import InputError

USAGE = """\
usage: rlx completion bash|zsh

Prints the script that completes commands, keys and values with Tab. In ~/.bashrc, or in ~/.zshrc
after compinit:

  eval "$(rlx completion bash)\""""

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
# The keys of `rlx train` that a command takes besides its own options, by how they begin.
_TRAIN_KEYS = {
    **dict.fromkeys(["train", "tune", "fork", "status", "plot", "report"], ("",)),
    **dict.fromkeys(["check", "eval", "record", "export"], ("env",)),
    "resume": SAFE,
    "sync": ("logger",),
}


def main(arguments: list[str]) -> int:
    """Print a shell's script, or with --line the words that could end that command line."""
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
    """The commands, `key=` or `key=value` that the last word of a line may become."""
    _, *earlier, word = [*line.split(), *[""] * line.endswith(" ")] if " " in line else ["", ""]
    if not earlier:
        choices = list(COMMANDS)
    elif earlier[0] == "completion":
        choices = list(_SCRIPTS)
    elif earlier[0] not in COMMANDS:
        choices = []
    else:
        keys, key = _keys(earlier[0], earlier[1:]), word.partition("=")[0]
        choices = [f"{each}=" for each in keys]
        if "=" in word:
            if key == "env" and key in keys:
                from rlx.config.tuned import tuned_ids

                keys[key] = [*keys[key], *tuned_ids()]
            choices = [f"{key}={value}" for value in keys.get(key, [])]
    return sorted({each for each in choices if each.startswith(word)})


def _keys(command: str, words: list[str]) -> dict[str, list[str]]:
    """Each key of a command, with its values where they are few."""
    lines = [line for group in key_groups(words).values() for line in group]
    typical = dict(line.split()[0].split("=", 1) for line in lines)
    flags = {key: ["true", "false"] * (typical[key] in ("true", "false")) for key in typical}
    starts = _TRAIN_KEYS.get(command, ())
    keys = {key: each for key, each in (flags | group_choices()).items() if key.startswith(starts)}
    if command == "tune":
        types = typing.get_type_hints(TuneConfig)
        keys |= {f"tune.{key}": _values(types[key]) for key in defaults(TuneConfig)}
    if command in ("train", "tune", "resume"):
        keys["parallel"] = ["auto"]
    else:
        module = importlib.import_module(f"rlx.cli.commands.{command}")
        if options := getattr(module, f"{command.capitalize()}Options", None):
            types = typing.get_type_hints(options)
            keys |= {key: _values(types[key]) for key in defaults(options)}
    return keys


def _values(annotation: Any) -> list[str]:
    if annotation is bool:
        return ["true", "false"]
    if typing.get_origin(annotation) is Literal:
        return list(map(str, typing.get_args(annotation)))
    return [value for part in typing.get_args(annotation) for value in _values(part)]

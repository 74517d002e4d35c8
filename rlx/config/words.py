"""Reading a command's words: key=value in Hydra's grammar, and the flags of `rlx train`.

Every command imports this module, so it imports Hydra and the schema only where it needs them.
"""

import functools
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlx.config.secrets import concealed, forget_held_secrets, looks_secret
from rlx.errors import InputError, suggest
from rlx.system.console import warn_once

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

_SHORT_FLAGS = {
    "-m": "--multirun",
    "-r": "--run",
    "-c": "--cfg",
    "-p": "--package",
    "-i": "--info",
    "-cd": "--config-dir",
    "-cn": "--config-name",
}
_SWITCHES = ("--multirun", "--run", "--resolve", "--hydra-help", "--version")
FILE_FLAGS = ("--config-dir", "--config-name")
_FLAGS_WITH_VALUE = ("--cfg", "--package", *FILE_FLAGS)
_BARE_VALUE = r"([\w./:-]|[^\x00-\x7f])+"


@dataclass(frozen=True)
class Command:
    """The arguments of `rlx train` or `rlx tune`, split into Hydra's flags and key=value words."""

    typed: str  # the whole command line, without its secrets
    flags: dict[str, str | None]
    overrides: list[str]

    @classmethod
    def parse(cls, arguments: Sequence[str], command: str = "train") -> "Command":
        """Split a command's arguments. Unlike Hydra's parser, this takes flags between words."""
        arguments = [concealed_word(argument) for argument in arguments]
        flags: dict[str, str | None] = {}
        overrides, rest = [], list(arguments)
        while rest:
            argument = rest.pop(0)
            if argument.startswith("-"):
                name, value = _take_flag(argument, rest)
                flags[name] = value
            elif "=" in argument or argument.startswith("~"):
                overrides.append(hydra_spelling(argument))
            else:
                raise _positional_error(argument)
        if "--resolve" in flags and "--cfg" not in flags:
            raise InputError("--resolve goes with --cfg. Add --cfg job.")
        warn_of_repeated_groups(overrides)
        return cls(shlex.join(["rlx", command, *arguments]), flags, overrides)

    @classmethod
    def of_line(cls, typed: str) -> "Command":
        """Parse a command line that a sweep has recorded."""
        _, command, *arguments = shlex.split(typed)
        return cls.parse(arguments, command)

    @property
    def config_name(self) -> str:
        """The name of the primary YAML file."""
        return self.flags.get("--config-name") or "config"

    @property
    def file_flags(self) -> list[str]:
        """The arguments that say where the user's YAML files are."""
        values = {flag: value for flag in FILE_FLAGS if (value := self.flags.get(flag))}
        return [argument for pair in values.items() for argument in pair]

    @property
    def only_shows(self) -> bool:
        """Whether a flag asks for something to be printed, in place of training."""
        return any(flag in self.flags for flag in ("--cfg", "--info", "--hydra-help", "--version"))

    def repeating(self, overrides: list[str]) -> str:
        """Return the command that trains one job of this sweep by itself."""
        # If a YAML file made this a sweep, the job still needs that file's other settings.
        swept_by_file = "--multirun" not in self.flags and self.typed.startswith("rlx train")
        swept_by_file |= any("search=" in word for word in overrides)
        mode = ["hydra.mode=RUN"] if swept_by_file else []
        return shlex.join(["rlx", "train", *self.file_flags, *overrides, *mode])


def _take_flag(argument: str, rest: list[str]) -> tuple[str, str | None]:
    """Return a flag's long name and its value, which may have to be taken from `rest`."""
    name, _, value = argument.partition("=")
    name = _SHORT_FLAGS.get(name, name)
    if name in _SWITCHES:
        return name, None
    has_next = bool(rest) and not rest[0].startswith("-")
    if name == "--info":  # its value is optional
        return name, value or (rest.pop(0) if has_next and "=" not in rest[0] else None)
    if name in ("-sc", "--shell-completion"):  # --hydra-help lists it
        raise InputError(f"Hydra's {name} does not work with rlx. Use: rlx completion bash")
    if name not in _FLAGS_WITH_VALUE:
        raise flag_error([argument, *rest], _keys_of_every_run())
    if not (value or has_next):
        raise InputError(f"{name} needs a value after it. See rlx train --help.")
    return name, value or rest.pop(0)


def _keys_of_every_run() -> list[str]:
    from rlx.config.schema import SECTIONS, TrainConfig
    from rlx.config.settings import defaults

    dotted = [f"{name}.{key}" for name, cls in SECTIONS.items() for key in defaults(cls)]
    return ["env", "algo", "hardware", *defaults(TrainConfig), *dotted]


def _positional_error(argument: str) -> InputError:
    remedy = "Write the whole of a value with spaces in quotes; `rlx train --help` lists the keys."
    if os.path.isfile(os.path.join(argument, "run.json")):
        remedy = f"To continue that run: rlx resume {shlex.quote(argument)}"
    elif os.sep in argument or os.path.exists(argument):
        remedy = "The run's folder is hydra.run.dir=FOLDER; your YAML files, --config-dir FOLDER."
    return InputError(f"Cannot read {argument}: rlx train takes only key=value. {remedy}")


def flag_error(arguments: list[str], keys: Collection[str]) -> InputError:
    """Return the error for `--window 50` at the start of `arguments`: rlx takes `window=50`."""
    flag, *rest = arguments
    key, _, value = flag.lstrip("-").partition("=")
    key = key.replace("-", "_")
    if not value:
        value = rest[0] if rest and not rest[0].startswith("-") and "=" not in rest[0] else "true"
    remedy = f" Write {key}={value}." if key in keys else suggest(key, keys)
    return InputError(f"{flag} is not a flag: options are written key=value.{remedy}")


def warn_of_repeated_groups(words: list[str]) -> None:
    """Warn if a group is chosen twice, since only the last choice counts."""
    for group in "env", "algo", "hardware":
        chosen = [word for word in words if word.startswith(f"{group}=")]
        for word in chosen[:-1]:
            last = chosen[-1]
            both = {word, last} == {"hardware=gpu", "hardware=slurm"}
            remedy = "For both, write hardware=slurm hardware.gpus=1." if both else "Drop one."
            if word != last:
                warn_once(f"{word} has no effect, since {last} comes after it. {remedy}")


# One word.


def key_of(word: str) -> str:
    """Return the key of a key=value word, without Hydra's + or ~."""
    return word.lstrip("+~").partition("=")[0]


def parse_words(words: Iterable[str]) -> dict[str, Any]:
    """Return the value of each key=value word. The last mention of a key counts."""
    values = {}
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        if not equals:
            raise InputError(f"Cannot read {word}. Write it as key=value.")
        values[key] = parse_value(key, text)
    return values


def parse_value(key: str, text: str) -> Any:
    """Read a value by Hydra's grammar. Anything unreadable stays text, for the schema to judge."""
    override = _try_to_parse(f"{key}={text}")
    return text if override is None or override.is_sweep_override() else override.value()


def as_word(value: Any) -> str:
    """Write a plain value in Hydra's grammar. It is the inverse of `parse_value`."""
    if isinstance(value, list):
        return f"[{','.join(map(as_word, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{as_word(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return "null" if value is None else repr(value).lower()
    if re.fullmatch(r"[\w.-]+", value, re.ASCII) and parse_value("key", value) == value:
        return value
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(value, Quote.single).with_quotes()


@functools.lru_cache(maxsize=1024)  # a sweep has the same words in many jobs
def hydra_spelling(word: str) -> str:
    """Add the `+` or the quotes that Hydra needs, where the user's meaning is clear without."""
    key, equals, value = word.partition("=")
    if not equals:
        return word
    key = _with_hydra_prefix(key, value)
    word = f"{key}={value}"
    if not value or value[0] in "[{'\"" or _try_to_parse(word):
        return word
    # Hydra's grammar has only ASCII letters, but Zürich,Bern is still a sweep over two values.
    if re.fullmatch(rf"{_BARE_VALUE}(,{_BARE_VALUE})+", value):
        return f"{key}={','.join(as_word(parse_value('key', part)) for part in value.split(','))}"
    if re.match(r"\w+\(", value):  # a mistake in range(...) or the like, for Hydra to report
        return word
    return "{}='{}'".format(key, value.replace("'", "\\'"))


def _with_hydra_prefix(key: str, value: str) -> str:
    from rlx.config.schema import traits_of

    bare_key = key.lstrip("+")
    if bare_key == "callbacks" and not value.startswith("{"):
        return "+callbacks" if key == bare_key else key  # it chooses a user's callbacks/NAME.yaml
    if key == "+algo._target_":
        return bare_key  # Hydra's users expect to have to add this key
    return f"++{bare_key}" if traits_of(bare_key).free_form else key


def _try_to_parse(word: str) -> "Override | None":
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_override(word)
    except HydraException:
        return None


# Secrets in words.


def concealed_words(words: Iterable[str]) -> list[str]:
    """Conceal the secrets in the words of a new command."""
    forget_held_secrets()
    return [concealed_word(word) for word in words]


def concealed_word(word: str, *, hold: bool = True) -> str:
    """Replace each secret that is written out in a key=value word by a reference.

    `hold` is as in `secrets.concealed`.
    """
    key, equals, text = word.partition("=")
    may_have_secret = "://" in text or any(map(looks_secret, re.findall(r"[\w-]+", word)))
    if not equals or word.startswith("-") or not may_have_secret:
        return word
    override = _try_to_parse(f"key={text}")
    texts = override.sweep_string_iterator() if override and override.is_choice_sweep() else [text]
    values = [parse_value("key", choice) for choice in texts]
    hidden = [concealed(value, key_of(word), hold=hold) for value in values]
    return word if hidden == values else f"{key}={','.join(map(as_word, hidden))}"


def masked_word(word: str) -> str:
    """Conceal the secrets in a recorded word, for display. This sets no variable."""
    return concealed_word(word, hold=False)


def masked_command(command: str) -> str:
    """Conceal the secrets in a recorded command line, for display."""
    try:
        words = shlex.split(command)
    except ValueError:
        return command
    masked = [masked_word(word) for word in words]
    return command if masked == words else shlex.join(masked)

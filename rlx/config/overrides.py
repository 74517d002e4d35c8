"""Reading one key=value word."""

import re
import shlex
from collections.abc import Collection, Iterable
from typing import Any

from rlx.config.secrets import concealed, looks_secret, start_holding_anew
from rlx.errors import InputError, suggest
from rlx.system.console import warn_once


def flag_error(arguments: list[str], keys: Collection[str]) -> InputError:
    """The error for `--window 50`, which is spelled `window=50` here."""
    flag, *rest = arguments
    key, _, value = flag.lstrip("-").partition("=")
    key = key.replace("-", "_")
    if not value:
        value = rest[0] if rest and not rest[0].startswith("-") and "=" not in rest[0] else "true"
    remedy = f" Write {key}={value}." if key in keys else suggest(key, keys)
    return InputError(f"{flag} is not a flag: options are written key=value.{remedy}")


def warn_of_repeated_groups(words: list[str]) -> None:
    """Warn where a group is chosen twice, which reads as if both choices held."""
    for group in "env", "algo", "hardware":
        chosen = [word for word in words if word.startswith(f"{group}=")]
        for word in chosen[:-1]:
            last = chosen[-1]
            both = {word, last} == {"hardware=gpu", "hardware=slurm"}
            remedy = "For both, write hardware=slurm hardware.gpus=1." if both else "Drop one."
            if word != last:
                warn_once(f"{word} has no effect, since {last} comes after it. {remedy}")


def key_of(override: str) -> str:
    """The key of a key=value word, without Hydra's + or ~."""
    return override.lstrip("+~").partition("=")[0]


def concealed_words(words: Iterable[str]) -> list[str]:
    """The words of a new command, each as `concealed_word` gives it."""
    start_holding_anew()
    return list(map(concealed_word, words))


def masked_command(command: str) -> str:
    """A recorded command for showing. That of an old run may have a secret written out."""
    try:
        words = shlex.split(command)
    except ValueError:
        return command
    masked = list(map(masked_word, words))
    return command if masked == words else shlex.join(masked)


def masked_word(word: str) -> str:
    """A recorded word for showing. Unlike `concealed_word`, this sets no variable."""
    return concealed_word(word, hold=False)


def concealed_word(word: str, *, hold: bool = True) -> str:
    """A key=value word, with a reference in place of each secret that is written out in it."""
    key, equals, text = word.partition("=")
    if (
        not equals
        or word.startswith("-")
        or not ("://" in text or any(map(looks_secret, re.findall(r"[\w-]+", word))))
    ):
        return word
    values = _swept_values(text) or [parse_value("key", text)]
    hidden = [concealed(each, key_of(word), hold=hold) for each in values]
    return word if hidden == values else f"{key}={','.join(map(as_word, hidden))}"


def _swept_values(text: str) -> list[Any]:
    """The values of `a,b`; none if the text is not such a list."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return []
    choices = override.sweep_string_iterator() if override.is_choice_sweep() else []
    return [parse_value("key", each) for each in choices]


def as_word(value: Any) -> str:
    """Write a plain value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(as_word, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{as_word(each)}' for key, each in value.items())}}}"
    if not isinstance(value, str):
        return "null" if value is None else repr(value).lower()
    if re.fullmatch(r"[\w.-]+", value, re.ASCII) and parse_value("key", value) == value:
        return value
    from hydra.core.override_parser.types import Quote, QuotedString

    return QuotedString(value, Quote.single).with_quotes()


def parse_value(key: str, text: str) -> Any:
    """Read a value by Hydra's grammar; what it cannot read stays text, for the schema to judge."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        override = OverridesParser.create().parse_override(f"{key}={text}")
    except HydraException:
        return text
    return text if override.is_sweep_override() else override.value()

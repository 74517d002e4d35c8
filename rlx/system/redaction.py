"""Removing secrets from text that is about to be shown or logged."""

import os
import re

# The password in scheme://user:password@host.
URI_PASSWORD = re.compile(r"(://(?:\$\{[^}]*\}|[^/\s:@$])*:)(?!\d+[/?])(\S+)(?=@)")
# Shorter values would match all over a log by accident.
_SHORTEST = 4
_SHORTEST_INSIDE_A_WORD = 8

_variables: set[str] = set()


def watch_variable(name: str) -> None:
    """Treat the value of an environment variable as a secret from now on."""
    _variables.add(name)


def watched_secrets() -> dict[str, str]:
    """Return the text of each known secret, longest first, mapped to its variable's name."""
    found = {os.environ[name]: name for name in sorted(_variables) if name in os.environ}
    for value, name in list(found.items()):
        found |= {match[2]: name for match in URI_PASSWORD.finditer(value)}
    by_length = sorted(found, key=len, reverse=True)
    return {value: found[value] for value in by_length if len(value) >= _SHORTEST}


def redact(text: str) -> str:
    """Replace each known secret with ${VARIABLE}, and the password of any URI with ***."""
    for value, name in watched_secrets().items():
        pattern = re.escape(value)
        if len(value) < _SHORTEST_INSIDE_A_WORD:
            pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
        text = re.sub(pattern, f"${{{name}}}", text)
    return URI_PASSWORD.sub(lambda match: match[0] if "${" in match[2] else f"{match[1]}***", text)


def holds_secret(data: bytes) -> bool:
    """Return True if `data`, such as a pickle, contains the text of a known secret."""
    return any(os.fsencode(value) in data for value in watched_secrets())

"""Numbers and names as people read them."""

import json
import math
import re
from collections.abc import Sequence

# What is said of an evaluation in which some episodes did not end. Its score lacks their rest.
CUT = "cut at eval.max_steps"
# Five digits or more, and no part of a longer word, such as a version or a file's name.
_LONG_DECIMAL = re.compile(r"(?<![^\W_])(?<![./])(?=[\d.]{6})\d+\.\d+(?:e[-+]?\d+)?(?![\w./])")


def short_number(value: float, digits: int = 3) -> str:
    """A number in short, such as 200k or 1.5M."""
    value = float(f"{value:.{digits}g}")
    for size, suffix in ((1e12, ""), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.{digits}g}{suffix}" if suffix else f"{value:g}"
    return f"{value + 0:.{max(digits, 3)}g}"


def score(value: float | None) -> str:
    """A score with as many digits as are worth reading."""
    if value is None or math.isnan(value):
        return "-"
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.1f}" if 10 <= abs(value) < 1000 else f"{value:.3g}"


def marked_cut(text: str, is_cut: object) -> str:
    """A score's text, with a mark if episodes of its evaluation were cut."""
    return f"{text} (cut)" if is_cut else text


def rounded_numbers(texts: Sequence[str]) -> dict[str, str]:
    """Each text with its long decimals cut to 3 digits, or to as many as keep the texts apart."""

    def rounded(text: str, digits: int) -> str:
        def shorten(number: re.Match[str]) -> str:
            value = float(number[0])
            # A discount of 0.99995 is not 1.
            nines = len(re.match(r"0\.(9*)|", number[0])[1] or "")  # type: ignore[index]
            short = f"{float(f'{value:.{max(digits, nines + 2)}g}'):.15g}"
            return short if len(short) < len(number[0]) else number[0]

        return _LONG_DECIMAL.sub(shorten, text)

    for digits in range(3, 16):
        short = {text: rounded(text, digits) for text in texts}
        if len(set(short.values())) == len(short):
            return short
    return {text: text for text in texts}


def duration(seconds: float) -> str:
    """Seconds in the unit that suits them."""
    unit, size = time_unit(seconds)
    return f"{short_number(seconds / size)} {unit}"


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit that suits a span of time, and its length in seconds."""
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 180 else ("s", 1)


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 step" or "2,000 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(name: object) -> str:
    """Spell out control characters, and the bytes of a file name that is not UTF-8."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(name)
    )


def strict_json(value: object) -> str:
    """Dataclasses and plain values as JSON. NaN and Infinity, which it lacks, become text."""
    return json.dumps(json.loads(json.dumps(value, default=vars), parse_constant=str), indent=2)


def tick_labels(values: Sequence[float]) -> list[str]:
    """Short labels for round ticks, with the digits it takes to keep them exact."""
    largest = max(map(abs, values), default=0.0)
    # Rounding error can leave the tick at zero a hair beside it.
    values = [0.0 if abs(value) < largest * 1e-12 else value for value in values]
    return [short_number(value, digits=10) for value in values]

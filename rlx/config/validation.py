"""Declaring typed settings, and turning plain values into them with readable errors."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from rlx.errors import InputError, suggest

T = TypeVar("T")


def _no_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _whole_number(value: Any) -> Any:
    # YAML leaves 1e6 as text.
    if isinstance(value, str):
        try:
            return int(value) if value.isdigit() else float(value)
        except ValueError:
            raise ValueError("expected a whole number such as 100000 or 1e6") from None
    return _no_booleans(value)


Integer = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[Integer, Field(ge=0)]
PositiveCount = Annotated[Integer, Field(ge=1)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_booleans)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


def matching(pattern: str, expected: str) -> AfterValidator:
    """A validator for text that must match `pattern`, which `expected` puts in words."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(check)


def setting(default: Any, help: str) -> Any:
    """A field of a section, with the line of help that `--help` shows for it."""
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, metadata={"help": help})
    return dataclasses.field(default=default, metadata={"help": help})


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Make a frozen dataclass of settings for `validate` to fill."""
    cls.__pydantic_config__ = ConfigDict(  # type: ignore[attr-defined]
        extra="forbid", coerce_numbers_to_str=True
    )
    return dataclasses.dataclass(frozen=True, kw_only=True)(cls)


def validate(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build a section from plain values; `prefix` is its place among the user's keys."""
    known = [prefix + field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    for key in (f"{prefix}{name}" for name in values):
        if key not in known:
            hint = suggest(key, known) or f" The keys are {', '.join(known)}."
            raise InputError(f"Unknown key {key}.{hint}")
    try:
        return validator(cls).validate_python(dict(values))  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        raise InputError("\n".join(_explain(error, values, prefix))) from None


@functools.cache
def validator(cls: type) -> pydantic.TypeAdapter[Any]:
    """What checks a section's values. It takes far longer to build than to use."""
    return pydantic.TypeAdapter(cls)


def _explain(
    error: pydantic.ValidationError, values: Mapping[str, Any], prefix: str
) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            reason = reason.replace("Input should be", "expected")
            reasons.setdefault(str(problem["loc"][0]), []).append(reason)
        else:
            yield reason
    for key, found in reasons.items():
        yield f"{prefix}{key}={values.get(key)} is not valid: {', or '.join(dict.fromkeys(found))}."


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def defaults(cls: type) -> dict[str, Any]:
    """The default of each setting of a section."""
    return {
        field.name: field.default
        if field.default_factory is dataclasses.MISSING
        else field.default_factory()
        for field in dataclasses.fields(cls)
        if "help" in field.metadata
    }


def describe(cls: type, prefix: str = "") -> Iterator[str]:
    """One line of help for each setting of a section."""
    helps = {field.name: field.metadata.get("help") for field in dataclasses.fields(cls)}
    for name, default in defaults(cls).items():
        shown = str(default).lower() if isinstance(default, bool) else default
        key = f"{prefix}{name}={'' if default is None else shown}"
        yield f"  {key:<30} {helps[name]}"


def merged(base: Any, over: Any) -> Any:
    """Nested settings, with those of `over` in place of the same ones in `base`."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}

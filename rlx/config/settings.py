"""Declaring keys as the fields of dataclasses, and validating plain values against them.

A key is one field. The field holds all that rlx knows about the key: its type, its default, its
line of help, its `Traits`, its limit, and what it `Needs` in order to have an effect:

    keep: PositiveCount = setting(3, "How many checkpoints to keep.", affects_scores=False)
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeVar, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from rlx.errors import InputError, suggest

T = TypeVar("T")

_NOTE = {"traits": {"is_note": True, "affects_scores": False}}  # the metadata of a `note`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """How the rest of rlx treats a key. The defaults are the cautious choice for a new key."""

    # `rlx resume` may change it. Any other key needs `rlx fork`.
    resumable: bool = False
    # With another value, a checkpoint's networks, statistics, buffer or logs would not fit.
    fixed_by_checkpoint: bool = False
    # Runs that differ in it are different experiments.
    affects_scores: bool = True
    # If it affects scores, a change in the middle of a run is recorded as part of the experiment.
    tracked_in_history: bool = True
    # Evaluations from before a change cannot be compared with those after it.
    changes_evaluation: bool = False
    # Even a valid value could fail to build the environment or the model, so a sweep tries it.
    affects_build: bool = True
    # It may hold a secret, which is stored as a reference (see secrets.py).
    may_hold_secret: bool = False
    # Its value goes to the user's own code. It may hold a secret, and any text could be one.
    for_user_code: bool = False
    # It is a mapping that takes any keys, so a new one needs no `+` on the command line.
    free_form: bool = False
    # It says which task an environment is.
    names_task: bool = False
    # Its value may be a schedule, such as lin_3e-4.
    is_schedule: bool = False
    # The user cannot set it: it records where other values came from.
    is_note: bool = False


@dataclasses.dataclass(frozen=True)
class Needs:
    """A condition on the whole config, without which a key has no effect.

    If the key is set and the condition fails, rlx warns "KEY COMPLAINT", or refuses the run.
    """

    # Takes the TrainConfig. It is untyped so that it can read the keys of its own algorithm.
    condition: Callable[[Any], object]
    complaint: str
    refuse: bool = False


def setting(
    default: Any, help: str, *, limit: int = 0, needs: Needs | str = "", **traits: bool
) -> Any:
    """Declare a key.

    A value above `limit` is refused as a typo. `needs` may be a word, such as "algo.use_sde=true",
    for a key that has no effect while that other key is unset or false. `traits` are the fields
    of `Traits`.
    """
    if needs and isinstance(needs, str):
        needs = Needs(
            operator.attrgetter(needs.partition("=")[0]), f"has no effect without {needs}."
        )
    Traits(**traits)  # raises for a misspelt trait
    metadata = {"help": help, "limit": limit, "needs": needs, "traits": traits}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def new_default(default: Any) -> Any:
    """Give an inherited key another default. It keeps its help and its traits."""
    return dataclasses.field(default=default, metadata={"inherits": True})


def group(title: str, **traits: bool) -> Any:
    """Declare a field that holds a section. Its keys inherit these traits."""
    Traits(**traits)  # raises for a misspelt trait
    return dataclasses.field(metadata={"title": title, "traits": traits})


def note(**options: Any) -> Any:
    """Declare a field that rlx fills in itself. The options are those of `dataclasses.field`."""
    return dataclasses.field(metadata=_NOTE, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def section(cls: type[T]) -> type[T]:
    """Make a class into a frozen dataclass of keys, which `validate` can fill."""
    for name, field in vars(cls).items():
        if isinstance(field, dataclasses.Field) and "inherits" in field.metadata:
            inherited = (getattr(base, "__dataclass_fields__", {}) for base in cls.__mro__[1:])
            field.metadata = next(fields[name] for fields in inherited if name in fields).metadata
    cls.__pydantic_config__ = ConfigDict(  # type: ignore[attr-defined]
        extra="forbid", coerce_numbers_to_str=True
    )
    return dataclasses.dataclass(frozen=True, kw_only=True)(cls)


# The types of keys.


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _parse_whole_number(value: Any) -> Any:
    if isinstance(value, str):  # YAML leaves 1e6 as text
        try:
            return int(value) if value.isdigit() else float(value)
        except ValueError:
            raise ValueError("expected a whole number such as 100000 or 1e6") from None
    return _refuse_boolean(value)


Integer = Annotated[int, BeforeValidator(_parse_whole_number)]
Count = Annotated[Integer, Field(ge=0)]
PositiveCount = Annotated[Integer, Field(ge=1)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_boolean)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


def matching(pattern: str, expected: str) -> AfterValidator:
    """Return a validator for text that must match `pattern`. `expected` describes it in words."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(check)


# Working with sections.


def validate(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build a section from plain values. Errors put `prefix`, such as "eval.", before each key."""
    fields = {prefix + field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for key in (f"{prefix}{name}" for name in values):
        if key not in fields:
            known = [name for name, field in fields.items() if field.metadata != _NOTE]
            hint = suggest(key, known) or f" The keys are {', '.join(known)}."
            raise InputError(f"Unknown key {key}.{hint}")
    try:
        return validator(cls).validate_python(dict(values))  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        raise InputError("\n".join(_error_lines(error, values, prefix))) from None


@functools.cache
def validator(cls: type) -> pydantic.TypeAdapter[Any]:
    """Return pydantic's validator for a section, which takes far longer to build than to use."""
    return pydantic.TypeAdapter(cls)


def _error_lines(
    error: pydantic.ValidationError, values: Mapping[str, Any], prefix: str
) -> Iterator[str]:
    """Yield one line for each invalid key. Pydantic reports each member of a union separately."""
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


def default_of(field: dataclasses.Field[Any]) -> Any:
    """Return a field's default value."""
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def defaults(cls: type) -> dict[str, Any]:
    """Return the default of each key that a user can set in a section."""
    fields = dataclasses.fields(cls)
    return {field.name: default_of(field) for field in fields if "help" in field.metadata}


def describe(cls: type, prefix: str = "") -> Iterator[str]:
    """Yield one line of `--help` for each key of a section."""
    helps = {field.name: field.metadata.get("help") for field in dataclasses.fields(cls)}
    for name, default in defaults(cls).items():
        shown = str(default).lower() if isinstance(default, bool) else default
        key = f"{prefix}{name}={'' if default is None else shown}"
        yield f"  {key:<30} {helps[name]}"


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values under dotted keys. An empty mapping counts as a value."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merged(base: Any, changes: Any) -> Any:
    """Return nested values `base`, with those in `changes` taking their place."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}

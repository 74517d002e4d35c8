"""The `logger` keys, and the registry of trackers."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from rlx.config.validation import Positive, section, setting, validate
from rlx.errors import InputError, suggest

# It is always written, so choosing it alone turns the trackers off.
TENSORBOARD = "tensorboard"


@section
class TrackerConfig:
    """What every tracker has."""

    timeout: Positive = setting(60.0, "Seconds that a finished run waits for the tracker.")


@section
class WandbConfig(TrackerConfig):
    """The `logger.wandb` keys."""

    project: str | None = setting(None, "Default: that of W&B's own settings, or rlx.")
    entity: str | None = setting(None, "The team or user. Default: that of your login.")
    group: str | None = setting(None, "Default: one for each sweep.")
    offline: bool = setting(False, "Write to the run's trackers/ folder, as `wandb offline` does.")


@section
class MlflowConfig(TrackerConfig):
    """The `logger.mlflow` keys."""

    tracking_uri: str | None = setting(
        None, "Default: $MLFLOW_TRACKING_URI, or sqlite:///mlflow.db."
    )
    experiment: str | None = setting(None, "Default: $MLFLOW_EXPERIMENT_NAME, or rlx.")


@dataclass(frozen=True)
class TrackerEntry:
    """A tracker's keys and class. Its name is also that of its package and of its extra."""

    config: type[TrackerConfig]
    tracker_class: str


TRACKERS = {
    "wandb": TrackerEntry(WandbConfig, "rlx.trackers.wandb.WandbTracker"),
    "mlflow": TrackerEntry(MlflowConfig, "rlx.trackers.mlflow.MlflowTracker"),
}


def chosen_trackers(choice: Any) -> dict[str, Any]:
    """`logger` as a mapping from names to keys, whether it is one, or a name, or a list."""
    if not isinstance(choice, dict):
        names = choice if isinstance(choice, list) else [] if choice is None else [choice]
        choice = {str(name): {} for name in names}
    for name in choice.keys() - {*TRACKERS, TENSORBOARD}:
        raise InputError(
            f"Unknown logger={name}.{suggest(str(name), TRACKERS)} "
            f"The choices are {', '.join(TRACKERS)} and {TENSORBOARD}."
        )
    return {name: keys or {} for name, keys in choice.items() if name != TENSORBOARD}


def _checked(choice: Any) -> dict[str, Any]:
    return {
        name: vars(validate(TRACKERS[name].config, keys, f"logger.{name}."))
        for name, keys in chosen_trackers(choice).items()
    }


Trackers = Annotated[dict[str, dict[str, Any]], BeforeValidator(_checked)]

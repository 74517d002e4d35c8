"""`TrainConfig`: every key of a run, as typed dataclasses.

The `algo` keys are in algorithms.py and the `env` keys in environments.py. All others are here.
To add a key, add a field to its section; settings.py explains what a field can declare.
"""

import dataclasses
import enum
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field, InstanceOf

from rlx.config.algorithms import ALGORITHMS, AlgoConfig, algorithm_of
from rlx.config.demos import DemosConfig
from rlx.config.environments import FAMILIES, EnvConfig, GymConfig
from rlx.config.secrets import watch_references
from rlx.config.settings import (
    Count,
    Needs,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Traits,
    group,
    matching,
    note,
    section,
    setting,
    validate,
)
from rlx.errors import InputError, suggest

_EVALUATIONS_PER_RUN = 10

Device = Annotated[str, matching(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, cuda, cuda:N or mps")]
Gpus = Annotated[str, matching(r"[\w.-]+:[1-9]\d*|(?!0+$)\w[\w.-]*", "1, a100 or a100:2")]
OneLine = Annotated[str, matching(r"[^\r\n]*", "text without a line break")]
TimeLimit = Annotated[str, matching(r"\d+|(\d+-)?\d+:\d\d:\d\d", "minutes or [D-]HH:MM:SS")]

NEEDS_SLURM = Needs(
    lambda config: config.hardware.launcher == "slurm",
    "is for SLURM. Add hardware=slurm.",
    refuse=True,
)


@section
class HardwareConfig:
    """The `hardware` keys: where a run trains."""

    device: Device = setting("auto", "auto, cpu, cuda, cuda:N or mps.")
    gpus: Gpus | None = setting(None, "GPUs on each node, one per rank: 1, a100 or a100:2.")
    threads: PositiveCount | Literal["auto"] = setting(
        "auto", "Network threads in each rank.", limit=1_024
    )
    vec: Literal["auto", "inline", "process", "native"] = setting(
        "auto",
        "Where environments run: auto, inline, process, or native (without an object for each).",
    )
    workers: PositiveCount | Literal["auto"] = setting(
        "auto",
        "Processes (vec=process) or emulator threads (vec=native) in each rank.",
        needs=Needs(
            lambda config: config.hardware.vec != "inline",
            "has no effect with hardware.vec=inline. Use hardware.vec=process.",
            refuse=True,
        ),
    )
    timeout: Positive = setting(120.0, "Seconds of silence before a worker or rank is stalled.")
    max_restarts: Count = setting(3, "Failures in close succession that a run survives.")
    ranks: PositiveCount = setting(
        1, "Training processes on each node.", limit=512, affects_scores=True
    )
    nodes: PositiveCount = setting(
        1, "Machines, under SLURM or torchrun.", limit=10_000, affects_scores=True
    )
    launcher: Literal["local", "slurm"] = setting("local", "local, or slurm under hardware=slurm.")
    partition: OneLine | None = setting(None, "SLURM: the partition.", needs=NEEDS_SLURM)
    time: TimeLimit | None = setting(
        None, "SLURM: each job's time limit, as minutes or [D-]HH:MM:SS.", needs=NEEDS_SLURM
    )
    account: OneLine | None = setting(None, "SLURM: the account.", needs=NEEDS_SLURM)
    sbatch: dict[str, Any] = setting(
        {}, "SLURM: further sbatch options, such as {mem: 8G}.", needs=NEEDS_SLURM, free_form=True
    )
    dry_run: bool = setting(
        False, "SLURM: print the job script and submit nothing.", needs=NEEDS_SLURM
    )

    @property
    def world_size(self) -> int:
        """The number of ranks over all nodes."""
        return self.ranks * self.nodes

    @property
    def wanted_device(self) -> str:
        """`device`, with auto read as cuda if `gpus` asks for GPUs."""
        return "cuda" if self.gpus and self.device == "auto" else self.device

    @property
    def gpu_request(self) -> tuple[str, int]:
        """The type of GPU ("" for any), and how many each node needs."""
        if not self.gpus:
            return "", self.ranks if self.device.startswith("cuda") else 0
        kind, _, count = self.gpus.rpartition(":")
        return (kind, int(count)) if count.isdigit() else (self.gpus, self.ranks)


@section
class NormalizeConfig:
    """The `normalize` keys. All but `actions` are for SB3's VecNormalize."""

    obs: bool = setting(
        False,
        "Normalise observations by their running mean and variance.",
        fixed_by_checkpoint=True,
    )
    reward: bool = setting(
        False,
        "Scale the reward the agent learns from by its running spread.",
        fixed_by_checkpoint=True,
    )
    actions: bool = setting(
        False, "Learn continuous actions as if they ran from -1 to 1, as SAC and TD3 always do."
    )
    # The clips may have an effect under init=, whose normaliser turns normalisation on.
    clip_obs: Positive = setting(
        10.0,
        "The limit on a normalised observation.",
        needs=Needs(
            lambda config: config.normalize.obs or config.init,
            "has no effect without normalize.obs=true.",
        ),
    )
    clip_reward: Positive = setting(
        10.0,
        "The limit on a normalised reward.",
        needs=Needs(
            lambda config: config.normalize.reward or config.init,
            "has no effect without normalize.reward=true.",
        ),
    )
    obs_keys: list[str] | None = setting(
        None,
        "The parts of a Dict to normalise; unset, each Box.",
        needs="normalize.obs=true",
        fixed_by_checkpoint=True,
    )
    epsilon: Positive = setting(1e-8, "Added to the variance, to avoid dividing by zero.")
    prior_count: Positive = setting(
        1e-4, "How many samples the first guess, mean 0 and variance 1, counts for."
    )


@section
class CheckpointConfig:
    """The `checkpoint` keys."""

    every: Count = setting(250_000, "Steps between checkpoints; 0 saves only at a stop or the end.")
    minutes: NonNegative = setting(
        5.0,
        "Save after this long too, if `every` takes longer.",
        needs=Needs(
            lambda config: config.checkpoint.every or not config.checkpoint.minutes,
            "has no effect with checkpoint.every=0. Make that large.",
        ),
    )
    keep: PositiveCount = setting(3, "Checkpoints to keep, besides the best.")


@section
class EvalConfig:
    """The `eval` keys."""

    every: Count | Literal["auto"] = setting(
        "auto",
        "Steps between evaluations; auto follows the budget, and 0 is only at the end.",
        affects_scores=False,
        affects_build=False,
    )
    episodes: Count = setting(
        10,
        "Episodes in one evaluation; 0 turns evaluation off.",
        limit=10_000_000,
        affects_scores=False,
        affects_build=False,
    )
    deterministic: bool = setting(
        True, "Take the likeliest action in place of sampling.", changes_evaluation=True
    )
    max_steps: PositiveCount | Literal["auto"] = setting(
        "auto", "Cut and flag an episode after this many steps; auto, only if it seems endless."
    )
    kwargs: dict[str, Any] = setting(
        {},
        "Changes to env.kwargs, to evaluate on a variant.",
        needs=Needs(
            lambda config: config.eval.episodes or config.video.every,
            "has no effect on training with eval.episodes=0. Raise that.",
        ),
        changes_evaluation=True,
        free_form=True,
        for_user_code=True,
    )
    n_envs: PositiveCount | Literal["auto"] = setting(
        "auto",
        "Copies that play the episodes; auto is 1 for an environment of your own.",
        affects_scores=False,
    )


@section
class HeldOutConfig:
    """The `test` keys."""

    kwargs: dict[str, Any] = setting(
        {},
        "Changes to env.kwargs for a variant that is scored once, at the end, and chooses nothing.",
        needs=Needs(
            lambda config: config.test.kwargs != config.eval.kwargs,
            "equals eval.kwargs, which chooses the checkpoint, so it is not held out. Change one.",
        ),
        free_form=True,
        for_user_code=True,
    )


@section
class VideoConfig:
    """The `video` keys."""

    every: Count = setting(0, "Steps between videos; the final policy gets one too. 0 is off.")
    format: Literal["mp4", "gif"] = setting("mp4", "mp4 or gif.")
    max_steps: PositiveCount = setting(1_000, "The longest video, in agent steps.")


@section
class StopConfig:
    """The `stop` keys, which finish a run before its budget is spent."""

    score: Number | None = setting(None, "Finish when an evaluation's mean reaches this.")
    patience: PositiveCount | None = setting(
        None, "Finish after this many evaluations in a row that do not beat the best."
    )
    minutes: Positive | None = setting(None, "Finish after this much training, over all resumes.")


# The trackers, which `logger=` chooses.


@section
class TrackerConfig:
    """The keys that every tracker has."""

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


@dataclasses.dataclass(frozen=True)
class TrackerEntry:
    """An entry of `TRACKERS`. The entry's name is also that of its package and of its extra."""

    config: type[TrackerConfig]
    tracker_class: str


TRACKERS = {
    "wandb": TrackerEntry(WandbConfig, "rlx.trackers.wandb.WandbTracker"),
    "mlflow": TrackerEntry(MlflowConfig, "rlx.trackers.mlflow.MlflowTracker"),
}
# TensorBoard logs are always written, so logger=tensorboard means no tracker.
TENSORBOARD = "tensorboard"


def chosen_trackers(choice: Any) -> dict[str, Any]:
    """Return the keys of each tracker in `logger`, which may be a name, a list or a mapping."""
    if not isinstance(choice, dict):
        names = [] if choice is None else _as_list(choice)
        choice = {str(name): {} for name in names}
    if unknown := [str(name) for name in choice if name not in (*TRACKERS, TENSORBOARD)]:
        raise InputError(
            f"Unknown logger={unknown[0]}.{suggest(unknown[0], TRACKERS)} "
            f"The choices are {', '.join(TRACKERS)} and {TENSORBOARD}."
        )
    return {name: keys or {} for name, keys in choice.items() if name != TENSORBOARD}


def _parse_trackers(choice: Any) -> dict[str, Any]:
    return {
        name: vars(validate(TRACKERS[name].config, keys, f"logger.{name}."))
        for name, keys in chosen_trackers(choice).items()
    }


def _parse_callbacks(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected callbacks.NAME._target_=module.Class")
    if "_target_" in value:  # a YAML file may hold one callback, with no name above it
        return {str(value["_target_"]).rpartition(".")[2]: value}
    named = {name: keys for name, keys in value.items() if keys is not None}
    for name, keys in named.items():
        if not isinstance(keys, dict) or not isinstance(keys.get("_target_"), str):
            raise ValueError(f"add callbacks.{name}._target_=module.Class")
    return named


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


Trackers = Annotated[dict[str, dict[str, Any]], BeforeValidator(_parse_trackers)]
Callbacks = Annotated[dict[str, dict[str, Any]], BeforeValidator(_parse_callbacks)]
Names = Annotated[list[str], BeforeValidator(_as_list)]


# The whole config.


class Origin(enum.StrEnum):
    """Who set a value, from the strongest claim to the weakest."""

    USER = "user"  # on the command line, in a YAML file of their own, or in their zoo= file
    RECIPE = "recipe"  # rlx's tuned values for the algorithm and the task
    DEFAULT = "default"  # the key's default, or a preset such as env=pong
    SAVED = "saved"  # it was read from a stored run


@section
class TrainConfig:
    """Every setting of a run."""

    env: InstanceOf[EnvConfig]
    algo: InstanceOf[AlgoConfig]
    n_envs: PositiveCount = setting(1, "Environments in each rank.", limit=16_384)
    total_timesteps: PositiveCount = setting(
        1_000_000, "Agent steps, over all ranks.", resumable=True
    )
    seed: Annotated[Count, Field(lt=2**31)] = setting(
        0, "The seed of every random draw.", affects_build=False
    )
    fast: bool = setting(True, "false trains on stock SB3 classes.")
    gradients_per_update: PositiveCount | Literal["all"] = setting(
        "all",
        "all averages all ranks' gradients; K makes a parameter server update on every K.",
        resumable=True,
    )
    max_staleness: Count | Literal["auto"] = setting(
        "auto",
        "Parameter server: drop a gradient that is more updates old than this.",
        needs=Needs(
            lambda config: config.gradients_per_update != "all",
            "is for a parameter server. Set gradients_per_update=K too.",
            refuse=True,
        ),
        resumable=True,
    )
    init: str | None = setting(
        None,
        "Start from the weights of a run, a checkpoint or a model.zip.",
        fixed_by_checkpoint=True,
        tracked_in_history=False,
    )
    # The next four only name a source. Its contents affect scores through `init` and other keys.
    vecnormalize: str | None = setting(
        None,
        "The VecNormalize file of the model.zip in init=, or none if it has none.",
        needs="init=MODEL.zip",
        fixed_by_checkpoint=True,
        affects_scores=False,
    )
    recipe: Literal["rlx", "zoo", "sb3"] = setting(
        "rlx",
        "Whose values the unset keys get: rlx's, RL Zoo's, or SB3's defaults.",
        affects_scores=False,
    )
    zoo: str | None = setting(
        None, "An RL Zoo YAML file, in place of the recipe.", affects_scores=False
    )
    tuned_by: str | None = setting(
        None, "The source of the tuned values. rlx fills it in.", affects_scores=False
    )
    callbacks: Callbacks = setting(
        {},
        "SB3 callbacks: callbacks.NAME._target_=module.Class.",
        free_form=True,
        for_user_code=True,
    )
    baselines: Names = setting(
        [],
        "Rules to score on the evaluation's episodes: baselines=[random,module.function].",
        needs=Needs(
            lambda config: config.eval.episodes or config.test.kwargs,
            "has no effect with eval.episodes=0. Raise that.",
        ),
        resumable=True,
        affects_scores=False,
    )
    name: str | None = setting(
        None,
        "A name by which to find the run again.",
        resumable=True,
        affects_scores=False,
        affects_build=False,
    )
    tags: Names = setting(
        [],
        "Tags by which to find the run: tags=[paper,baseline].",
        resumable=True,
        affects_scores=False,
        affects_build=False,
    )
    logger: Trackers = setting(
        {},
        "Trackers besides TensorBoard: wandb, mlflow or [wandb,mlflow].",
        resumable=True,
        affects_scores=False,
        may_hold_secret=True,
    )
    normalize: NormalizeConfig = group("Normalisation")
    hardware: HardwareConfig = group("Hardware", resumable=True, affects_scores=False)
    checkpoint: CheckpointConfig = group(
        "Checkpoints", resumable=True, affects_scores=False, affects_build=False
    )
    eval: EvalConfig = group("Evaluation", resumable=True)
    test: HeldOutConfig = group("Held-out test", resumable=True, affects_scores=False)
    demos: DemosConfig = group("Demonstrations", fixed_by_checkpoint=True)
    video: VideoConfig = group("Videos", resumable=True, affects_scores=False, affects_build=False)
    stop: StopConfig = group(
        "Finishing early", resumable=True, tracked_in_history=False, affects_build=False
    )
    # Each key whose value was made from `${seed}`, with the text that was written for it.
    from_seed: dict[str, Any] = note(default_factory=dict)
    # Who set which keys, for `origin` to read. A run does not store this.
    origins: dict[str, Origin] = note(default_factory=dict, compare=False, repr=False)

    def origin(self, key: str) -> Origin:
        """Return who set a dotted key. A mapping counts as the user's if they set any part."""
        found = {
            origin
            for name, origin in self.origins.items()
            if f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.")
        }
        return next((origin for origin in Origin if origin in found), Origin.SAVED)

    @property
    def uses_parameter_server(self) -> bool:
        """Whether a server applies the ranks' gradients."""
        # With one rank, a server would apply each gradient at once, as a plain run does.
        return self.gradients_per_update != "all" and self.hardware.world_size > 1

    @property
    def eval_interval(self) -> int:
        """The steps between evaluations, or 0 if only the final policy is evaluated."""
        if self.eval.every != "auto":
            return self.eval.every
        # env.replay=false marks a live system, where a second copy must not act during training.
        return -(-self.total_timesteps // _EVALUATIONS_PER_RUN) if self.env.replay else 0

    def to_dict(self) -> dict[str, Any]:
        """Return the config as plain values, as run.json stores it."""
        values = dataclasses.asdict(dataclasses.replace(self, origins={}))
        del values["origins"]
        for derived in "pickled", "adapt_images":
            values["env"].pop(derived, None)
        return json.loads(json.dumps(values))


# The sections that have the same keys in every run, unlike `env` and `algo`.
SECTIONS = {
    field.name: cast(type, field.type)
    for field in dataclasses.fields(TrainConfig)
    if "title" in field.metadata
}


def parse_config(values: Mapping[str, Any]) -> TrainConfig:
    """Validate plain values, such as those of run.json. Absent keys take their defaults."""
    watch_references(values)
    classes: dict[str, type] = SECTIONS | {
        "env": FAMILIES[_entry_name(values, "env", "family", list(FAMILIES))].config,
        "algo": ALGORITHMS[_entry_name(values, "algo", "name", list(ALGORITHMS))].config,
    }
    parts: dict[str, Any] = {
        name: validate(cls, _section_values(values, name), f"{name}.")
        for name, cls in classes.items()
    }
    env = dataclasses.replace(parts["env"], name=parts["env"].name or parts["env"].default_name)
    if isinstance(env, GymConfig):
        adapt_images = _may_adapt_images(parts["algo"], parts["normalize"])
        # MuJoCo's native back end plays Gymnasium's own episodes, and is no batched simulator.
        is_asked = parts["hardware"].vec == "native" and env.family != "mujoco"
        env = dataclasses.replace(env, adapt_images=adapt_images, batched=env.batched or is_asked)
    return validate(TrainConfig, {**values, **parts, "env": env})


def _may_adapt_images(algo: AlgoConfig, normalize: NormalizeConfig) -> bool:
    """Return True if images go to SB3's standard CNN, for which rlx may resize and convert them.

    A user's own network expects images as they are, and VecNormalize turns them into floats.
    """
    is_custom = {"features_extractor_class", "normalize_images"} & algo.policy_kwargs.keys()
    is_standard = algo.policy == "auto" or algo.policy.startswith(("Cnn", "MultiInput"))
    return is_standard and algorithm_of(algo).has_convolutions and not (is_custom or normalize.obs)


def _section_values(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    keys = values.get(name, {})
    if not isinstance(keys, Mapping):
        example = dataclasses.fields(SECTIONS[name])[0].name if name in SECTIONS else "KEY"
        raise InputError(f"{name} is a group of keys. Set one of them: {name}.{example}=VALUE.")
    return keys


def _entry_name(values: Mapping[str, Any], name: str, key: str, entries: list[str]) -> str:
    """Return the value of `env.family` or `algo.name`, which must be one of `entries`."""
    choice = str(_section_values(values, name).get(key))
    if choice not in entries:
        raise InputError(
            f"{name}.{key}={choice} is not one of {', '.join(entries)}.{suggest(choice, entries)} "
            f"A YAML file of your own inherits it, as in `defaults: [{entries[0]}]`."
        )
    return choice


# Asking about keys.


def all_sections() -> Iterator[tuple[str, type]]:
    """Yield every class of keys, with the prefix of its keys, such as "eval."."""
    yield "", TrainConfig
    yield from ((f"{name}.", cls) for name, cls in SECTIONS.items())
    yield from (("env.", family.config) for family in FAMILIES.values())
    yield from (("algo.", algorithm.config) for algorithm in ALGORITHMS.values())
    yield from ((f"logger.{name}.", tracker.config) for name, tracker in TRACKERS.items())


_DECLARED_TRAITS: dict[str, dict[str, bool]] = {
    prefix + field.name: field.metadata["traits"]
    for prefix, cls in all_sections()
    for field in dataclasses.fields(cls)
    if field.metadata.get("traits")
}


@functools.cache
def traits_of(key: str) -> Traits:
    """Return the traits of a dotted key, which inherits those of the keys above it.

    Keys of one name have the same traits in all algorithms and families. An unknown key has the
    default traits.
    """
    parts = key.split(".")
    traits: dict[str, bool] = {}
    for depth in range(1, len(parts) + 1):
        traits |= _DECLARED_TRAITS.get(".".join(parts[:depth]), {})
    return Traits(**traits)


RESUMABLE_KEYS = tuple(key for key, traits in _DECLARED_TRAITS.items() if traits.get("resumable"))
TASK_KEYS = tuple(key for key in _DECLARED_TRAITS if traits_of(key).names_task)
# These are without their "algo.".
SCHEDULE_KEYS = tuple(
    key.removeprefix("algo.") for key in _DECLARED_TRAITS if traits_of(key).is_schedule
)

"""The whole configuration of a run, as typed dataclasses."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, InstanceOf

from rlx.config.algorithms import ALGORITHM_CONFIGS, algorithm_of
from rlx.config.environments import FAMILY_CONFIGS, EnvConfig, GymConfig
from rlx.config.hyperparameters import AlgoConfig
from rlx.config.secrets import watch_references
from rlx.config.trackers import Trackers
from rlx.config.validation import (
    Count,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    matching,
    section,
    setting,
    validate,
)
from rlx.errors import InputError, suggest

_EVALUATIONS_IN_A_RUN = 10

Device = Annotated[str, matching(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, cuda, cuda:N or mps")]
Gpus = Annotated[str, matching(r"[\w.-]+:[1-9]\d*|(?!0+$)\w[\w.-]*", "1, a100 or a100:2")]
OneLine = Annotated[str, matching(r"[^\r\n]*", "text without a line break")]
TimeLimit = Annotated[str, matching(r"\d+|(\d+-)?\d+:\d\d:\d\d", "minutes or [D-]HH:MM:SS")]


def _named_callbacks(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("expected callbacks.NAME._target_=module.Class")
    # A file of a config group may hold one callback, with no name above it.
    if "_target_" in value:
        return {str(value["_target_"]).rpartition(".")[2]: value}
    named = {name: keys for name, keys in value.items() if keys is not None}
    for name, keys in named.items():
        if not isinstance(keys, dict) or not isinstance(keys.get("_target_"), str):
            raise ValueError(f"add callbacks.{name}._target_=module.Class")
    return named


Callbacks = Annotated[dict[str, dict[str, Any]], BeforeValidator(_named_callbacks)]
Tags = Annotated[
    list[str], BeforeValidator(lambda tags: tags if isinstance(tags, list) else [tags])
]


@section
class HardwareConfig:
    """The `hardware` keys: where a run trains."""

    device: Device = setting("auto", "auto, cpu, cuda, cuda:N or mps.")
    gpus: Gpus | None = setting(None, "GPUs on each node, one a rank: 1, a100 or a100:2.")
    threads: PositiveCount | Literal["auto"] = setting("auto", "Network threads in each rank.")
    vec: Literal["auto", "inline", "process", "native"] = setting(
        "auto", "Where environments run: auto, inline, process, or native (Atari)."
    )
    workers: PositiveCount | Literal["auto"] = setting(
        "auto", "Processes (vec=process) or emulator threads (vec=native) in each rank."
    )
    timeout: Positive = setting(120.0, "Seconds of silence before a worker or rank is stalled.")
    max_restarts: Count = setting(3, "Failures in close succession that a run survives.")
    ranks: PositiveCount = setting(1, "Training processes on each node.")
    nodes: PositiveCount = setting(1, "Machines, under SLURM or torchrun.")
    launcher: Literal["local", "slurm"] = setting("local", "hardware=slurm sets this.")
    partition: OneLine | None = setting(None, "SLURM: the partition.")
    time: TimeLimit | None = setting(
        None, "SLURM: each job's time limit, as minutes or [D-]HH:MM:SS."
    )
    account: OneLine | None = setting(None, "SLURM: the account.")
    sbatch: dict[str, Any] = setting({}, "SLURM: further sbatch options, such as {mem: 8G}.")
    dry_run: bool = setting(False, "SLURM: print the job script and submit nothing.")

    @property
    def world_size(self) -> int:
        """The ranks over all nodes."""
        return self.ranks * self.nodes

    @property
    def wanted_device(self) -> str:
        """`device`, given that whoever asks for GPUs means to train on them."""
        return "cuda" if self.gpus and self.device == "auto" else self.device

    @property
    def gpu_request(self) -> tuple[str, int]:
        """The type of GPU, if one is named, and how many each node needs."""
        if not self.gpus:
            return "", self.ranks if self.device.startswith("cuda") else 0
        kind, _, count = self.gpus.rpartition(":")
        return (kind, int(count)) if count.isdigit() else (self.gpus, self.ranks)


@section
class NormalizeConfig:
    """The `normalize` keys, for SB3's VecNormalize."""

    obs: bool = setting(False, "Normalise observations by their running mean and variance.")
    reward: bool = setting(False, "Scale the reward the agent learns from by its running spread.")
    clip_obs: Positive = setting(10.0, "The limit on a normalised observation.")
    clip_reward: Positive = setting(10.0, "The limit on a normalised reward.")
    obs_keys: list[str] | None = setting(None, "The parts of a Dict to normalise; unset, each Box.")
    epsilon: Positive = setting(1e-8, "Added to a variance before its root is divided by.")


@section
class CheckpointConfig:
    """The `checkpoint` keys."""

    every: Count = setting(250_000, "Steps between checkpoints; 0 saves only at a stop or the end.")
    minutes: NonNegative = setting(5.0, "Save after this long too, if `every` takes longer.")
    keep: PositiveCount = setting(3, "How many to keep, besides the best.")


@section
class EvalConfig:
    """The `eval` keys."""

    every: Count | Literal["auto"] = setting(
        "auto", "Steps between evaluations; auto follows the budget, and 0 is only at the end."
    )
    episodes: Count = setting(10, "Episodes in one evaluation; 0 turns evaluation off.")
    deterministic: bool = setting(True, "Take the likeliest action in place of sampling.")
    max_steps: PositiveCount | Literal["auto"] = setting(
        "auto", "An episode is cut here and flagged; auto cuts only one that seems endless."
    )
    kwargs: dict[str, Any] = setting({}, "Changes to env.kwargs, to evaluate on a variant.")
    n_envs: PositiveCount | Literal["auto"] = setting(
        "auto", "Copies that play the episodes; auto is 1 for an environment of your own."
    )


@section
class VideoConfig:
    """The `video` keys."""

    every: Count = setting(0, "Steps between videos; the final policy gets one too. 0 is off.")
    format: Literal["mp4", "gif"] = setting("mp4", "mp4 or gif.")
    max_steps: PositiveCount = setting(1_000, "The longest video, in agent steps.")


@section
class StopConfig:
    """The `stop` keys, which finish a run before its budget."""

    score: Number | None = setting(None, "Finish when an evaluation's mean reaches this.")
    patience: PositiveCount | None = setting(
        None, "Finish after this many evaluations in a row that do not beat the best."
    )
    minutes: Positive | None = setting(None, "Finish after this much training, over all resumes.")


@section
class TrainConfig:
    """Every setting of a run."""

    env: InstanceOf[EnvConfig]
    algo: InstanceOf[AlgoConfig]
    n_envs: PositiveCount = setting(1, "Environments in each rank.")
    total_timesteps: PositiveCount = setting(1_000_000, "Agent steps, over all ranks.")
    seed: Annotated[Count, Field(lt=2**31)] = setting(0, "Fixes the whole run.")
    fast: bool = setting(True, "false trains on stock SB3 classes.")
    gradients_per_update: PositiveCount | Literal["all"] = setting(
        "all", "all averages over the ranks; K has a parameter server apply every K."
    )
    max_staleness: Count | Literal["auto"] = setting(
        "auto", "Parameter server: drop a gradient that is more updates old than this."
    )
    init: str | None = setting(
        None, "Start from the weights of a run, a checkpoint or a model.zip."
    )
    vecnormalize: str | None = setting(
        None, "The VecNormalize file of the model.zip in init=, or none if it has none."
    )
    zoo: str | None = setting(None, "An RL Zoo YAML file, in place of rlx's tuned values.")
    tuned_by: str | None = setting(None, "Whose tuned values these are. They set it themselves.")
    callbacks: Callbacks = setting({}, "SB3 callbacks: callbacks.NAME._target_=module.Class.")
    name: str | None = setting(None, "A name by which to find the run again.")
    tags: Tags = setting([], "Words by which to find it: tags=[paper,baseline].")
    logger: Trackers = setting({}, "Trackers besides TensorBoard: wandb, mlflow or [wandb,mlflow].")
    normalize: NormalizeConfig
    hardware: HardwareConfig
    checkpoint: CheckpointConfig
    eval: EvalConfig
    video: VideoConfig
    stop: StopConfig
    # No key: composing notes each key that is made from `${seed}`, with what was written for it.
    from_seed: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def uses_parameter_server(self) -> bool:
        """Whether a server applies the ranks' gradients."""
        # One worker's server would apply each gradient at once, as a plain run does.
        return self.gradients_per_update != "all" and self.hardware.world_size > 1

    @property
    def eval_interval(self) -> int:
        """The steps between evaluations, or 0 if only the final policy is evaluated."""
        if self.eval.every != "auto":
            return self.eval.every
        # Where steps have effects outside, a second copy must not act beside training's.
        return -(-self.total_timesteps // _EVALUATIONS_IN_A_RUN) if self.env.replay else 0

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain values, as run.json holds them."""
        values = dataclasses.asdict(self)
        for derived in "pickled", "adapt_images":
            values["env"].pop(derived, None)
        return json.loads(json.dumps(values))


SECTIONS: dict[str, type] = {
    "normalize": NormalizeConfig,
    "hardware": HardwareConfig,
    "checkpoint": CheckpointConfig,
    "eval": EvalConfig,
    "video": VideoConfig,
    "stop": StopConfig,
}


def parse_config(values: Mapping[str, Any]) -> TrainConfig:
    """Check plain values against the schema. Absent keys take their defaults."""
    watch_references(values)
    classes = SECTIONS | {
        "env": _variant(values, "env", "family", FAMILY_CONFIGS),
        "algo": _variant(values, "algo", "name", ALGORITHM_CONFIGS),
    }
    parts: dict[str, Any] = {
        name: validate(cls, _keys_of(values, name), f"{name}.") for name, cls in classes.items()
    }
    env = parts["env"]
    parts["env"] = env = dataclasses.replace(env, name=env.name or env.default_name)
    if isinstance(env, GymConfig):
        # Composing always sets env.adapt, so only a run from before that key lacks it.
        adapt = env.adapt and "adapt" in values["env"]
        images = _leaves_images_to_rlx(parts["algo"], parts["normalize"])
        parts["env"] = dataclasses.replace(env, adapt=adapt, adapt_images=images)
    return validate(TrainConfig, {**values, **parts})


def _leaves_images_to_rlx(algo: AlgoConfig, normalize: NormalizeConfig) -> bool:
    """A network of the user's expects images as they are, and VecNormalize makes floats of them."""
    chosen = {"features_extractor_class", "normalize_images"} & algo.policy_kwargs.keys()
    is_standard = algo.policy == "auto" or algo.policy.startswith(("Cnn", "MultiInput"))
    return is_standard and algorithm_of(algo).has_convolutions and not (chosen or normalize.obs)


def _keys_of(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    keys = values.get(name, {})
    if not isinstance(keys, Mapping):
        example = dataclasses.fields(SECTIONS[name])[0].name if name in SECTIONS else "KEY"
        raise InputError(f"{name} is a group of keys. Set one of them: {name}.{example}=VALUE.")
    return keys


def _variant(values: Mapping[str, Any], name: str, key: str, classes: Mapping[str, type]) -> type:
    choice = str(_keys_of(values, name).get(key))
    if choice not in classes:
        raise InputError(
            f"{name}.{key}={choice} is not one of {', '.join(classes)}.{suggest(choice, classes)} "
            f"A YAML file of your own inherits it, as in `defaults: [{next(iter(classes))}]`."
        )
    return classes[choice]

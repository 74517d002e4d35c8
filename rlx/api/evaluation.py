"""`evaluate` and `record`: playing a run's policy, or a rule, after or without training."""

import base64
import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx.api.process import leaving_process_unchanged
from rlx.api.request import Env, Keys, PathLike, Request
from rlx.config.schema import TrainConfig
from rlx.config.settings import Count, PositiveCount, section, setting, validate
from rlx.config.words import key_of
from rlx.errors import InputError
from rlx.policies.files import PolicyFiles
from rlx.policies.loading import CHECKPOINT_HELP, CheckpointChoice, SavedPolicy, find_policy
from rlx.runs.logs import Evaluation
from rlx.system.children import kill_descendants_on_exit
from rlx.system.console import short_path
from rlx.system.objects import without_digests
from rlx.system.user_code import add_to_module_path

if TYPE_CHECKING:
    from rlx.evaluation.scoring import PolicyScore


@section
class EvaluateOptions:
    """The options of `evaluate`."""

    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    episodes: PositiveCount | None = setting(None, "How many episodes to play.")
    deterministic: bool | None = setting(None, "Take the likeliest action in place of sampling.")
    max_steps: PositiveCount | None = setting(None, "Cut an episode here and count it as capped.")
    seed: Count | None = setting(None, "Chooses the episodes; training saw none of them.")
    trace: str | None = setting(None, "FILE.csv, to get a row for each step.")


@dataclass(frozen=True)
class EvaluationResult(Evaluation):
    """The summary of an evaluation, with the return and the length of each episode.

    Attributes:
        subject: What was scored and where, in words.
        run: The run or the model that was named, if any.
        sampled_mean: The score with sampled actions, if the deterministic one was far too low.
        trace: The trace that was written, if any.
    """

    returns: list[float]
    lengths: list[int]
    subject: str
    run: Path | None
    deterministic: bool
    sampled_mean: float | None
    trace: Path | None

    def __repr__(self) -> str:
        from rlx.evaluation.scoring import describe

        return f"{self.subject}: {describe(self)}"


def evaluate(
    policy: PathLike | Callable[..., Any],
    *words: str,
    env: "Env | os.PathLike[str] | None" = None,
    env_kwargs: Keys | None = None,
    config: Keys | None = None,
    episodes: int | None = None,
    checkpoint: str | int = "latest",
    deterministic: bool | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    trace: PathLike | None = None,
) -> EvaluationResult:
    """Score a trained policy or a rule, as `rlx eval` does. None stands for the run's own setting.

    :param policy: A run, a checkpoint or a model.zip; or a rule, which is "random", a function from
        raw observation to action, a class or an object that is called like one, or its import path.
    :param words: key=value words that change the environment, such as "env.max_episode_steps=50".
    :param env: An id or a class, for a rule or a model.zip. A rule also takes a run here, and then
        plays that run's evaluation episodes.
    :param env_kwargs: The environment's arguments. For a run, they make a variant.
    :param config: More keys, by their dotted names.
    :param trace: A CSV file that gets a row for each step.
    """
    from rlx.runs.trace import write_trace

    given = {"episodes": episodes, "deterministic": deterministic, "max_steps": max_steps}
    given |= {"checkpoint": checkpoint, "seed": seed, "trace": trace and os.fspath(trace)}  # type: ignore[dict-item]
    options = validate(EvaluateOptions, given)
    trace_path = _trace_path(options.trace) if options.trace else None
    with leaving_process_unchanged(), kill_descendants_on_exit():
        run = Path(env).expanduser() if isinstance(env, os.PathLike) else None
        named_env = None if isinstance(env, os.PathLike) else env
        request = Request.of(words, env=named_env, env_kwargs=env_kwargs, config=config)
        if isinstance(policy, str | os.PathLike) and _names_files(policy):
            if run:
                raise InputError(f"env={run} is for a rule. For a policy, give an id or a class.")
            score, subject, run = _score_saved(Path(policy).expanduser(), request, options)
        else:
            score, subject = _score_rule(policy, run, request, options)  # type: ignore[arg-type]
    if trace_path:
        write_trace(trace_path, [episode.steps for episode in score.episodes])
    return EvaluationResult(
        **vars(score.summary),
        returns=[episode.score for episode in score.episodes],
        lengths=[episode.length for episode in score.episodes],
        subject=without_digests(subject),
        run=run,
        deterministic=score.deterministic,
        sampled_mean=score.sampled.mean if score.sampled else None,
        trace=trace_path,
    )


def _trace_path(text: str) -> Path:
    from rlx.analysis.outputs import output_path, refuse_overwriting
    from rlx.runs.trace import is_trace

    path = output_path("trace", text, [".csv"])
    refuse_overwriting("trace", path, [])
    # The environment's own data is often a CSV file in the same folder.
    if path.is_file() and path.stat().st_size and not is_trace(path):
        raise InputError(f"trace={text} exists, and is not a trace. Choose another name.")
    return path


def _names_files(policy: PathLike) -> bool:
    """Return True for a path, and False for the name of a rule."""
    if not isinstance(policy, str):
        return True
    is_import_path = all(part.isidentifier() for part in policy.replace(":", ".").split("."))
    is_rule = is_import_path and ("." in policy or ":" in policy) and not policy.endswith(".zip")
    return policy != "random" and (os.path.exists(policy) or not is_rule)


def _find_saved(path: Path, checkpoint: str | int, request: Request) -> SavedPolicy:
    if not path.exists():
        raise InputError(f"No such file or folder: {path}. Check the path.")
    if request.factory is None:
        return find_policy([path], checkpoint, request.words)
    if not path.is_file():
        raise InputError(
            f"{path} has an environment of its own. Leave out env=, or name a model.zip."
        )
    words = [word for word in request.words if key_of(word) != "vecnormalize"]
    files = PolicyFiles.from_archive(path, request.texts.get("vecnormalize"), os.getcwd())
    config = dataclasses.replace(request, words=words).resolve().config
    return SavedPolicy.from_archive(files, config)


def _score_saved(
    path: Path, request: Request, options: EvaluateOptions
) -> tuple["PolicyScore", str, Path]:
    saved = _find_saved(path, options.checkpoint, request)
    from rlx.evaluation import scoring

    score = scoring.evaluate(saved, **_settings(options))
    subject = f"{_env_name(saved.config)} at {score.summary.step:,} steps"
    return score, subject, saved.run.path if saved.run else path


def _score_rule(
    source: str | Callable[..., Any], run: Path | None, request: Request, options: EvaluateOptions
) -> tuple["PolicyScore", str]:
    from rlx.evaluation.scoring import evaluate_rule
    from rlx.policies.rules import load_rule

    saved = _find_saved(run, options.checkpoint, request) if run else None
    if saved:
        add_to_module_path(saved.working_dir)
    elif options.checkpoint != "latest":
        raise InputError(f"checkpoint={options.checkpoint} is for a run. Leave it out.")
    config = saved.config if saved else _config_for_rule(request)
    rule = load_rule(source, "policy")
    score = evaluate_rule(rule, saved or config, **_settings(options))
    return score, f"{rule.name} on {_env_name(config)}"


def _config_for_rule(request: Request) -> TrainConfig:
    from rlx.envs.quick_check import with_batched_key

    keys = {key_of(word) for word in request.words}
    if request.factory is None and not keys & {"env", "env.id"}:
        raise InputError("A rule needs an environment. Add env=ID, or name a run.")
    # A recipe's wrappers are a part of training, and no part of the task.
    plain = request if keys & {"recipe", "zoo"} else request.with_words("recipe=sb3")
    return with_batched_key(plain.resolve().config)


def _settings(options: EvaluateOptions) -> dict[str, Any]:
    names = "episodes", "deterministic", "max_steps", "seed"
    return {name: getattr(options, name) for name in names} | {"with_steps": bool(options.trace)}


def _env_name(config: TrainConfig) -> str:
    variant = "".join(f" {key}={value}" for key, value in config.eval.kwargs.items())
    return config.env.name + variant


@section
class RecordOptions:
    """The options of `record`, which are the keys of `rlx record`."""

    out: str | None = setting(None, "FILE.mp4 or FILE.gif; by default, in the run's videos/.")
    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    deterministic: bool | None = setting(None, "Take the likeliest action in place of sampling.")
    max_steps: PositiveCount | None = setting(None, "The longest video, in agent steps.")
    seed: Count | None = setting(None, "Chooses the episode.")
    live: bool = setting(False, "Show the episode in a window; writes a video only with out=.")


@dataclass(frozen=True)
class Video:
    """A recorded episode, which a notebook plays. `path` is None if it was only shown live."""

    path: Path | None
    env: str
    score: float
    steps: int
    seconds: float

    def __repr__(self) -> str:
        name = short_path(self.path) if self.path else self.env
        return f"{name}: {self.seconds:.1f} s, {self.steps:,} steps, score {self.score:.2f}"

    def _repr_html_(self) -> str | None:
        if self.path is None or not self.path.is_file():
            return None
        data = base64.b64encode(self.path.read_bytes()).decode()
        if self.path.suffix.lower() == ".gif":
            return f'<img alt="An episode" src="data:image/gif;base64,{data}">'
        return f'<video controls src="data:video/mp4;base64,{data}"></video>'


def record(
    run: PathLike,
    out: PathLike | None = None,
    *words: str,
    env: "Env | None" = None,
    env_kwargs: Keys | None = None,
    config: Keys | None = None,
    checkpoint: str | int = "latest",
    deterministic: bool | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    live: bool = False,
) -> Video:
    """Record one episode of a run, a checkpoint or a model.zip, as `rlx record` does.

    :param out: FILE.mp4 or FILE.gif. By default the video goes into the run's videos/.
    :param live: Show the episode in a window. A video is then written only with `out`.

    The other arguments are those of `evaluate`.
    """
    given = {"deterministic": deterministic, "max_steps": max_steps, "seed": seed, "live": live}
    options = validate(
        RecordOptions, {**given, "checkpoint": checkpoint, "out": out and os.fspath(out)}
    )
    if options.out is not None and not options.out.lower().endswith((".mp4", ".gif")):
        raise InputError(f"out={options.out} is not a video. End it in .mp4 or .gif.")
    with leaving_process_unchanged():
        request = Request.of(words, env=env, env_kwargs=env_kwargs, config=config)
        return _record(_find_saved(Path(run).expanduser(), options.checkpoint, request), options)


def _record(saved: SavedPolicy, options: RecordOptions) -> Video:
    if options.live:
        from rlx.evaluation.video_output import open_display

        open_display()
    from rlx.evaluation.recording import record_episode

    config, deterministic = saved.config, options.deterministic
    with saved.playing() as policy:
        out = _video_path(options, saved, policy.model.num_timesteps)
        if out:
            _check_writable(out)
        recording = record_episode(
            policy,
            config,
            out,
            seed=config.seed if options.seed is None else options.seed,
            deterministic=config.eval.deterministic if deterministic is None else deterministic,
            max_steps=options.max_steps or (config.video.max_steps if out else math.inf),
            live=options.live,
        )
    return Video(out, config.env.name, **vars(recording))


def _video_path(options: RecordOptions, saved: SavedPolicy, step: int) -> Path | None:
    if options.out:
        return Path(options.out).expanduser()
    if options.live:
        return None
    if saved.run:
        return saved.run.video(step, saved.config.video.format)
    return Path(f"{saved.files.model.stem}-{step}.{saved.config.video.format}")


def _check_writable(out: Path) -> None:
    """Make the video's folder, and refuse a path that would fail only after the episode."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if out.is_dir() or not os.access(out.parent, os.W_OK):
            raise PermissionError(None, "it is a folder, or lies in one that is read-only")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another out=.") from None

"""`rlx record`: record a video of a saved policy, or show it in a window."""

import math
import os
from pathlib import Path

from rlx.cli.arguments import parse_arguments
from rlx.config.settings import Count, PositiveCount, section, setting
from rlx.errors import InputError
from rlx.policies.loading import (
    CHECKPOINT_HELP,
    CheckpointChoice,
    SavedPolicy,
    find_policy,
    split_policy_overrides,
)
from rlx.system.console import short_path

USAGE = """\
usage: rlx record RUN [key=value...]
       rlx record MODEL.zip env=NAME [key=value...]

Records a video of one episode at true speed. What is left out is taken from the run."""


@section
class RecordOptions:
    """The keys of `rlx record`."""

    out: str | None = setting(None, "FILE.mp4 or FILE.gif; by default, in the run's videos/.")
    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)
    deterministic: bool | None = setting(None, "Take the likeliest action in place of sampling.")
    max_steps: PositiveCount | None = setting(None, "The longest video, in agent steps.")
    seed: Count | None = setting(None, "Chooses the episode.")
    live: bool = setting(False, "Show the episode in a window; writes a video only with out=.")


def main(arguments: list[str]) -> int:
    """Record a video of a saved policy."""
    overrides, arguments = split_policy_overrides(arguments)
    paths, options = parse_arguments(RecordOptions, arguments, USAGE)
    if options.out is not None and not options.out.lower().endswith((".mp4", ".gif")):
        raise InputError(f"out={options.out} is not a video. End it in .mp4 or .gif.")
    saved = find_policy(paths, options.checkpoint, overrides)
    if options.live:
        from rlx.evaluation.video_output import open_display

        open_display()
    from rlx.evaluation.recording import record_episode

    config, deterministic = saved.config, options.deterministic
    with saved.playing() as policy:
        out = _video_path(options, saved, policy.model.num_timesteps)
        if out:
            _check_writable(out)
        video = record_episode(
            policy,
            config,
            out,
            seed=config.seed if options.seed is None else options.seed,
            deterministic=config.eval.deterministic if deterministic is None else deterministic,
            max_steps=options.max_steps or (config.video.max_steps if out else math.inf),
            live=options.live,
        )
    name = short_path(out) if out else config.env.name
    print(f"{name}: {video.seconds:.1f} s, {video.steps:,} steps, score {video.score:.2f}")
    return 0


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

"""`rlx eval`."""

import contextlib
import dataclasses
import json
import math
import sys

from rlx.cli.arguments import parse_arguments
from rlx.cli.policy import find_policy, split_env_words
from rlx.config.validation import Count, PositiveCount, section, setting
from rlx.evaluation.saved_policy import WHICH_HELP, Which

USAGE = """\
usage: rlx eval RUN [key=value...]
       rlx eval MODEL.zip env=NAME [key=value...]

Scores a policy on whole episodes. What is left out is taken from the run."""


@section
class EvalOptions:
    """The keys of `rlx eval`."""

    checkpoint: Which = setting("latest", WHICH_HELP)
    episodes: PositiveCount | None = setting(None, "How many to play.")
    deterministic: bool | None = setting(None, "Take the likeliest action in place of sampling.")
    max_steps: PositiveCount | None = setting(None, "Cut an episode here and count it as capped.")
    seed: Count | None = setting(None, "Chooses the episodes; none is one that training saw.")
    json: bool = setting(False, "Print JSON, with every episode's return and length.")


def main(arguments: list[str]) -> int:
    """Score a saved policy."""
    env_words, arguments = split_env_words(arguments)
    paths, options = parse_arguments(EvalOptions, arguments, USAGE)
    saved = find_policy(paths, options.checkpoint, env_words)
    from rlx.evaluation.scoring import describe, play_episodes, summarize

    config = saved.config
    settings = saved.eval_settings(
        episodes=options.episodes, deterministic=options.deterministic, max_steps=options.max_steps
    )
    seed = config.seed if options.seed is None else options.seed
    with contextlib.redirect_stdout(sys.stderr), saved.playing() as policy:
        played = play_episodes(policy, config.env, settings, config.hardware, seed)
    step = policy.model.num_timesteps
    evaluation = summarize(step, played)
    if not options.json:
        print(f"{config.env.name} at {step:,} steps: {describe(evaluation)}")
        return 0
    # JSON has no NaN.
    summary = {
        key: None if math.isnan(x) else x for key, x in dataclasses.asdict(evaluation).items()
    }
    details = {
        "deterministic": settings.deterministic,
        "returns": [each.score for each in played],
        "lengths": [each.length for each in played],
    }
    print(
        json.dumps(
            {"run": str(saved.run.path if saved.run else paths[0])} | summary | details, indent=2
        )
    )
    return 0

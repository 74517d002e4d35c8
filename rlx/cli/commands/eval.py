"""`rlx eval`."""

import contextlib
import dataclasses
import json
import math
import sys

from rlx.cli.arguments import parse_arguments
from rlx.cli.policy import WHICH_HELP, Which, load_policy
from rlx.config.schema import EvalConfig
from rlx.config.validation import Count, PositiveCount, section, setting
from rlx.system.children import guarding_descendants

USAGE = """\
usage: rlx eval RUN [key=value...]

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
    paths, options = parse_arguments(EvalOptions, arguments, USAGE)
    run, config, step, policy = load_policy(paths, options.checkpoint)
    from rlx.algorithms.threads import use_threads
    from rlx.evaluation.scoring import describe, play_episodes, summarize

    saved = config.eval
    settings = EvalConfig(
        episodes=options.episodes or saved.episodes or EvalConfig().episodes,
        deterministic=saved.deterministic
        if options.deterministic is None
        else options.deterministic,
        max_steps=options.max_steps or saved.max_steps,
    )
    seed = config.seed if options.seed is None else options.seed
    with guarding_descendants(), use_threads(1), contextlib.redirect_stdout(sys.stderr):
        played = play_episodes(policy, config.env, settings, config.hardware, seed)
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
    print(json.dumps({"run": str(run.path)} | summary | details, indent=2))
    return 0

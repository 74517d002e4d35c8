"""`rlx check`: report what would hinder training in an environment, and recommend a command."""

import contextlib
import math
import os
import re
import shlex
import sys
import textwrap

from rlx.cli.arguments import parse_arguments
from rlx.config.algorithms import OffPolicyConfig
from rlx.config.resolver import Resolved, resolve_one_run
from rlx.config.schema import Origin
from rlx.config.settings import PositiveCount, section, setting
from rlx.config.words import concealed_word
from rlx.errors import InputError
from rlx.system.children import kill_descendants_on_exit
from rlx.system.clock import StallWatch, warn_of_stalls
from rlx.system.user_code import add_to_module_path

USAGE = """\
usage: rlx check env=ID [steps=N] [key=value...]

Plays an environment at random, and reports what would hinder training, with a remedy for each.
It ends with the command that it recommends, and the time that this will take. It takes the keys of
`rlx train`, and fails only if the environment cannot train."""
_VERDICT_WIDTH, _TOPIC_WIDTH = 9, 15
_PATIENCE_SECONDS = 600  # for a first run
_SLOW_STEP_SECONDS = 1e-3


@section
class CheckOptions:
    """The keys of `rlx check` that are not those of `rlx train`."""

    steps: PositiveCount = setting(300, "The least number of random steps.")


def main(arguments: list[str]) -> int:
    """Check an environment. Return 1 if it cannot train."""
    own_words = [word for word in arguments if re.fullmatch(r"steps=.*|-h|--help", word)]
    _, options = parse_arguments(CheckOptions, own_words, USAGE)
    words = [word for word in arguments if word not in own_words]
    if not any(re.match(r"env(\.id)?=|--config-name|-cn", word) for word in words):
        raise InputError("Name the environment: rlx check env=module:Id, or env=LunarLander-v3.")
    from rlx.evaluation.env_report import Verdict, check_environment

    add_to_module_path(os.getcwd())
    config = resolve_one_run(words).draft
    can_train, stdout = True, sys.stdout
    with (
        kill_descendants_on_exit(),
        warn_of_stalls(StallWatch(), config.hardware.timeout),
        contextlib.redirect_stdout(sys.stderr),  # the environment may print
    ):
        for verdict, topic, text, word in check_environment(config, options.steps):
            can_train &= verdict is not Verdict.FAILED
            words += [word] if word else []
            label = verdict.ljust(_VERDICT_WIDTH) + topic.ljust(_TOPIC_WIDTH)
            text = textwrap.indent(text, " " * len(label)).lstrip()
            print(label + text, file=stdout, flush=True)
        if can_train:
            print(f"\n{_recommendation(words)}", file=stdout)
    return 0 if can_train else 1


def _recommendation(words: list[str]) -> str:
    """Return the command to train with, after a line that says how long it takes."""
    from rlx.launch.inspection import inspect_task
    from rlx.training.rehearsal import estimate_seconds

    resolved = resolve_one_run(words, inspect_task)
    seconds = estimate_seconds(resolved.config)
    if seconds > _PATIENCE_SECONDS and (more := _quicker_words(resolved)):
        words = [*words, *more]
        resolved = resolve_one_run(words, inspect_task)
        seconds = estimate_seconds(resolved.config)
    config = resolved.config
    return (
        f"This trains {config.algo.label} for {config.total_timesteps:,} steps, in about "
        f"{_rounded_time(seconds)} on this machine's CPU:\n"
        + shlex.join(["rlx", "train", *map(concealed_word, words)])
    )


def _quicker_words(resolved: Resolved) -> list[str]:
    """Return the words for a shorter first run, unless the user or an entry has set the budget."""
    from gymnasium import spaces

    from rlx.envs.quick_check import quick_check

    config = resolved.config
    if not resolved.recipe.is_general or config.origin("total_timesteps") is not Origin.DEFAULT:
        return []
    _, actions, trial = quick_check(config.env, config.hardware)
    # Beside a slow step, the updates of an algorithm that needs fewer steps cost little.
    is_free = not (resolved.is_algo_chosen or config.algo.user_keys or trial.has_masks)
    is_free &= trial.batch is None  # Its copies share the cost of a step.
    if is_free and config.hardware.world_size == 1 and trial.step_seconds > _SLOW_STEP_SECONDS:
        if isinstance(actions, spaces.Box):
            return ["algo=sac", "total_timesteps=20_000"]
        if isinstance(actions, spaces.Discrete):
            return ["algo=dqn", "total_timesteps=60_000"]
    is_off_policy = isinstance(config.algo, OffPolicyConfig)
    return [f"total_timesteps={60_000 if is_off_policy else 200_000:_}"]


def _rounded_time(seconds: float) -> str:
    if seconds < 100:
        return f"{5 * math.ceil(seconds / 5)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 100 * 60 else f"{seconds / 3600:,.0f} hours"

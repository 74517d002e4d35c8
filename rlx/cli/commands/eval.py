"""`rlx eval`: score a saved policy or a rule."""

import contextlib
import dataclasses
import json
import math
import shlex
import sys

from rlx.api.evaluation import EvaluateOptions, EvaluationResult, evaluate
from rlx.cli.arguments import parse_arguments
from rlx.config.settings import section, setting
from rlx.errors import InputError
from rlx.policies.loading import one_path, split_policy_overrides
from rlx.runs.logs import Evaluation

USAGE = """\
usage: rlx eval RUN [key=value...]
       rlx eval MODEL.zip env=NAME [key=value...]
       rlx eval env=NAME policy=RULE [key=value...]

Scores a policy on whole episodes. What is left out is taken from the run.
env.kwargs.KEY=VALUE and other env.* keys score it on a variant, and eval.n_envs on more copies.
With both RUN and policy=, the rule plays the run's evaluation episodes."""


@section
class EvalOptions(EvaluateOptions):
    """The keys of `rlx eval`."""

    policy: str | None = setting(None, "A rule to score: random, or module.function.")
    json: bool = setting(False, "Print JSON, with every episode's return and length.")


def main(arguments: list[str]) -> int:
    """Score a saved policy or a rule."""
    overrides, arguments = split_policy_overrides(arguments)
    paths, options = parse_arguments(EvalOptions, arguments, USAGE)
    if overrides and not (paths or options.policy):
        raise InputError("Name a run, or a rule: policy=random, or policy=module.function.")
    keywords = {key.name: getattr(options, key.name) for key in dataclasses.fields(EvaluateOptions)}
    with contextlib.redirect_stdout(sys.stderr):  # the environment may print
        if options.policy:
            run = one_path(paths) if paths else None
            result = evaluate(options.policy, *overrides, env=run, **keywords)
        else:
            result = evaluate(one_path(paths), *overrides, **keywords)
    print(_as_json(result, options.policy) if options.json else result)
    if result.trace and not options.json:
        print(f"Next: rlx plot {shlex.quote(str(result.trace))}")
    return 0


def _as_json(result: EvaluationResult, rule: str | None) -> str:
    summary = {key.name: getattr(result, key.name) for key in dataclasses.fields(Evaluation)}
    fields = {
        "run": str(result.run) if result.run else None,
        **({"policy": rule} if rule else {}),
        # JSON has no NaN.
        **{
            key: None if value is None or math.isnan(value) else value
            for key, value in summary.items()
        },
        "deterministic": result.deterministic,
        "sampled_mean": result.sampled_mean,
        "returns": result.returns,
        "lengths": result.lengths,
    }
    return json.dumps(fields, indent=2)

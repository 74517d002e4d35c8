"""`check`: what would hinder training in an environment, and how long a run will take."""

import html
import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlx.api.process import leaving_process_unchanged
from rlx.api.request import Env, Keys, Request
from rlx.config.algorithms import OffPolicyConfig
from rlx.config.schema import Origin
from rlx.config.settings import PositiveCount, section, setting, validate
from rlx.errors import InputError
from rlx.system.children import kill_descendants_on_exit
from rlx.system.clock import StallWatch, warn_of_stalls

if TYPE_CHECKING:
    from rlx.config.resolver import Resolved
    from rlx.evaluation.env_report import Finding

_VERDICT_WIDTH, _TOPIC_WIDTH = 9, 15
_PATIENCE_SECONDS = 600  # for a first run
# An off-policy algorithm saves time if a step is slow, and XQC if it is very slow.
_SLOW_STEP_SECONDS, _VERY_SLOW_STEP_SECONDS = 1e-3, 5e-3
_DEFAULT_STEPS = 300


@section
class CheckOptions:
    """The keys of `rlx check` that are not those of `rlx train`."""

    steps: PositiveCount = setting(_DEFAULT_STEPS, "The least number of random steps.")


@dataclass(frozen=True)
class Estimate:
    """How long the recommended run will take."""

    algo: str
    total_timesteps: int
    seconds: float

    def __str__(self) -> str:
        return (
            f"This trains {self.algo} for {self.total_timesteps:,} steps, in about "
            f"{_rounded_time(self.seconds)} on this machine's CPU"
        )


@dataclass(frozen=True, repr=False)
class Check:
    """The result of `rlx.check`."""

    findings: "list[Finding]"  # each has a `verdict`, a `topic` and a `text`
    words: list[str]  # the key=value words that rlx recommends adding for `rlx.train`
    estimate: Estimate | None  # None if the environment cannot train

    @property
    def can_train(self) -> bool:
        """Whether no finding is a failure."""
        return self.estimate is not None

    def __repr__(self) -> str:
        return "\n".join([*map(format_finding, self.findings), "", self._advice()])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align: left; white-space: pre-wrap">{}</td>'
        rows = (
            "".join(cell.format(html.escape(text)) for text in (one.verdict, one.topic, one.text))
            for one in self.findings
        )
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table><p>{html.escape(self._advice())}</p>"

    def _advice(self) -> str:
        if self.estimate is None:
            return "It cannot train."
        arguments = ", ".join([*map(repr, self.words), "..."])
        return f"{self.estimate}: rlx.train({arguments}) with the same arguments."


def check(
    env: "Env | None" = None,
    *words: str,
    steps: int = _DEFAULT_STEPS,
    env_kwargs: Keys | None = None,
    config: Keys | None = None,
    **keys: Any,
) -> Check:
    """Play an environment at random, and report what would hinder training, as `rlx check` does.

    An environment that cannot train raises nothing: its result says why.

    :param steps: The least number of random steps. The other arguments are those of `train`.
    """
    if isinstance(env, str) and "=" in env:
        words = (env, *words)
        env = None
    own_words = [word for word in words if str(word).startswith("steps=")]
    given = own_words[-1].removeprefix("steps=") if own_words else steps
    options = validate(CheckOptions, {"steps": given})
    others = [word for word in words if word not in own_words]
    with leaving_process_unchanged():
        request = Request.of(others, env=env, env_kwargs=env_kwargs, config=config, keys=keys)
        from rlx.algorithms.rng import preserved_rng

        with preserved_rng():
            return check_request(request, options)


def check_request(
    request: Request,
    options: CheckOptions,
    on_finding: "Callable[[Finding], object]" = lambda finding: None,
) -> Check:
    """Check the environment of a request. `on_finding` gets each finding as soon as it is made."""
    naming = re.compile(r"env(\.id)?=|--config-name|-cn")
    if not any(map(naming.match, request.words_of_new_run)):
        raise InputError("Name the environment: rlx check env=module:Id, or env=LunarLander-v3.")
    from rlx.evaluation.env_report import Verdict, check_environment

    config, findings = request.resolve().draft, []
    with kill_descendants_on_exit(), warn_of_stalls(StallWatch(), config.hardware.timeout):
        for finding in check_environment(config, options.steps):
            on_finding(finding)
            findings.append(finding)
        words = [finding.word for finding in findings if finding.word]
        if any(finding.verdict is Verdict.FAILED for finding in findings):
            return Check(findings, words, None)
        resolved = request.with_words(*words).resolve(for_training=True)
        estimate = _estimate(resolved)
        if estimate.seconds > _PATIENCE_SECONDS and (quicker := _quicker_words(resolved)):
            words += quicker
            estimate = _estimate(request.with_words(*words).resolve(for_training=True))
    return Check(findings, words, estimate)


def format_finding(finding: "Finding") -> str:
    """Return a finding as a line of the report, with any further lines indented."""
    label = finding.verdict.ljust(_VERDICT_WIDTH) + finding.topic.ljust(_TOPIC_WIDTH)
    return label + textwrap.indent(finding.text, " " * len(label)).lstrip()


def _estimate(resolved: "Resolved") -> Estimate:
    from rlx.training.rehearsal import estimate_seconds

    config = resolved.config
    return Estimate(str(config.algo.label), config.total_timesteps, estimate_seconds(config))


def _quicker_words(resolved: "Resolved") -> list[str]:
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
            algo = "xqc" if trial.step_seconds > _VERY_SLOW_STEP_SECONDS else "sac"
            return [f"algo={algo}", "total_timesteps=20_000"]
        if isinstance(actions, spaces.Discrete):
            return ["algo=rainbow", "total_timesteps=30_000"]
    is_off_policy = isinstance(config.algo, OffPolicyConfig)
    return [f"total_timesteps={60_000 if is_off_policy else 200_000:_}"]


def _rounded_time(seconds: float) -> str:
    if seconds < 100:
        return f"{5 * math.ceil(seconds / 5)} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 100 * 60 else f"{seconds / 3600:,.0f} hours"

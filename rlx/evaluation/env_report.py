"""The report of `rlx check`: play an environment at random, and say what would hinder training."""

import contextlib
import enum
import functools
import itertools
import re
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.envs.adaptation import Adaptation
from rlx.envs.batched.tracker import MAX_ACTION_BYTES, SAVE_STATE
from rlx.envs.copies import examine_copies
from rlx.envs.families import family_module, make_renderer
from rlx.envs.quick_check import Findings, examine, trial_backend
from rlx.envs.state import add_to_checksum
from rlx.envs.trial import BatchFacts, Trial, random_action
from rlx.envs.vector.base import Step, VectorEnv, check_step
from rlx.envs.vector.pool import EnvPool
from rlx.errors import BrokenEnvironment, EnvironmentFault, InputError, RunError

_SEED = 0
_MAX_SECONDS = 10.0  # for each part of the check that steps
# Random play goes on past the steps that were asked for, until this many episodes have ended.
_MIN_EPISODES, _MAX_EXTRA_STEPS = 5, 10_000
_REPLAYED_STEPS = 100
_EPISODE_LIMIT = "env.max_episode_steps=1000"
_MAX_TEXT_LENGTH = 400


class Verdict(enum.StrEnum):
    """How serious a finding is. Only FAILED keeps an environment from training."""

    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"


class Finding(NamedTuple):
    """One line of the report. The text of a warning or a failure ends with its remedy."""

    verdict: Verdict
    topic: str
    text: str
    word: str | None = None  # the remedy, if that is one key=value


_ok = functools.partial(Finding, Verdict.OK)
_warning = functools.partial(Finding, Verdict.WARNING)


@dataclass
class _RandomPlay:
    """The record of random actions in one copy of the environment, from one seed."""

    checksums: list[int]  # of the first observation, and then of each step
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    episodes: list[tuple[float, int]] = field(default_factory=list)  # score and length
    seconds: float = 0.0


def check_environment(config: TrainConfig, steps: int) -> Iterator[Finding]:
    """Yield each finding as soon as it is made. A failure is the last."""
    try:
        examined = examine(config.env, config.hardware, steps, _MAX_SECONDS)
        yield from _interface_findings(examined)
        if examined.trial.batch:
            config = replace(config, env=replace(config.env, batched=True))  # type: ignore[call-arg]
        else:
            yield from _run_library_checkers(config)
        yield from _check_behaviour(config, steps, examined.trial)
    except (BrokenEnvironment, EnvironmentFault) as error:
        yield Finding(Verdict.FAILED, "API", str(error))
    except RunError as error:
        # The error's own remedy is for a run that is training.
        text = re.sub(r" Nothing was learnt.*", " Mend it.", str(error))
        yield Finding(Verdict.FAILED, "values", text)
    else:
        if isinstance(config.env, GymConfig) and not config.env.is_batched:
            yield _check_copies(config)
        yield _check_rendering(config)


def _interface_findings(examined: Findings) -> Iterator[Finding]:
    observation_space, action_space, trial = examined
    if trial.steps:
        text = f"Gymnasium's; {trial.steps} steps had the declared shapes and types, and no NaN"
        yield _ok("API", text)
    text = f"the policy observes {observation_space}, and acts in {action_space}"
    yield _ok("spaces", _one_line(text))
    if trial.recipe:
        for note in Adaptation(**trial.recipe).notes:
            yield _ok("adapted", _one_line(note))
    for text in trial.warnings:
        yield _warning("bounds", text)
    if trial.steps and not trial.warnings:
        yield _ok("bounds", "every observation lay inside its space")
    if trial.batch:
        size = trial.batch.fixed_size
        text = f"one simulator steps {size or 'n_envs'} copies"
        if trial.batch.has_reset_steps:
            text += "; the step that a copy spends on its reset is left out"
        yield _ok("batched", text, f"n_envs={size}" if size else None)
    if trial.has_masks:
        yield _ok("masks", "it has action_masks(), so the default algorithm is maskable_ppo")
    if trial.reports_success:
        yield _ok("success", "info has is_success, so the success rate will be logged")


def _run_library_checkers(config: TrainConfig) -> Iterator[Finding]:
    """Run Gymnasium's and SB3's `check_env`. rlx's own check has passed, so these only warn."""
    if not isinstance(config.env, GymConfig):
        return
    from gymnasium.utils.env_checker import check_env as gymnasium_check
    from stable_baselines3.common.env_checker import check_env as sb3_check

    checkers: dict[str, Callable[[gym.Env], None]] = {
        "Gymnasium": lambda env: gymnasium_check(
            env.unwrapped, skip_render_check=True, skip_close_check=True
        ),
        "SB3": lambda env: sb3_check(env, warn=False),
    }
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(family_module(config.env).make_env(config.env)) as env,
    ):
        for library, check in checkers.items():
            try:
                if env.has_wrapper_attr("action_masks"):
                    yield _ok(library, "its checker is left out, since it ignores masks")
                    continue
                check(env)
            except Exception as error:
                complaint = _one_line(str(error) or repr(error))
                yield _warning(
                    library, f"its checker says: {complaint} (rlx can train all the same)"
                )
            else:
                yield _ok(library, "its checker passes")


def _check_behaviour(config: TrainConfig, steps: int, trial: Trial) -> Iterator[Finding]:
    with _make_one_copy(config) as envs:
        initial_state = envs.save_state([0])[0]
        play = _play_randomly(envs, steps, trial.has_masks)
        envs.reset([0], [_SEED])
        unsaved_attributes = envs.snapshot([0])[0].changed_attributes
        envs.load_state([0], initial_state)
        repeats_in_used_copy = _replays_alike(envs, play)
    if trial.batch:
        yield _simulator_resume_finding(config, play, trial.batch)
    elif repeats_in_used_copy:
        yield _ok("seeds", "the same seed and actions repeat an episode")
        if unsaved_attributes:
            yield _unsaved_state_warning("may not be exact", unsaved_attributes)
        else:
            yield _ok("resume", "exact, as far as these steps show")
    else:
        yield from _explain_failed_replay(config, play, unsaved_attributes)
    yield from _episode_findings(play)
    yield _check_rewards(play)
    yield _ok("speed", f"{len(play.actions) / play.seconds:,.0f} steps/s in one copy")


def _simulator_resume_finding(config: TrainConfig, play: _RandomPlay, facts: BatchFacts) -> Finding:
    if facts.state_is_whole:
        return _ok("resume", "exact, from its state_dict, as far as these steps show")
    with _make_one_copy(config) as envs:
        if not _replays_alike(envs, play):
            cause = "the same seed and actions gave another episode"
            return _warning("resume", f"not exact: {cause}. Use reset's seed, or {SAVE_STATE}.")
    steps = MAX_ACTION_BYTES // play.actions[0].nbytes
    return _ok("resume", f"exact for {steps:,.0f} steps, by replaying them; for more, {SAVE_STATE}")


def _explain_failed_replay(
    config: TrainConfig, play: _RandomPlay, unsaved_attributes: list[str]
) -> Iterator[Finding]:
    """Tell an environment that ignores its seed from one with a state that outlasts a reset."""
    with _make_one_copy(config) as envs:
        repeats_in_new_copy = _replays_alike(envs, play)
    if repeats_in_new_copy:
        yield _ok("seeds", "a seed repeats an episode in a new copy, but not in a used one")
    else:
        yield _warning(
            "seeds",
            "the same seed and actions gave another episode. Call super().reset(seed=seed) in "
            "reset, and draw from self.np_random.",
        )
        yield _warning("resume", "not exact until a seed repeats an episode")
    if repeats_in_new_copy or unsaved_attributes:
        yield _unsaved_state_warning("not exact", unsaved_attributes)


def _unsaved_state_warning(consequence: str, attributes: list[str]) -> Finding:
    return _warning(
        "resume",
        f"{consequence}: {', '.join(attributes) or 'something'} lasts across a seeded reset. "
        "Give the class state_dict() and load_state_dict(state).",
    )


def _make_one_copy(config: TrainConfig) -> VectorEnv:
    return EnvPool(config.env, 1, trial_backend(config.env, config.hardware))


def _play_randomly(envs: VectorEnv, steps: int, has_masks: bool) -> _RandomPlay:
    """Take at least `steps` random steps, and more until a few episodes have ended."""
    envs.action_space.seed(_SEED)
    play, score, length = _RandomPlay([_reset_checksum(envs)]), 0.0, 0
    while len(play.actions) < steps + _MAX_EXTRA_STEPS and play.seconds <= _MAX_SECONDS:
        if len(play.actions) >= steps and len(play.episodes) >= _MIN_EPISODES:
            break
        mask = envs.env_method([0], "action_masks")[0] if has_masks else None
        actions = np.array([random_action(envs.action_space, mask)])
        start = time.perf_counter()
        step = envs.step(actions)
        play.seconds += time.perf_counter() - start
        check_step(step)
        play.actions.append(actions)
        play.checksums.append(_step_checksum(step))
        play.rewards.append(float(step.rewards[0]))
        score, length = score + float(step.scores[0]), length + 1
        if step.game_over[0]:
            play.episodes.append((score, length))
            score, length = 0.0, 0
    return play


def _replays_alike(envs: VectorEnv, play: _RandomPlay) -> bool:
    """Return whether the same seed and actions give the same first steps again."""
    if _reset_checksum(envs) != play.checksums[0]:
        return False
    steps = itertools.islice(zip(play.actions, play.checksums[1:], strict=True), _REPLAYED_STEPS)
    return all(_step_checksum(envs.step(actions)) == checksum for actions, checksum in steps)


def _reset_checksum(envs: VectorEnv) -> int:
    return add_to_checksum(envs.reset([0], [_SEED]), 0)


def _step_checksum(step: Step) -> int:
    return add_to_checksum((step.observations, step.scores), 0)


def _episode_findings(play: _RandomPlay) -> Iterator[Finding]:
    if not play.episodes:
        yield _warning(
            "episodes",
            f"none ended in {len(play.actions):,} random steps, and only whole ones are logged. "
            f"Add {_EPISODE_LIMIT}.",
        )._replace(word=_EPISODE_LIMIT)
        return
    scores, lengths = np.array(play.episodes).T
    shortest, longest = int(lengths.min()), int(lengths.max())
    span = str(shortest) if shortest == longest else f"{shortest} to {longest}"
    yield _ok("episodes", f"{len(scores)} ended, after {span} steps")
    yield _ok("random policy", f"scores {scores.mean():.2f} ± {scores.std():.2f}")


def _check_rewards(play: _RandomPlay) -> Finding:
    if not any(play.rewards):
        remedy = "Check that a reward can be earned; if that is rare, reward progress too."
        return _warning("rewards", f"all {len(play.rewards):,} were 0. {remedy}")
    return _ok("rewards", f"from {min(play.rewards):.3g} to {max(play.rewards):.3g}")


def _check_copies(config: TrainConfig) -> Finding:
    if obstacle := examine_copies(config.env, config.hardware).obstacle:
        return _ok("copies", f"the recipe trains on one, because {obstacle}")
    return _ok("copies", "many are cheap and safe")


def _check_rendering(config: TrainConfig) -> Finding:
    try:
        with warnings.catch_warnings(action="ignore"), make_renderer(config.env) as renderer:
            renderer.reset([0], [_SEED])
            height, width = renderer.frame().shape[:2]
    except InputError as error:  # it names its own remedy
        return _warning("render", _one_line(str(error)))
    except Exception as error:
        remedy = "For videos, have render() return an array of height x width x 3 bytes."
        return _warning("render", f"no picture ({_one_line(str(error) or repr(error))}). {remedy}")
    return _ok("render", f"{width}x{height} pixels")


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _MAX_TEXT_LENGTH else f"{line[:_MAX_TEXT_LENGTH]} ..."

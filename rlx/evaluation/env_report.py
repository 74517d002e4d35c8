"""The full check of an environment: each finding is a line of `rlx check`."""

import contextlib
import itertools
import re
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from rlx.config.environments import GymConfig
from rlx.config.schema import TrainConfig
from rlx.envs.checks.finite import check_step
from rlx.envs.checks.quick import Findings, examine, trial_backend
from rlx.envs.checks.trial import random_action
from rlx.envs.fingerprint import add_to_checksum
from rlx.envs.registry import family_module, make_renderer
from rlx.envs.spaces.adaptation import Adaptation
from rlx.envs.vector.base import Call, Observation, arrays
from rlx.envs.vector.pool import EnvPool
from rlx.errors import BrokenEnvironment, EnvironmentFault, RunError

_SECONDS = 10.0  # for each part that steps
_EPISODES, _MOST_STEPS = 5, 10_000
_REPEATED_STEPS = 100
# A network that starts with weights near 1 learns slowly from values far outside these.
_TINY_OBSERVATION, _LARGE_OBSERVATION = 0.05, 50.0
_TINY_REWARD, _LARGE_REWARD = 1e-3, 200.0
_SEED = 0


class Finding(NamedTuple):
    """One line of the report. The text of a warning or a failure ends with its remedy."""

    verdict: Literal["ok", "warning", "FAILED"]
    topic: str
    text: str


@dataclass
class _Play:
    """What random actions from one seed led to."""

    actions: list[np.ndarray] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    episodes: list[tuple[float, int]] = field(default_factory=list)
    largest_observation: float = 0.0
    seconds: float = 0.0


def check_environment(config: TrainConfig, steps: int) -> Iterator[Finding]:
    """The findings, as they come. They end at the first that would keep it from training."""
    try:
        found = examine(config.env, config.hardware, steps, _SECONDS)
        yield from _interface(found)
        yield from _checkers(config)
        yield from _behaviour(config, found, steps)
    except (BrokenEnvironment, EnvironmentFault) as error:
        yield Finding("FAILED", "API", str(error))
        return
    except RunError as error:
        yield Finding("FAILED", "values", re.sub(r" Nothing was learnt.*", " Mend it.", str(error)))
        return
    yield _copies(config)
    yield _rendering(config)


def _interface(found: Findings) -> Iterator[Finding]:
    trial = found.trial
    if trial.steps:
        text = f"Gymnasium's; {trial.steps} steps had the declared shapes and types, and no NaN"
        yield Finding("ok", "API", text)
    text = f"the policy observes {found.observation_space}, and acts in {found.action_space}"
    yield Finding("ok", "spaces", _one_line(text))
    for note in Adaptation(**trial.recipe).notes if trial.recipe else []:
        yield Finding("ok", "adapted", _one_line(note))
    yield from (Finding("warning", "bounds", text) for text in trial.warnings)
    if trial.steps and not trial.warnings:
        yield Finding("ok", "bounds", "every observation lay inside its space")
    if trial.has_masks:
        yield Finding("ok", "masks", "it has action_masks(), which only algo=maskable_ppo keeps to")
    if trial.reports_success:
        yield Finding("ok", "success", "info has is_success, so the success rate will be logged")


def _checkers(config: TrainConfig) -> Iterator[Finding]:
    """The first complaint of each library. rlx itself has found nothing that stops training."""
    if not isinstance(config.env, GymConfig):
        return
    from gymnasium.utils.env_checker import check_env as gymnasiums
    from stable_baselines3.common.env_checker import check_env as sb3s

    checkers: dict[str, Callable[[Any], None]] = {
        "Gymnasium": lambda env: gymnasiums(
            env.unwrapped, skip_render_check=True, skip_close_check=True
        ),
        "SB3": lambda env: sb3s(env, warn=False),
    }
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(family_module(config.env).make_env(config.env)) as env,
    ):
        for name, check in checkers.items():
            try:
                if env.has_wrapper_attr("action_masks"):
                    yield Finding("ok", name, "its checker is left out, since it ignores masks")
                    continue
                check(env)
            except Exception as error:
                text = f"its checker says: {_one_line(str(error) or repr(error))}"
                yield Finding("warning", name, f"{text} (rlx can train all the same)")
            else:
                yield Finding("ok", name, "its checker passes")


def _behaviour(config: TrainConfig, found: Findings, steps: int) -> Iterator[Finding]:
    with _one_copy(config) as pool:
        state, has_masks = pool.call([0], Call("state"))[0], found.trial.has_masks
        first = _play(pool, has_masks, steps)
        pool.reset({0: _SEED})
        used = pool.call([0], Call("snapshot"))[0]
        pool.call([0], Call("load_state", "", (state,)))
        repeats = _repeats(pool, first)
    lasting = used.changed_attributes if used else []
    if repeats:
        yield Finding("ok", "seeds", "the same seed and actions repeat an episode")
    else:
        with _one_copy(config) as pool:
            is_seeded = _repeats(pool, first)
        yield _seeds(is_seeded)
        if not is_seeded:
            yield Finding("warning", "resume", "not exact until a seed repeats an episode")
    if lasting or (not repeats and is_seeded):
        names = ", ".join(lasting) or "something"
        yield Finding(
            "warning",
            "resume",
            f"{'may not be' if repeats else 'not'} exact: {names} lasts across a seeded reset. "
            "Give the class state_dict() and load_state_dict(state).",
        )
    elif repeats:
        yield Finding("ok", "resume", "exact, as far as these steps show")
    yield from _episodes(first)
    yield _observation_scale(first, config)
    yield _reward_scale(first, config)
    yield Finding("ok", "speed", f"{len(first.actions) / first.seconds:,.0f} steps/s in one copy")


def _one_copy(config: TrainConfig) -> contextlib.closing[EnvPool]:
    return contextlib.closing(EnvPool(config.env, 1, trial_backend(config.env, config.hardware)))


def _play(pool: EnvPool, has_masks: bool, steps: int) -> _Play:
    """At least `steps`, and more until a few episodes have ended."""
    play, score, length = _Play(), 0.0, 0
    pool.action_space.seed(_SEED)
    play.checksums.append(add_to_checksum(pool.reset({0: _SEED})[0], 0))
    while len(play.actions) < (steps if len(play.episodes) >= _EPISODES else _MOST_STEPS + steps):
        mask = pool.call([0], Call("method", "action_masks"))[0] if has_masks else None
        play.actions.append(np.array([random_action(pool.action_space, mask)]))
        start = time.perf_counter()
        step = pool.step(play.actions[-1], {})
        play.seconds += time.perf_counter() - start
        check_step(step)
        play.checksums.append(add_to_checksum((step.observations, step.scores), 0))
        play.rewards.append(float(step.rewards[0]))
        largest = _largest(step.observations, pool.observation_space)
        play.largest_observation = max(play.largest_observation, largest)
        score, length = score + float(step.scores[0]), length + 1
        if any(end.game_over for end in step.ends):
            play.episodes.append((score, length))
            score, length = 0.0, 0
        if play.seconds > _SECONDS:
            break
    return play


def _repeats(pool: EnvPool, play: _Play) -> bool:
    if add_to_checksum(pool.reset({0: _SEED})[0], 0) != play.checksums[0]:
        return False
    steps = zip(play.actions, play.checksums[1:], strict=True)
    for action, checksum in itertools.islice(steps, _REPEATED_STEPS):
        step = pool.step(action, {})
        if add_to_checksum((step.observations, step.scores), 0) != checksum:
            return False
    return True


def _seeds(is_seeded: bool) -> Finding:
    if is_seeded:
        return Finding(
            "ok", "seeds", "a seed repeats an episode in a new copy, but not in a used one"
        )
    return Finding(
        "warning",
        "seeds",
        "the same seed and actions gave another episode. Call super().reset(seed=seed) in reset, "
        "and draw from self.np_random.",
    )


def _episodes(play: _Play) -> Iterator[Finding]:
    if not play.episodes:
        yield Finding(
            "warning",
            "episodes",
            f"none ended in {len(play.actions):,} random steps, and only whole ones are logged. "
            "Add env.max_episode_steps=1000.",
        )
        return
    scores, lengths = np.array(play.episodes).T
    text = f"{len(scores)} ended, after {lengths.min():.0f} to {lengths.max():.0f} steps"
    yield Finding("ok", "episodes", text)
    yield Finding("ok", "random policy", f"scores {scores.mean():.2f} ± {scores.std():.2f}")


def _largest(observations: Observation, space: spaces.Space[Any]) -> float:
    """SB3 scales images itself, and makes one-hot vectors of discrete values."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    sizes = [
        float(np.abs(values.astype(np.float64)).max())
        for values, part in zip(arrays(observations), parts, strict=True)
        if isinstance(part, spaces.Box) and not (part.dtype == np.uint8 and len(part.shape) == 3)
    ]
    return max(sizes, default=1.0)


def _observation_scale(play: _Play, config: TrainConfig) -> Finding:
    text = f"the policy gets values up to {play.largest_observation:.3g}"
    is_usual = _TINY_OBSERVATION <= play.largest_observation <= _LARGE_OBSERVATION
    if not is_usual and not config.normalize.obs:
        return Finding("warning", "observations", f"{text}. Add normalize.obs=true.")
    return Finding("ok", "observations", text)


def _reward_scale(play: _Play, config: TrainConfig) -> Finding:
    rewards = np.array(play.rewards) * config.env.reward_scale
    text, largest = f"from {rewards.min():.3g} to {rewards.max():.3g}", np.abs(rewards).max()
    if not largest:
        remedy = "Check that it can pay; if it seldom does, reward progress too."
        return Finding("warning", "rewards", f"all {len(rewards):,} were 0. {remedy}")
    if not _TINY_REWARD <= largest <= _LARGE_REWARD and not config.normalize.reward:
        scale = config.env.reward_scale * 10.0 ** -np.floor(np.log10(largest))
        remedy = f"Add normalize.reward=true, or env.reward_scale={scale:g}."
        return Finding("warning", "rewards", f"{text}. {remedy}")
    return Finding("ok", "rewards", text)


def _copies(config: TrainConfig) -> Finding:
    backend, start = trial_backend(config.env, config.hardware), time.perf_counter()
    try:
        with contextlib.closing(EnvPool(config.env, 2, backend)) as pool:
            seconds, is_isolated = (time.perf_counter() - start) / 2, pool.backend != backend
    except EnvironmentFault:
        remedy = "Train with n_envs=1."
        return Finding("warning", "copies", f"a second one cannot be built beside it. {remedy}")
    if is_isolated:
        return Finding("ok", "copies", "only one fits in a process, so each will get its own")
    return Finding("ok", "copies", f"several fit in a process, and each takes {seconds:.2g} s")


def _rendering(config: TrainConfig) -> Finding:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.closing(make_renderer(config.env)) as renderer,
        ):
            renderer.reset({0: _SEED})
            height, width = renderer.frame().shape[:2]
    except Exception as error:
        cause = _one_line(str(error) or repr(error))
        remedy = "For videos, have render() return an array of height x width x 3 bytes."
        return Finding("warning", "render", f"no picture ({cause}). {remedy}")
    return Finding("ok", "render", f"{width}x{height} pixels")


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 400 else f"{line[:400]} ..."

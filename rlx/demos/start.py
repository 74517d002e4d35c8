"""Starting an agent from demonstrations: collecting them, cloning, and fitting the values."""

import contextlib
import logging
import statistics
import time
from typing import NamedTuple

from rlx.algorithms.sb3.agents import OffPolicyAgent, OnPolicyAgent, SB3Agent
from rlx.config.algorithms import DQNConfig
from rlx.config.schema import TrainConfig
from rlx.demos.demonstrators import Demonstrator
from rlx.demos.imitation import Imitation
from rlx.demos.off_policy import ActorImitation, QImitation
from rlx.demos.on_policy import OnPolicyImitation
from rlx.demos.playing import Playground
from rlx.demos.recordings import Recording
from rlx.demos.sources import open_source
from rlx.demos.transitions import join

_DEFAULT_STEPS = 10_000  # of play, unless the budget is smaller or `demos.episodes` is set
_ROUNDS = 4
# Gradient steps of cloning: after each round but the last, and on all that there is.
_ROUND_STEPS, _FINAL_STEPS = 200, 1_200

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """What the demonstrations have left, besides the agent's new state."""

    steps: int
    digest: str | None
    env_state: bytes | None  # of the wrappers, on which the clone's observations may depend


def make_imitation(agent: SB3Agent, config: TrainConfig) -> Imitation:
    """Return an agent's imitation. From now on it protects the clone in the agent's updates."""
    if isinstance(agent, OnPolicyAgent):
        return OnPolicyImitation(agent, config)
    assert isinstance(agent, OffPolicyAgent)
    return (QImitation if isinstance(config.algo, DQNConfig) else ActorImitation)(agent, config)


def start_from_demos(imitation: Imitation, working_dir: str) -> Start:
    """Teach a new agent what `demos.source` does, and prepare it to train on from there."""
    config, start_time = imitation.config, time.monotonic()
    log.info("Learning from the demonstrations of %s.", config.demos.source_name)
    source = open_source(config, working_dir)
    if isinstance(source, Demonstrator):
        recording = _learn_by_playing(imitation, source)
    else:
        recording = source
        imitation.observe(source.transitions)
        imitation.clone(source.transitions, _FINAL_STEPS + (_ROUNDS - 1) * _ROUND_STEPS)
        imitation.prepare_to_train(source.transitions, source.transitions)
    log.info(
        "Demonstrations: %s steps, apart from the budget, in %.0f s. The demonstrator scored %.2f "
        "over %s episode(s).",
        f"{recording.transitions.size:,}",
        time.monotonic() - start_time,
        statistics.fmean(recording.scores),
        len(recording.scores),
    )
    return Start(recording.transitions.size, recording.digest, recording.env_state)


def _learn_by_playing(imitation: Imitation, demonstrator: Demonstrator) -> Recording:
    """Run DAgger (Ross et al., 2011), and return all its steps with the demonstrator's own scores.

    The demonstrator plays the first round. In the others the clone plays with noise, and the
    demonstrator says what it would have done. So the clone learns to recover from its mistakes.
    """
    config = imitation.config
    steps = min(_DEFAULT_STEPS, config.total_timesteps) / _ROUNDS
    limits = [{"steps": steps}] * _ROUNDS
    if episodes := config.demos.episodes:
        shares = (len(range(index, episodes, _ROUNDS)) for index in range(_ROUNDS))
        limits = [{"episodes": share} for share in shares if share]
    with contextlib.closing(Playground(config, demonstrator)) as playground:
        first, scores = playground.play(None, **limits[0])
        imitation.observe(first)
        rounds = [first]
        for limit in limits[1:]:
            imitation.clone(join(rounds), _ROUND_STEPS)
            rounds.append(playground.play(imitation.explore, **limit).transitions)
            imitation.observe(rounds[-1])
        env_state = playground.env_state()
    data = join(rounds)
    imitation.clone(data, _FINAL_STEPS)
    imitation.prepare_to_train(data, join(rounds[1:] or rounds))
    return Recording(data, scores, env_state, demonstrator.digest)

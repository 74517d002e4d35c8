"""Finding what `demos.source` names, and refusing a run that cannot start from it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.algorithms.arguments import stock_class
from rlx.algorithms.rng import preserved_rng
from rlx.config.algorithms import OffPolicyConfig, algorithm_of, has_own_buffer
from rlx.config.environments import family_of
from rlx.config.schema import TrainConfig
from rlx.demos.demonstrators import Demonstrator, RuleDemonstrator, RunDemonstrator
from rlx.demos.playing import Playground
from rlx.demos.recordings import Recording, from_minari, from_trace
from rlx.envs.quick_check import with_batched_key
from rlx.errors import InputError
from rlx.policies.rules import RANDOM
from rlx.system.children import kill_descendants_on_exit
from rlx.system.user_code import add_to_module_path

_COVERED = (
    *("ppo", "maskable_ppo", "a2c", "a3c", "ba3c", "trpo"),
    *("sac", "tqc", "td3", "ddpg", "xqc", "dqn", "qrdqn", "rainbow"),
)
_MINARI_ID = re.compile(r"[\w/-]+-v\d+")
_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")
_TRIAL_STEPS = 10


def open_source(config: TrainConfig, working_dir: str) -> Demonstrator | Recording:
    """Return the demonstrator or the recording that `demos.source` names. Raises InputError."""
    source = str(config.demos.source)
    path = Path(working_dir, Path(source).expanduser())
    with _naming_source(config):
        if path.is_file() and path.suffix == ".zip":
            raise InputError("Name the run or the checkpoint, or start from its weights: init=.")
        if path.is_file() or path.suffix.lower() == ".csv":
            return from_trace(path, config)
        if not path.is_dir() and _MINARI_ID.fullmatch(source):
            return from_minari(source, config)
        if not (path.is_dir() or _IMPORT_PATH.fullmatch(source)):
            cause = "Random play shows nothing" if source == RANDOM else "There is no such path"
            raise InputError(
                f"{cause}. Give a rule as module.function, a trace, a Minari id or a run."
            )
        if not config.env.replay:
            raise InputError(
                "env.replay=false marks a live system, in which rlx plays no demonstrations beside "
                "training. Give a trace."
            )
        if path.is_dir():
            return RunDemonstrator(path, config)
        add_to_module_path(working_dir)
        return RuleDemonstrator(source, config)


def check_demos(config: TrainConfig, model: BaseAlgorithm, working_dir: str) -> None:
    """Raise InputError unless `model` can start from the demonstrations, which are tried here."""
    if obstacle := _obstacle(config, model):
        raise InputError(f"demos.source={config.demos.source_name}: {obstacle}")
    config = with_batched_key(config)
    with preserved_rng(), kill_descendants_on_exit():
        source = open_source(config, working_dir)
        if isinstance(source, Demonstrator):
            with _naming_source(config), contextlib.closing(Playground(config, source)) as envs:
                envs.play(None, episodes=1, max_length=_TRIAL_STEPS)


def _obstacle(config: TrainConfig, model: BaseAlgorithm) -> str | None:
    """Return why the run's algorithm cannot learn from demonstrations, and the remedy."""
    algo = config.algo
    if algo.name not in _COVERED or algorithm_of(algo).recurrent:
        name = f"{algo.name} with an LSTM" if algo.name in _COVERED else algo.name
        return f"{name} cannot start from demonstrations. These can: {', '.join(_COVERED)}."
    if config.init:
        return "cloning would overwrite the weights of init=. Give only one of the two."
    if config.uses_parameter_server:
        return "a parameter server cannot start from them. Set gradients_per_update=all."
    if type(model).learn is not stock_class(algo).learn:
        return f"{algo._target_} has its own learn, which rlx cannot guide. Override train instead."
    if isinstance(algo, OffPolicyConfig):
        if has_own_buffer(algo) or algo.optimize_memory_usage:
            key = "optimize_memory_usage" if algo.optimize_memory_usage else "replay_buffer_class"
            return f"rlx can put them only into SB3's plain replay buffer. Leave out algo.{key}."
        if family_of(config.env).stacks_frames:
            return f"{config.env.name}'s buffer of single frames cannot take them. Use algo=ppo."
    return None


@contextlib.contextmanager
def _naming_source(config: TrainConfig) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"demos.source={config.demos.source_name}: {error}") from None

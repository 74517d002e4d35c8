"""The general recipe: values for a task that has no entry, chosen from its spaces and the budget.

Each function chooses the keys of one kind of algorithm. A key that is set already keeps its value,
and the keys after it adapt to that. docs/learning.md says how the constants were chosen.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any, TypeVar

from rlx.config import algorithms
from rlx.config.schema import Origin, TrainConfig
from rlx.config.settings import flatten

T = TypeVar("T")

_MAX_COPIES, _MAX_BATCHED_COPIES = 16, 4_096
# Each copy is to finish this many episodes. If no random episode ended, assume a long one.
_EPISODES_PER_COPY, _LONG_EPISODE = 5, 10_000
_MIN_UPDATES = 40  # of an on-policy run, whatever `algo.n_steps` is
# VecNormalize's own values outweigh the variance of small numbers, such as 1e-4.
_NEGLIGIBLE = 1e-20
# From van Hasselt et al. (2019), arXiv 1906.05243. They were chosen for 100,000 steps.
_SMALL_ATARI_BUDGET = 1_000_000
_DATA_EFFICIENT_RAINBOW: dict[str, Any] = {
    "algo.learning_rate": 1e-4,
    "algo.learning_starts": 1_600,
    "algo.train_freq": 1,
    "algo.n_steps": 20,
    "algo.target_update_interval": 2_000,
    "algo.policy_kwargs.noise_std": 0.1,
}
_DATA_EFFICIENT_CNN = "rlx.agents.networks.DataEfficientCNN"


class Part(enum.Enum):
    """What a part of an observation holds."""

    NUMBERS = enum.auto()
    IMAGE = enum.auto()  # of bytes, and large enough for convolutions
    DISCRETE = enum.auto()


@dataclass(frozen=True)
class Task:
    """What the recipe knows about an environment, as the policy sees it, and about the model."""

    observations: dict[str, Part]  # by the keys of a Dict. Any other space has the one key "".
    adapts_images: bool  # rlx converts an image, which it does only without normalize.obs
    is_continuous: bool
    has_masks: bool
    is_batched: bool  # one simulator steps all copies, so that many cost little more than a few
    fixed_size: int | None  # of a batched simulator whose size rlx cannot choose
    one_copy_because: str | None
    episode_length: int | None  # of a random episode, if one ended
    has_acting_callback: bool  # it may give the policy observations of its own, which are raw
    subclass_values: dict[str, Any]  # under dotted keys
    initial_layers: dict[str, Any]  # the `policy_kwargs` that shape the network of `init=`

    @property
    def has_images(self) -> bool:
        return Part.IMAGE in self.observations.values()


def general_values(config: TrainConfig, task: Task) -> dict[str, Any]:
    """Return values, under dotted keys, for the keys that nobody has set."""
    keys = _Keys(config, task)
    _normalization(keys)
    if task.fixed_size:
        keys.choose("n_envs", task.fixed_size)
    if task.is_batched:
        # It may take the default's steps in a second. `checkpoint.minutes` still holds.
        keys.choose("checkpoint.every", max(config.checkpoint.every, keys.budget // 10))
    for name, value in task.initial_layers.items():
        keys.choose(f"algo.policy_kwargs.{name}", value)
    match config.algo:
        case algorithms.A2CConfig() if config.algo.name != "a2c":
            _copies(keys, 8)  # All else about A3C and BA3C is in their files in conf/tuned.
        case algorithms.A2CConfig():
            _a2c(keys)
        case algorithms.TRPOConfig():
            _rollout(keys, _usual_rollout(config))
        case algorithms.OnPolicyConfig():
            _ppo(keys)
        case algorithms.RainbowConfig():
            _rainbow(keys)
        case algorithms.DQNConfig():
            _dqn(keys)
        case algorithms.XQCConfig():
            _xqc(keys)
        case algorithms.ContinuousConfig():
            _actor_critic(keys)
        case algorithms.ARSConfig():
            # A linear policy has neither by default, and then depends on the units and their zero.
            keys.choose_layers("with_bias", True)
            keys.choose_layers("squash_output", task.is_continuous)
    credit = config.tuned_by or "rlx's general recipe"
    if task.one_copy_because and "n_envs" in keys.chosen:
        credit += f", on one copy because {task.one_copy_because}"
    if task.has_acting_callback and not keys.is_set("normalize.obs"):
        credit += ", on raw observations because a callback asks the policy for actions"
    return keys.chosen | {"tuned_by": credit}


def data_efficient_values(config: TrainConfig) -> dict[str, Any]:
    """Return the values that Rainbow takes on Atari if the budget is small, and else none."""
    if config.total_timesteps > _SMALL_ATARI_BUDGET:
        return {}
    values = _DATA_EFFICIENT_RAINBOW | {"algo.buffer_size": max(config.total_timesteps, 100_000)}
    has_own_extractor = any(key.startswith("features_") for key in config.algo.policy_kwargs)
    if config.algo.policy in ("auto", "CnnPolicy") and not has_own_extractor:
        values["algo.policy_kwargs.features_extractor_class"] = _DATA_EFFICIENT_CNN
    chosen = {key: value for key, value in values.items() if config.origin(key) is Origin.DEFAULT}
    return chosen | {"tuned_by": "data-efficient Rainbow (van Hasselt et al., 2019)"}


def wants_copies(config: TrainConfig) -> bool:
    """Return whether the recipe is to choose `n_envs`, and may choose more than one."""
    algo = config.algo
    if isinstance(algo, algorithms.DQNConfig):
        # SB3 counts `train_freq` in episodes only on one copy, and many own buffers hold only one.
        has_own_parts = algo._target_ or algorithms.has_own_buffer(algo)
        may_have_many = config.origin("algo.train_freq") is Origin.DEFAULT and not has_own_parts
    else:
        may_have_many = isinstance(algo, algorithms.OnPolicyConfig)
    return may_have_many and config.origin("n_envs") is Origin.DEFAULT


class _Keys:
    """The keys of a run, while the recipe fills them in."""

    def __init__(self, config: TrainConfig, task: Task) -> None:
        self.config, self.task, self.budget = config, task, config.total_timesteps
        self.chosen: dict[str, Any] = {}
        self._values = flatten(config.to_dict()) | task.subclass_values

    def get(self, key: str) -> Any:
        """Return a key's value so far, or None if the algorithm has no such key."""
        return self.chosen.get(key, self._values.get(key))

    def is_set(self, key: str) -> bool:
        """Return whether the user, their subclass or an entry has set a key."""
        return key in self.task.subclass_values or self.config.origin(key) is not Origin.DEFAULT

    def choose(self, key: str, value: T) -> T:
        """Give a key a value unless it is set already. Return the value that it has then."""
        if not self.is_set(key):
            self.chosen[key] = value
        return self.get(key)

    def choose_layers(self, name: str, value: object) -> None:
        """Choose one of the `policy_kwargs` that shape the network, if nothing else shapes it."""
        if not (self.has_own_policy or self.config.init):
            self.choose(f"algo.policy_kwargs.{name}", value)

    @property
    def has_own_policy(self) -> bool:
        return algorithms.is_policy_path(self.get("algo.policy"))


def _normalization(keys: _Keys) -> None:
    """Make the results independent of the units of observations, rewards and actions."""
    config, task = keys.config, keys.task
    # Off-policy algorithms, and ARS with squash_output, scale their actions themselves.
    if task.is_continuous and isinstance(config.algo, algorithms.OnPolicyConfig):
        keys.choose("normalize.actions", True)
    if config.init:
        return  # The saved policy decides the rest.
    numbers = [key for key, part in task.observations.items() if part is Part.NUMBERS]
    # A network of the user's may read a number as an index or a flag, so it gets them as they are.
    is_own = keys.has_own_policy or keys.get("algo.policy_kwargs.features_extractor_class")
    stays_raw = is_own or task.has_acting_callback or (task.has_images and task.adapts_images)
    if numbers and not stays_raw:
        is_on = keys.choose("normalize.obs", True)
        if is_on and task.has_images:
            keys.choose("normalize.obs_keys", numbers)
    # ARS adds its offset in the reward's own units. XQC and Rainbow scale rewards themselves.
    if not (keys.get("algo.alive_bonus_offset") or algorithms.scales_rewards(config.algo)):
        keys.choose("normalize.reward", True)
    keys.choose("normalize.epsilon", _NEGLIGIBLE)
    keys.choose("normalize.prior_count", _NEGLIGIBLE)


# On-policy algorithms.


def _ppo(keys: _Keys) -> None:
    rollout = _rollout(keys, max(_usual_rollout(keys.config), _set_batch(keys)))
    minibatches = _power_of_two(rollout / 64, 1, 8)
    keys.choose("algo.batch_size", math.ceil(rollout / minibatches))
    if keys.task.has_images:
        # The values that are usual on Atari. Convolutions are costly, and overfit sooner.
        keys.choose("algo.n_epochs", 4)
        keys.choose("algo.learning_rate", "lin_3e-4")
    else:
        keys.choose("algo.n_epochs", 8)
        # A short run has few updates, so each must go further.
        keys.choose("algo.clip_range", 0.3 if keys.budget < 500_000 else 0.2)
        keys.choose("algo.learning_rate", _falling_rate(keys, 1e-3, at_budget=200_000))
    if isinstance(keys.config.algo, algorithms.RecurrentPPOConfig):
        keys.choose_layers("lstm_hidden_size", 64)
    _exploration(keys)


def _a2c(keys: _Keys) -> None:
    # A2C takes one gradient step for each rollout, so it needs many more rollouts than PPO.
    _rollout(keys, _power_of_two(keys.budget / 1_500, 8, 128), min_steps=8)
    keys.choose("algo.gae_lambda", 0.95)
    if not keys.task.has_images:
        keys.choose("algo.learning_rate", _falling_rate(keys, 2e-3, at_budget=200_000))
    _exploration(keys)


def _exploration(keys: _Keys) -> None:
    if not keys.task.is_continuous:
        keys.choose("algo.ent_coef", 0.01)
    elif keys.get("algo.use_sde") and not keys.has_own_policy:
        # gSDE's noise is a sum over the last hidden layer, which SB3's default makes too large.
        keys.choose("algo.policy_kwargs.log_std_init", -2.0)


def _usual_rollout(config: TrainConfig) -> int:
    """Return the steps between updates. Their size and their number both grow with the budget."""
    return _power_of_two(3.2 * math.sqrt(config.total_timesteps), 8, 16_384)


def _set_batch(keys: _Keys) -> int:
    is_set = keys.is_set("algo.batch_size")
    return keys.get("algo.batch_size") * keys.config.hardware.world_size if is_set else 0


def _rollout(keys: _Keys, size: int, min_steps: int = 32) -> int:
    """Split a rollout of about `size` steps over ranks and copies. Return one rank's steps."""
    ranks = keys.config.hardware.world_size
    if keys.is_set("algo.n_steps"):
        most = keys.budget // (_MIN_UPDATES * keys.get("algo.n_steps"))
    else:
        most = size // min_steps
    n_envs = _copies(keys, most // ranks)
    # With very many copies the rollout grows, since a few steps say little about an action.
    fewest = _power_of_two(keys.budget / (_MIN_UPDATES * n_envs * ranks), 2, min_steps // 2)
    n_steps = _power_of_two(size / (n_envs * ranks), fewest, size)
    return n_envs * keys.choose("algo.n_steps", n_steps)


def _copies(keys: _Keys, most: int) -> int:
    """Choose `n_envs`: as many as are safe, and few enough for each to finish some episodes."""
    task, steps = keys.task, keys.budget // keys.config.hardware.world_size
    if task.fixed_size:
        return keys.get("n_envs")
    most = min(most, steps // (_EPISODES_PER_COPY * (task.episode_length or _LONG_EPISODE)))
    if task.one_copy_because:
        most = 1
    limit = _MAX_BATCHED_COPIES if task.is_batched else _MAX_COPIES
    return keys.choose("n_envs", 2 ** int(math.log2(_clip(most, 1, limit))))


# Off-policy algorithms.


def _dqn(keys: _Keys) -> None:
    config, task = keys.config, keys.task
    n_envs = _copies(keys, 4 if wants_copies(config) else 1)
    # A small budget gets more gradient steps for each step.
    _replay(keys, n_envs, steps_per_update=_power_of_two(keys.budget / 15_000, 1, 4))
    keys.choose("algo.target_update_interval", _clip(keys.budget // 240, 100, 10_000))
    keys.choose("algo.exploration_fraction", 0.2)
    if task.has_images:
        return
    is_quantile = isinstance(config.algo, algorithms.QRDQNConfig)
    keys.choose("algo.batch_size", 256)
    keys.choose("algo.gamma", 0.98)
    keys.choose("algo.learning_rate", _falling_rate(keys, 2e-3, at_budget=60_000))
    if is_quantile:
        keys.choose_layers("n_quantiles", 16)
    _n_step_returns(keys, 2)


def _rainbow(keys: _Keys) -> None:
    n_envs = _copies(keys, 4 if wants_copies(keys.config) else 1)
    _replay(keys, n_envs, steps_per_update=_power_of_two(keys.budget / 15_000, 1, 4))
    keys.choose("algo.target_update_interval", _clip(keys.budget // 240, 100, 8_000))
    if keys.get("algo.noisy"):
        keys.choose_layers("noise_std", 0.2)
    else:
        keys.choose("algo.exploration_fraction", 0.2)
    if keys.task.has_images:
        keys.choose("algo.learning_rate", 1e-4)
        return
    keys.choose("algo.batch_size", 128)
    if keys.get("algo.prioritized"):
        # With the paper's 0.5, LunarLander was learnt more slowly than without any priorities.
        keys.choose("algo.replay_buffer_kwargs.alpha", 0.2)
    keys.choose("algo.learning_rate", _falling_rate(keys, 2e-3, at_budget=60_000))


def _xqc(keys: _Keys) -> None:
    _replay(keys, keys.get("n_envs"), steps_per_update=1)
    if keys.task.has_images:
        keys.choose("algo.learning_rate", "lin_3e-4")
        return
    keys.choose("algo.learning_rate", _falling_rate(keys, 4e-3, at_budget=30_000))
    _n_step_returns(keys, 3)
    if keys.budget <= 100_000:
        # With few updates, the target critics and the actor both have to follow quickly.
        keys.choose("algo.tau", 0.02)
        keys.choose("algo.policy_delay", 2)


def _n_step_returns(keys: _Keys, n_steps: int) -> None:
    # SB3 has n-step returns only in its plain buffer, and a subclass's update may ignore them.
    others = "algo.replay_buffer_class", "algo.optimize_memory_usage", "algo._target_"
    is_plain = "" in keys.task.observations and not any(map(keys.get, others))
    if is_plain or algorithms.uses_priorities(keys.config.algo):
        keys.choose("algo.n_steps", n_steps)


def _actor_critic(keys: _Keys) -> None:
    algo = keys.config.algo
    _replay(keys, keys.get("n_envs"), steps_per_update=1)
    if isinstance(algo, algorithms.DDPGConfig):
        if keys.choose("algo.action_noise", "normal"):
            keys.choose("algo.action_noise_std", 0.2)
    else:
        # SB3 starts at 1, which would drown the normalised rewards for thousands of steps.
        keys.choose("algo.ent_coef", "auto_0.02")
    if keys.task.has_images:
        return
    rate = 3e-3 if isinstance(algo, algorithms.SACConfig) else 1e-3
    keys.choose("algo.learning_rate", _falling_rate(keys, rate, at_budget=15_000))
    if keys.budget < 100_000:
        # With few updates, values must travel back along an episode quickly.
        keys.choose("algo.gamma", 0.98)
        if hasattr(algo, "tau"):
            keys.choose("algo.tau", 0.02)
        keys.choose("algo.batch_size", 128)
        keys.choose_layers("net_arch", [128, 128])


def _replay(keys: _Keys, n_envs: int, steps_per_update: int) -> None:
    """Choose the warm-up and the buffer, and keep the share of gradient steps for any `n_envs`."""
    warm_up = _clip(keys.budget // 30, min(100, keys.budget // 4), 10_000)
    if algorithms.uses_her(keys.config.algo):
        warm_up = max(warm_up, 1_000 * n_envs)  # HER can sample only once an episode has ended.
    keys.choose("algo.learning_starts", warm_up)
    keys.choose("algo.train_freq", max(steps_per_update // n_envs, 1))
    keys.choose("algo.gradient_steps", max(n_envs // steps_per_update, 1))
    if keys.task.has_images:
        keys.choose("algo.buffer_size", 100_000)


def _falling_rate(keys: _Keys, rate: float, at_budget: int) -> str:
    """Return a learning rate that falls to 0. A longer run starts lower, and a shorter higher."""
    factor = min(max((at_budget / keys.budget) ** 0.25, 0.3), 1.5)
    return f"lin_{rate * factor:.2g}"


def _clip(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def _power_of_two(value: float, low: int, high: int) -> int:
    """Return the power of two that is nearest to a value, within limits."""
    return _clip(2 ** round(math.log2(max(value, 1))), low, high)

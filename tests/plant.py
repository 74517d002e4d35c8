"""A task in its own units, with the wrappers and subclasses that users put around such a task."""

import time
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback


class Oven(gym.Env):
    """Reads 400 to 500 kelvin, takes 1,000 to 3,000 watts, and notes the last power it got."""

    action_space = gym.spaces.Box(1000, 3000, (1,))

    def __init__(self, length=5, dtype="float32"):
        self.length = length
        self.observation_space = gym.spaces.Box(400, 500, (2,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.read(), {}

    def read(self):
        return self.np_random.uniform(400, 500, 2).astype(self.observation_space.dtype)

    def step(self, action):
        time.sleep(0)  # a test may count these
        self.age, self.power = self.age + 1, np.array(action)
        return self.read(), self.pay(), self.age == self.length, False, {}

    def pay(self):
        return 1.0


class Lamp(gym.Env):
    """Reads near 700 or near 704, and pays 1 for saying which. An episode has four steps."""

    observation_space = gym.spaces.Box(0, 1000, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.read(), {}

    def read(self):
        self.is_on = int(self.np_random.integers(2))
        return np.float32([700 + 4 * self.is_on + self.np_random.uniform(-0.5, 0.5)])

    def step(self, action):
        reward = float(action == self.is_on)
        return self.read(), reward, False, False, {}

    def hint(self, env):
        return right_answer(env)


def right_answer(env):
    return np.arange(2) == env.unwrapped.is_on


class TwoRewards(Oven):
    def pay(self):
        return np.array([2.0, -10.0])


class Weighing(gym.RewardWrapper):
    def reward(self, reward):
        return float(reward @ [1.0, 0.05])


class Levels(Oven):
    """`length` is where a curriculum starts, and each episode pays more than the last."""

    def __init__(self, length=5):
        super().__init__(length)
        self.wage = 0

    def step(self, action):
        self.wage += self.age == 0
        return super().step(action)

    def pay(self):
        return float(self.wage)

    def state_dict(self):
        return {"steps": self.length, "wage": self.wage}

    def load_state_dict(self, state):
        self.length, self.wage = state["steps"], state["wage"]


class Counting(Oven):
    """Each episode pays more than the last, and nothing saves the count."""

    wage = 0

    def step(self, action):
        self.wage = self.wage + (self.age == 0)
        return super().step(action)

    def pay(self):
        return float(self.wage)


class Lottery(Oven):
    """An episode's seed decides its pay."""

    def pay(self):
        return float(self.np_random_seed % 100)


class Exchange(Oven):
    """Each step is an order. From step `live_from` of an episode on, prices come from outside."""

    def __init__(self, live_from=0):
        super().__init__(length=50)
        self.live_from = live_from

    def read(self):
        draws = np.random.default_rng() if self.age >= self.live_from else self.np_random
        return draws.uniform(400, 500, 2).astype("f")

    def step(self, action):
        with open("orders.txt", "a") as file:
            print(action, file=file)
        return super().step(action)


class Kilowatts(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def action(self, action):
        return 2000 + 1000 * action


class Cubed(Kilowatts):
    def action(self, action):
        return 2000 + 1000 * action**3


class Ramp(Kilowatts):
    """The action changes the power, so the wrapper has a memory."""

    power = np.float32([2000])

    def action(self, action):
        self.power = np.clip(self.power + 100 * action, 1000, 3000)
        return self.power


class Dimmer(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Discrete(3)

    def action(self, action):
        return np.float32([[1000], [1200], [2900]])[action]


class Celsius(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(-1, 1, (2,))

    def observation(self, observation):
        return np.clip((observation - 450) / 30, -1, 1).astype("f")


class Centring(gym.ObservationWrapper):
    """Subtracts a running mean, and has no state_dict."""

    def __init__(self, env, gain=1.0):
        super().__init__(env)
        self.gain, self.moments = gain, SimpleNamespace(total=np.zeros(1), count=0)

    def observation(self, observation):
        self.moments.total += observation
        self.moments.count += 1
        return np.float32(self.gain * (observation - self.moments.total / self.moments.count))


class Peeking(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.float32(self.unwrapped.age)


class Differences(gym.Wrapper):
    def reset(self, **keywords):
        self.last, info = self.env.reset(**keywords)
        return self.last, info

    def step(self, action):
        now, *rest = self.env.step(action)
        observation, self.last = now - self.last + 450, now
        return observation, *rest


class Shaping(gym.Wrapper):
    """Changes only the reward, by what it reads in the simulator and in `info`."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward -= 0.01 * self.unwrapped.age + info.get("waste", 0)
        return observation, reward, terminated, truncated, info


class Inverting(A2C):
    """Learns in its first update to act against its network."""

    inverts = False

    def train(self):
        self.inverts = True

    def predict(self, *arguments, **keywords):
        action, state = super().predict(*arguments, **keywords)
        return 1 - action if self.inverts else action, state

    def state_dict(self):
        return {"inverts": self.inverts, "ent_coef": self.ent_coef}

    def load_state_dict(self, state):
        vars(self).update(state)


class Ruin(BaseCallback):
    """Balances the pole from the start, and drops it from step 450 on."""

    def _on_step(self):
        weights = self.model.policy.action_net.weight.data
        weights[0], weights[1, :2], weights[1, 2:] = 0, 0, 1 if self.num_timesteps < 450 else -1
        return True


for cls in Oven, TwoRewards, Levels, Counting, Lottery, Exchange:
    gym.register(f"Plant{cls.__name__}-v0", cls, disable_env_checker=cls is TwoRewards)
gym.register("PlantLamp-v0", Lamp, max_episode_steps=4)

"""The tasks on which the recipe's values were chosen."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from applied.task import Task, clip, measurements


class Furnace(Task):
    """Hold a load at a set temperature, through a heating element that lags. Kelvin and watts."""

    kind = "control, continuous"
    observation_space, action_space = measurements(3), spaces.Box(0, 20_000, (1,))
    gains = 780.0, 106.0

    def start(self) -> None:
        self.element = self.load = self.np_random.uniform(550, 800)
        self.target = self.np_random.uniform(600, 850)

    def advance(self, action: Any) -> float:
        flow = 60 * (self.element - self.load)
        self.element += 30 * (float(action[0]) - flow) / 4_000
        self.load += 30 * (flow - 12 * (self.load - 293)) / 20_000 + self.np_random.normal(0, 0.5)
        error = abs(self.load - self.target)
        if self.time % 50 == 0:
            self.target = self.np_random.uniform(600, 850)
        return -error

    def observe(self) -> Any:
        return np.array([self.element, self.load, self.target], np.float32)

    def rule(self, observation: Any) -> Any:
        element, load, target = observation
        loss = 12 * (target - 293)
        excess = element - load - loss / 60
        return [clip(loss + self.gains[0] * (target - load) - self.gains[1] * excess, 0, 20_000)]


class Trolley(Task):
    """Drive a crane's trolley of 400 kg to a position. Metres and newtons."""

    kind = "control, continuous"
    observation_space, action_space = measurements(3), spaces.Box(-2_000, 2_000, (1,))
    horizon = 100
    gains = 880.0, 900.0

    def start(self) -> None:
        self.position, self.target = self.np_random.uniform(0, 40, 2).tolist()
        self.speed = 0.0

    def advance(self, action: Any) -> float:
        force = float(action[0])
        self.speed += 0.2 * (force - 30 * self.speed) / 400
        self.position += 0.2 * self.speed
        return -abs(self.position - self.target) - 2e-7 * force**2

    def observe(self) -> Any:
        return np.array([self.position, self.speed, self.target], np.float32)

    def rule(self, observation: Any) -> Any:
        position, speed, target = observation
        return [clip(self.gains[0] * (target - position) - self.gains[1] * speed, -2_000, 2_000)]


class Stockroom(Task):
    """Order 0 to 8 cases of ten each day. They come two days later, and unmet demand is lost."""

    kind = "inventory, discrete"
    observation_space, action_space = measurements(4), spaces.Discrete(9)
    horizon = 100
    gains = 3.2, 0.0

    def start(self) -> None:
        self.forecast = self.np_random.uniform(10, 55)
        self.stock, self.on_order = 50.0, [30.0, 30.0]

    def advance(self, action: Any) -> float:
        ordered = 10.0 * int(action)
        self.stock = min(self.stock + self.on_order.pop(0), 400)
        self.on_order.append(ordered)
        sold = min(self.stock, self.np_random.poisson(self.forecast))
        self.stock -= sold
        self.forecast = clip(self.forecast + self.np_random.normal(0, 2), 5, 60)
        return 25 * sold - 15 * ordered - 1.5 * self.stock

    def observe(self) -> Any:
        return np.array([self.stock, *self.on_order, self.forecast], np.float32)

    def rule(self, observation: Any) -> Any:
        base_stock = self.gains[0] * observation[3] + self.gains[1]
        return int(clip(round((base_stock - observation[:3].sum()) / 10), 0, 8))


class Workshop(Task):
    """Choose the next of up to six jobs for one machine. Each costs money while it waits."""

    kind = "scheduling, masked, Dict"
    observation_space = spaces.Dict({"minutes": measurements(6), "cost": measurements(6)})
    action_space = spaces.Discrete(6)
    horizon = 60

    def start(self) -> None:
        self.minutes, self.cost = np.zeros(6), np.zeros(6)
        self._add_jobs(4)

    def _add_jobs(self, count: int) -> None:
        for slot in np.flatnonzero(self.minutes == 0)[:count]:
            self.minutes[slot] = self.np_random.uniform(10, 240)
            self.cost[slot] = self.np_random.uniform(1, 20)

    def action_masks(self) -> Any:
        return self.minutes > 0

    def advance(self, action: Any) -> float:
        minutes = self.minutes[action] or 120  # An empty slot leaves the machine idle.
        spent = float(minutes * self.cost.sum())
        self.minutes[action] = self.cost[action] = 0
        if not self.minutes.any():
            self._add_jobs(int(self.np_random.integers(3, 7)))
        return -spent

    def observe(self) -> Any:
        return {"minutes": self.minutes.astype(np.float32), "cost": self.cost.astype(np.float32)}

    def rule(self, observation: Any) -> Any:
        return int(np.argmax(observation["cost"] / np.maximum(observation["minutes"], 1)))


class Spread(Task):
    """Be short, flat or long a price that returns to its mean. Each trade has a fee."""

    kind = "trading, discrete"
    observation_space, action_space = measurements(2), spaces.Discrete(3)
    gains = (0.18,)

    def start(self) -> None:
        self.price, self.position = 52 + self.np_random.normal(0, 0.3), 0

    def advance(self, action: Any) -> float:
        position = 1_000 * (int(action) - 1)
        fee = 0.03 * abs(position - self.position)
        change = 0.1 * (52 - self.price) + self.np_random.normal(0, 0.13)
        self.price, self.position = self.price + change, position
        return position * change - fee

    def observe(self) -> Any:
        return np.array([self.price, self.position], np.float32)

    def rule(self, observation: Any) -> Any:
        price, position = observation
        if abs(price - 52) < self.gains[0]:
            return int(position / 1_000) + 1
        return 0 if price > 52 else 2


class Servers(Task):
    """Remove, keep or add a server, as requests rise and fall. A new one takes a step to start."""

    kind = "scheduling, discrete"
    observation_space, action_space = measurements(3), spaces.Discrete(3)
    gains = 1.25, 60.0

    def start(self) -> None:
        self.phase, self.swing = self.np_random.uniform(0, 7), self.np_random.uniform(1_500, 4_000)
        self.servers, self.requests, self.trend = 6, self._expected_requests(), 0.0

    def _expected_requests(self) -> float:
        return 6_000 + self.swing * math.sin(self.phase + self.time / 12)

    def advance(self, action: Any) -> float:
        requests = self._expected_requests() + self.np_random.normal(0, 100)
        self.requests, self.trend = requests, requests - self.requests
        dropped = max(requests - 1_000 * self.servers, 0)
        self.servers = int(clip(self.servers + int(action) - 1, 1, 20))
        return -0.4 * self.servers - 0.004 * dropped

    def observe(self) -> Any:
        return np.array([self.requests, self.trend, self.servers], np.float32)

    def rule(self, observation: Any) -> Any:
        requests, trend, servers = observation
        wanted = math.ceil((requests + self.gains[0] * trend + self.gains[1]) / 1_000)
        return int(clip(wanted - servers, -1, 1)) + 1


class Docking(Task):
    """Bring a barge to rest within 5 m of a berth. Only that is paid."""

    kind = "control, continuous, sparse"
    observation_space, action_space = measurements(2), spaces.Box(-40_000, 40_000, (1,))
    horizon = 80
    gains = 2_000.0, 20_000.0

    def start(self) -> None:
        self.distance = self.np_random.uniform(20, 100) * self.np_random.choice([-1, 1])
        self.speed = 0.0

    def advance(self, action: Any) -> float:
        self.speed += 2 * (float(action[0]) - 3_000 * self.speed) / 100_000
        self.distance += 2 * self.speed
        self.is_over = abs(self.distance) < 5 and abs(self.speed) < 0.4
        return 5_000.0 if self.is_over else 0.0

    def observe(self) -> Any:
        return np.array([self.distance, self.speed], np.float32)

    def rule(self, observation: Any) -> Any:
        return [clip(-float(np.dot(self.gains, observation)), -40_000, 40_000)]


class Bearing(Task):
    """Replace a bearing before it fails. Its wear shows only in a noisy vibration."""

    kind = "scheduling, discrete, partly observed"
    observation_space, action_space = measurements(2), spaces.Discrete(2)
    gains = 0.35, 6.2

    def start(self) -> None:
        self._replace()
        self.average = 2.0  # the rule's memory

    def _replace(self) -> None:
        self.wear, self.hours, self.rate = 0.0, 0.0, self.np_random.uniform(0.015, 0.06)

    def advance(self, action: Any) -> float:
        self.wear, self.hours = self.wear + self.rate, self.hours + 24
        cost = 800.0 if action else 6_000.0 if self.wear > 1 else 0.0
        if cost:
            self._replace()
        return -cost

    def observe(self) -> Any:
        return np.array([2 + 6 * self.wear + self.np_random.normal(0, 1), self.hours], np.float32)

    def rule(self, observation: Any) -> Any:
        vibration, hours = observation
        self.average = self.average + self.gains[0] * (vibration - self.average) if hours else 2.0
        return int(self.average > self.gains[1])

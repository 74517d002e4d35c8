"""The tasks on which the recipe is reported. They had no part in choosing its values."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from applied.task import Task, clip, measurements


class Mixer(Task):
    """Keep a tank's volume and temperature, with a hot and a cold valve. Litres and kelvin."""

    kind = "control, continuous"
    observation_space, action_space = measurements(4), spaces.Box(0, 60, (2,))
    horizon = 100
    gains = 1.0, 9.6

    def start(self) -> None:
        self.volume = self.np_random.uniform(300, 700)
        self.temperature, self.target = self.np_random.uniform(300, 335, 2).tolist()
        self.drain = self.np_random.uniform(30, 70)

    def advance(self, action: Any) -> float:
        hot, cold = map(float, action)
        heat = self.volume * self.temperature + 353 * hot + 283 * cold
        self.temperature = heat / (self.volume + hot + cold)
        self.volume = clip(self.volume + hot + cold - self.drain, 50, 1_000)
        self.drain = clip(self.drain + self.np_random.normal(0, 2), 30, 70)
        return -abs(self.temperature - self.target) - 0.05 * abs(self.volume - 500)

    def observe(self) -> Any:
        return np.array([self.volume, self.temperature, self.target, self.drain], np.float32)

    def rule(self, observation: Any) -> Any:
        volume, temperature, target, drain = observation
        inflow = max(drain + self.gains[0] * (500 - volume), 0)
        hot_share = clip((target + self.gains[1] * (target - temperature) - 283) / 70, 0, 1)
        return [min(inflow * hot_share, 60), min(inflow * (1 - hot_share), 60)]


class Hover(Task):
    """Fly a loaded drone to an altitude, and hold it in gusts. Metres, kilograms and newtons."""

    kind = "control, continuous"
    observation_space, action_space = measurements(4), spaces.Box(0, 90, (1,))
    horizon = 150
    gains = 9.6, 4.2

    def start(self) -> None:
        self.altitude, self.target = self.np_random.uniform(100, 120, 2).tolist()
        self.speed, self.mass = 0.0, self.np_random.uniform(3, 5)

    def advance(self, action: Any) -> float:
        force = float(action[0]) - 1.5 * self.speed + self.np_random.normal(0, 2)
        self.speed += 0.1 * (force / self.mass - 9.81)
        self.altitude = clip(self.altitude + 0.1 * self.speed, 0, 300)
        return -abs(self.altitude - self.target)

    def observe(self) -> Any:
        return np.array([self.altitude, self.speed, self.target, self.mass], np.float32)

    def rule(self, observation: Any) -> Any:
        altitude, speed, target, mass = observation
        acceleration = self.gains[0] * (target - altitude) - self.gains[1] * speed
        return [clip(mass * (9.81 + acceleration), 0, 90)]


class Depot(Task):
    """Order fuel for tomorrow, against a forecast. Storing it and running dry both cost money."""

    kind = "inventory, continuous"
    observation_space, action_space = measurements(3), spaces.Box(0, 60_000, (1,))
    horizon = 90
    gains = 2.08, 5_000.0

    def start(self) -> None:
        self.forecast = self.np_random.uniform(10_000, 35_000)
        self.litres, self.arriving = 20_000.0, 20_000.0

    def advance(self, action: Any) -> float:
        demand = self.forecast * self.np_random.lognormal(0, 0.2)
        left = min(self.litres + self.arriving, 200_000) - demand
        self.litres, self.arriving = max(left, 0), float(action[0])
        self.forecast = clip(self.forecast + self.np_random.normal(0, 1_500), 5_000, 40_000)
        return -0.01 * self.litres - 0.08 * max(-left, 0)

    def observe(self) -> Any:
        return np.array([self.litres, self.arriving, self.forecast], np.float32)

    def rule(self, observation: Any) -> Any:
        litres, arriving, forecast = observation
        left_tonight = max(litres + arriving - forecast, 0)
        return [clip((self.gains[0] - 1) * forecast + self.gains[1] - left_tonight, 0, 60_000)]


class Junction(Task):
    """Give one of two roads the green light. A change stops both for a step. Seconds of delay."""

    kind = "scheduling, discrete"
    observation_space, action_space = measurements(3), spaces.Discrete(2)
    gains = 2.0, 2.0

    def start(self) -> None:
        self.arrivals = self.np_random.uniform(0.5, 1.7, 2).tolist()
        self.queues, self.green = [4, 4], 0

    def advance(self, action: Any) -> float:
        if int(action) == self.green:
            self.queues[self.green] = max(self.queues[self.green] - 5, 0)
        self.green = int(action)
        for road, rate in enumerate(self.arrivals):
            self.queues[road] = min(self.queues[road] + self.np_random.poisson(rate), 60)
        return -10.0 * sum(self.queues)

    def observe(self) -> Any:
        return np.array([*self.queues, self.green], np.float32)

    def rule(self, observation: Any) -> Any:
        green = int(observation[2])
        served, waiting = observation[green], observation[1 - green]
        is_clear = served <= self.gains[0] and waiting >= served + self.gains[1]
        return 1 - green if is_clear else green


class Freight(Task):
    """Load each offer onto one of three lorries that has room, or turn it down. Kilograms."""

    kind = "inventory, masked"
    observation_space, action_space = measurements(6), spaces.Discrete(4)
    horizon = 40
    gains = 0.585, 0.25

    def start(self) -> None:
        self.room = [12_000.0] * 3
        self._draw_offer()

    def _draw_offer(self) -> None:
        self.weight = self.np_random.uniform(500, 5_000)
        self.price = self.weight * self.np_random.uniform(0.1, 1.0)

    def action_masks(self) -> Any:
        return np.array([*(room >= self.weight for room in self.room), True])

    def advance(self, action: Any) -> float:
        is_loaded = action < 3 and self.room[action] >= self.weight
        earned = self.price if is_loaded else 0.0
        if is_loaded:
            self.room[action] -= self.weight
        self._draw_offer()
        self.is_over = self.time == self.horizon
        return earned

    def observe(self) -> Any:
        return np.array([*self.room, self.weight, self.price, self.horizon - self.time], np.float32)

    def rule(self, observation: Any) -> Any:
        *room, weight, price, offers_left = observation
        # It takes the best-paid share of the weight that is still to come, and packs it tightly.
        share = sum(room) / (2_750 * offers_left)
        fitting = [lorry for lorry in range(3) if room[lorry] >= weight]
        if not fitting or price / weight < self.gains[0] * (1 - share) + self.gains[1]:
            return 3
        return min(fitting, key=room.__getitem__)


class Currency(Task):
    """Hold up to a million euros, short or long, on a weak forecast. Large trades cost more."""

    kind = "trading, continuous"
    observation_space, action_space = measurements(2), spaces.Box(-1e6, 1e6, (1,))
    gains = 0.875, 4.5e9

    def start(self) -> None:
        self.forecast, self.position = self.np_random.normal(0, 1e-4), 0.0

    def advance(self, action: Any) -> float:
        position = float(action[0])
        cost = 2e-10 * (position - self.position) ** 2
        profit = position * (self.forecast + self.np_random.normal(0, 3e-4))
        self.position = position
        self.forecast = 0.9 * self.forecast + self.np_random.normal(0, 4.4e-5)
        return profit - cost

    def observe(self) -> Any:
        return np.array([self.forecast, self.position], np.float32)

    def rule(self, observation: Any) -> Any:
        forecast, position = observation
        return [clip(self.gains[0] * position + self.gains[1] * forecast, -1e6, 1e6)]


class Forklift(Task):
    """Drive to a pallet on a floor of 8 by 8 bays, each 3 m wide. Only arriving is paid."""

    kind = "scheduling, discrete, sparse"
    observation_space, action_space = measurements(4), spaces.Discrete(4)
    horizon = 25

    def start(self) -> None:
        bays = self.np_random.choice(64, 2, replace=False)
        self.position, self.pallet = ([3 * (bay // 8), 3 * (bay % 8)] for bay in bays.tolist())

    def advance(self, action: Any) -> float:
        axis, is_forward = divmod(int(action), 2)
        self.position[axis] = clip(self.position[axis] + (3 if is_forward else -3), 0, 21)
        self.is_over = self.position == self.pallet
        return 40.0 if self.is_over else 0.0

    def observe(self) -> Any:
        return np.array([*self.position, *self.pallet], np.float32)

    def rule(self, observation: Any) -> Any:
        gaps = observation[2:] - observation[:2]
        axis = int(np.argmax(np.abs(gaps)))
        return 2 * axis + int(gaps[axis] > 0)


class Antenna(Task):
    """Point a heavy dish. It shows its angle but not its speed. Degrees and newton metres."""

    kind = "control, continuous, partly observed"
    observation_space, action_space = measurements(2), spaces.Box(-300, 300, (1,))
    horizon = 100
    gains = 63.0, 138.0

    def start(self) -> None:
        self.angle, self.target = self.np_random.uniform(120, 240, 2).tolist()
        self.speed = 0.0
        self.last_angle = None  # the rule's memory

    def advance(self, action: Any) -> float:
        self.speed += 0.25 * (math.degrees(float(action[0]) / 900) - 0.4 * self.speed)
        self.angle += 0.25 * self.speed
        return -abs(self.angle - self.target)

    def observe(self) -> Any:
        return np.array([self.angle, self.target], np.float32)

    def rule(self, observation: Any) -> Any:
        angle, target = observation
        turned, self.last_angle = angle - (self.last_angle or angle), angle
        return [clip(self.gains[0] * (target - angle) - self.gains[1] * turned, -300, 300)]

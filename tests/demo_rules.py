"""Rules for the tasks in units.py, simulators.py and odd_envs.py, to start runs from."""

import numpy as np

SLIDER = {"seen": 50.0, "shift": 300.0, "reach": 2_000.0, "center": 5_000.0, "pay": 100.0}


def slide(observation):
    """Reach the target as quickly as possible, in the units of SLIDER."""
    point, target = observation / SLIDER["seen"]
    return [SLIDER["center"] + SLIDER["reach"] * np.clip((target - point) / 0.3, -1, 1)]


def slide_in_steps(observation):
    point, target = observation
    return 1 + int(np.clip(round((target - point) / 0.3), -1, 1))


def walk(observation):
    return [np.clip(-observation[0], -1, 1)]


def walk_in_steps(observation):
    return 1 - int(np.clip(round(observation[0]), -1, 1))


def walk_nested(observation):
    return {"push": walk_in_steps(observation) - 1}


def look(observation):
    return int(observation["view"][0, -1, 0] > 0)


def drive(observation):
    grip = observation["arm"]["grip"]
    return {"gear": 1 + grip, "pedal": [0.25 + 0.5 * grip]}


def fail(observation):
    raise KeyError("no such price")

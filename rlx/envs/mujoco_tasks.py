"""Gymnasium's MuJoCo v5 tasks, written as NumPy over a `mujoco.batch.Batch`.

Their results equal Gymnasium's bit for bit. So the order of the terms in a sum matters here, and so
do dtypes: the control cost of float32 actions is computed in float32. A task reads its model, its
weights and its limits from one real environment.

Names follow MuJoCo: `qpos` and `qvel` are the joints' positions and velocities. Every array has one
row for each copy.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import mujoco
import numpy as np
from mujoco.batch import Batch

Info = dict[str, np.ndarray]  # the `info` of all copies
State = tuple[np.ndarray, np.ndarray]  # the qpos and the qvel of one copy

_MAX_OBSERVED = 10.0  # some tasks clip the velocities and forces that they show


class Outcome(NamedTuple):
    """What a step gives, besides the observations."""

    rewards: np.ndarray
    terminated: np.ndarray
    info: Info  # without the keys of `Task.position_info`


class Task(ABC):
    """`count` simulations of the task of `env`, an unwrapped Gymnasium environment."""

    # The fields of MjData that the task reads, besides the state. A reset has to compute them.
    derived_fields: ClassVar[tuple[str, ...]] = ()
    has_contact_forces = False
    has_normal_velocity_noise = False  # otherwise the noise of a reset is uniform

    def __init__(self, env: Any, count: int, threads: int) -> None:
        self.env, self.dt = env, env.dt
        # Contact forces come from a copy's whole MjData, which only a persistent batch keeps.
        self.batch = Batch(env.model, count, threads, persistent=self.has_contact_forces)
        self.qpos, self.qvel, self.ctrl = map(self.batch.bind, ("qpos", "qvel", "ctrl"))
        self.derived = {name: self.batch.bind(name) for name in self.derived_fields}
        self.running: np.ndarray | None = None  # the indices of the copies to step, or None for all
        self._blank_state = self.batch.state[0].copy()
        self._clock = _profiler_clock()
        self._never = np.zeros(count, dtype=bool)
        if self.has_contact_forces:
            self.contact_forces = np.zeros((count, env.data.cfrc_ext.size))
            self._data = mujoco.MjData(env.model)

    @abstractmethod
    def step(self, actions: np.ndarray) -> Outcome:
        """Advance the running copies by one agent step."""

    @abstractmethod
    def observe(self) -> np.ndarray:
        """Return the observations, in a new array."""

    def position_info(self) -> Info:
        """Return the keys of `info` that a reset gives as well as a step."""
        return {}

    def reset(self, indices: Sequence[int], generators: Sequence[np.random.Generator]) -> None:
        """Start a new episode in some copies. `generators` has an entry for every copy."""
        for index in indices:
            self.batch.state[index] = self._blank_state  # much faster than Batch.reset
            self.qpos[index], self.qvel[index] = self._draw_start(generators[index])
            if self.has_contact_forces:
                self.contact_forces[index] = 0.0
        if self.derived:
            self.batch.forward(indices)

    def _draw_start(self, rng: np.random.Generator) -> State:
        env, scale = self.env, self.env._reset_noise_scale
        qpos = env.init_qpos + rng.uniform(-scale, scale, len(env.init_qpos))
        if self.has_normal_velocity_noise:
            return qpos, env.init_qvel + scale * rng.standard_normal(len(env.init_qvel))
        return qpos, env.init_qvel + rng.uniform(-scale, scale, len(env.init_qvel))

    def _simulate(self, actions: np.ndarray) -> None:
        self.ctrl[:] = actions
        # MuJoCo's profiler is on by default, and reading its clock takes up to a quarter of a step.
        clock, self._clock.value = self._clock.value, None
        try:
            self.batch.step(self.running, self.env.frame_skip)
        finally:
            self._clock.value = clock
        if self.has_contact_forces:
            # A step does not compute them. A sensor would, but at another stage of the integrator.
            model, data, forces = self.env.model, self._data, self._data.cfrc_ext.ravel()
            for index in range(len(actions)) if self.running is None else self.running.tolist():
                mujoco.mj_rnePostConstraint(model, self.batch.get_data(index, data))
                self.contact_forces[index] = forces


def _profiler_clock() -> ctypes.c_void_p:
    """Return MuJoCo's C variable `mjcb_time`, which `mujoco.set_mjcb_time` cannot set to null."""
    library = next(Path(mujoco.__file__).parent.glob("libmujoco.*"), None)
    if library is None:  # it is installed elsewhere, so the profiler stays on
        return ctypes.c_void_p()
    return ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "mjcb_time")


# Locomotion.


class _AlongLine(Task):
    """A body in a vertical plane, whose qpos starts with x, its height and its angle."""

    def _run(self, actions: np.ndarray) -> Info:
        x = self.qpos[:, 0]
        x_before = x.copy()
        self._simulate(actions)
        velocity = (x - x_before) / self.dt
        return {
            "x_velocity": velocity,
            "reward_forward": self.env._forward_reward_weight * velocity,
            "reward_ctrl": -self.env._ctrl_cost_weight * _sum_of_squares(actions),
        }


class HalfCheetah(_AlongLine):
    """Runs forward, and cannot fall."""

    has_normal_velocity_noise = True

    def step(self, actions: np.ndarray) -> Outcome:
        info = self._run(actions)
        return Outcome(info["reward_forward"] + info["reward_ctrl"], self._never, info)

    def observe(self) -> np.ndarray:
        return _join(self.qpos[:, 1:], self.qvel)

    def position_info(self) -> Info:
        return {"x_position": self.qpos[:, 0]}


class Walker2d(_AlongLine):
    """Runs forward until its height or its angle leaves a range."""

    def step(self, actions: np.ndarray) -> Outcome:
        info = self._run(actions)
        healthy = self._is_healthy()
        info["reward_survive"] = survival = healthy * self.env._healthy_reward
        return Outcome(info["reward_forward"] + survival + info["reward_ctrl"], ~healthy, info)

    def observe(self) -> np.ndarray:
        return _join(self.qpos[:, 1:], _clip(self.qvel, -_MAX_OBSERVED, _MAX_OBSERVED))

    def position_info(self) -> Info:
        rise = self.qpos[:, 1] - self.env.init_qpos[1]
        return {"x_position": self.qpos[:, 0], "z_distance_from_origin": rise}

    def _is_healthy(self) -> np.ndarray:
        is_upright = _is_between(self.qpos[:, 2], *self.env._healthy_angle_range)
        return is_upright & _is_between(self.qpos[:, 1], *self.env._healthy_z_range)


class Hopper(Walker2d):
    """Like Walker2d, with a further range for every angle and velocity."""

    def _is_healthy(self) -> np.ndarray:
        in_range = _is_between(_join(self.qpos[:, 2:], self.qvel), *self.env._healthy_state_range)
        return super()._is_healthy() & in_range.all(axis=1)


class _OverGround(Task):
    """A body that can turn, whose qpos starts with x and y, and then its height if it has one."""

    def position_info(self) -> Info:
        return {
            "x_position": self.qpos[:, 0],
            "y_position": self.qpos[:, 1],
            "distance_from_origin": _norm(self.qpos[:, :2]),
        }

    def _run(self, actions: np.ndarray) -> Info:
        before = self._location()
        self._simulate(actions)
        velocity = (self._location() - before) / self.dt
        return {
            "x_velocity": velocity[:, 0],
            "y_velocity": velocity[:, 1],
            "reward_forward": self.env._forward_reward_weight * velocity[:, 0],
        }

    def _location(self) -> np.ndarray:
        """Return the x and y whose change is the velocity, in a new array."""
        return self.qpos[:, :2].copy()


class Swimmer(_OverGround):
    """Swims along x."""

    def step(self, actions: np.ndarray) -> Outcome:
        info = self._run(actions)
        info["reward_ctrl"] = control = -self.env._ctrl_cost_weight * _sum_of_squares(actions)
        return Outcome(info["reward_forward"] + control, self._never, info)

    def observe(self) -> np.ndarray:
        return _join(self.qpos[:, 2:], self.qvel)


class Ant(_OverGround):
    """Walks along x, until its torso is too low or too high."""

    derived_fields = ("xpos",)
    has_contact_forces = has_normal_velocity_noise = True

    def step(self, actions: np.ndarray) -> Outcome:
        env, info = self.env, self._run(actions)
        (lowest, highest), height = env._healthy_z_range, self.qpos[:, 2]
        is_finite = np.isfinite(_join(self.qpos, self.qvel)).all(axis=1)
        healthy = is_finite & (lowest <= height) & (height <= highest)
        info["reward_ctrl"] = control = -env._ctrl_cost_weight * _sum_of_squares(actions)
        forces = self._clipped_forces()
        info["reward_contact"] = contact = -env._contact_cost_weight * _sum_of_squares(forces)
        info["reward_survive"] = survival = healthy * env._healthy_reward
        return Outcome((info["reward_forward"] + survival) + (control + contact), ~healthy, info)

    def observe(self) -> np.ndarray:
        # The first 6 forces are those on the world.
        return _join(self.qpos[:, 2:], self.qvel, self._clipped_forces()[:, 6:])

    def _location(self) -> np.ndarray:
        return self.derived["xpos"][:, self.env._main_body, :2].copy()

    def _clipped_forces(self) -> np.ndarray:
        return _clip(self.contact_forces, *self.env._contact_force_range)


class Humanoid(_OverGround):
    """Moves its centre of mass along x, until it falls."""

    derived_fields = "xipos", "cinert", "cvel", "qfrc_actuator", "ten_length", "ten_velocity"
    has_contact_forces = True

    def step(self, actions: np.ndarray) -> Outcome:
        env, info = self.env, self._run(actions)
        healthy = _is_between(self.qpos[:, 2], *env._healthy_z_range)
        impact = env._contact_cost_weight * _sum_of_squares(self.contact_forces)
        info["reward_survive"] = survival = healthy * env._healthy_reward
        info["reward_ctrl"] = control = -env._ctrl_cost_weight * _sum_of_squares(self.ctrl)
        info["reward_contact"] = contact = -_clip(impact, *env._contact_cost_range)
        return Outcome((info["reward_forward"] + survival) + (control + contact), ~healthy, info)

    def observe(self) -> np.ndarray:
        # Body 0 is the world, and no actuator drives the first 6 degrees of freedom.
        return _join(
            self.qpos[:, 2:],
            self.qvel,
            self.derived["cinert"][:, 1:].reshape(len(self.qpos), -1),
            self.derived["cvel"][:, 1:].reshape(len(self.qpos), -1),
            self.derived["qfrc_actuator"][:, 6:],
            self.contact_forces[:, 6:],
        )

    def position_info(self) -> Info:
        return super().position_info() | {
            "tendon_length": self.derived["ten_length"],
            "tendon_velocity": self.derived["ten_velocity"],
        }

    def _location(self) -> np.ndarray:
        masses = self.env.model.body_mass
        return np.einsum("b,nbj->nj", masses, self.derived["xipos"])[:, :2] / masses.sum()


class HumanoidStandup(Humanoid):
    """Starts lying down, and is paid for its height."""

    def step(self, actions: np.ndarray) -> Outcome:
        env = self.env
        self._simulate(actions)
        height = self.qpos[:, 2] / env.model.opt.timestep
        control = -env._ctrl_cost_weight * _sum_of_squares(self.ctrl)
        impact = env._impact_cost_weight * _sum_of_squares(self.contact_forces)
        contact = -_clip(impact, *env._impact_cost_range)
        info = {"reward_linup": height, "reward_quadctrl": control, "reward_impact": contact}
        return Outcome(height + control + contact + 1, self._never, info)

    def position_info(self) -> Info:
        info = super().position_info()
        del info["distance_from_origin"]
        return info | {"z_distance_from_origin": self.qpos[:, 2] - self.env.init_qpos[2]}


# Poles on a cart: qpos is the cart's position, and then the angles.


class InvertedPendulum(Task):
    """Is paid 1 for each step that its pole stays within 0.2 radians of upright."""

    def step(self, actions: np.ndarray) -> Outcome:
        self._simulate(actions)
        is_up = np.isfinite(self.observe()).all(axis=1) & (np.abs(self.qpos[:, 1]) <= 0.2)
        return Outcome(is_up.astype(np.float64), ~is_up, {"reward_survive": is_up.astype(int)})

    def observe(self) -> np.ndarray:
        return _join(self.qpos, self.qvel)


class InvertedDoublePendulum(Task):
    """Keeps the tip of two jointed poles high, central and slow."""

    derived_fields = "site_xpos", "qfrc_constraint"
    has_normal_velocity_noise = True

    def step(self, actions: np.ndarray) -> Outcome:
        self._simulate(actions)
        x, _, height = self.derived["site_xpos"][:, 0].T
        fallen = height <= 1
        # Gymnasium squares scalars, which calls C's pow. An array's ** 2 rounds differently.
        squares = np.float_power((x, height - 2, self.qvel[:, 1], self.qvel[:, 2]), 2.0)
        survival = self.env._healthy_reward * ~fallen
        offset = -0.01 * squares[0] - squares[1]
        speed = -0.001 * squares[2] - 0.005 * squares[3]
        info = {"reward_survive": survival, "distance_penalty": offset, "velocity_penalty": speed}
        return Outcome(survival + offset + speed, fallen, info)

    def observe(self) -> np.ndarray:
        angles = self.qpos[:, 1:]
        rest = _join(self.qvel, self.derived["qfrc_constraint"][:, :1])
        rest = _clip(rest, -_MAX_OBSERVED, _MAX_OBSERVED)
        return _join(self.qpos[:, :1], np.sin(angles), np.cos(angles), rest)


# Arms: qpos has the arm's joints, and then two slides for each thing on the table.


class Reacher(Task):
    """Moves the tip of a two-jointed arm to a target."""

    derived_fields = ("xpos",)

    def __init__(self, env: Any, count: int, threads: int) -> None:
        super().__init__(env, count, threads)
        self._tip, self._target = _body_positions(self, "fingertip", "target")

    def step(self, actions: np.ndarray) -> Outcome:
        self._simulate(actions)
        distance = -self.env._reward_dist_weight * _norm(self._tip - self._target)
        control = -self.env._reward_control_weight * _sum_of_squares(actions)
        info = {"reward_dist": distance, "reward_ctrl": control}
        return Outcome(distance + control, self._never, info)

    def observe(self) -> np.ndarray:
        angles, gap = self.qpos[:, :2], self._tip - self._target
        return _join(np.cos(angles), np.sin(angles), self.qpos[:, 2:], self.qvel[:, :2], gap[:, :2])

    def _draw_start(self, rng: np.random.Generator) -> State:
        qpos = self.env.init_qpos + rng.uniform(-0.1, 0.1, len(self.env.init_qpos))
        qpos[2:] = np.inf
        while _norm(qpos[2:]) >= 0.2:  # until the target is within reach
            qpos[2:] = rng.uniform(-0.2, 0.2, 2)
        return qpos, _draw_arm_velocities(self, rng, joints=2)


class Pusher(Task):
    """Pushes a cylinder to a goal with a seven-jointed arm."""

    derived_fields = ("xpos",)

    def __init__(self, env: Any, count: int, threads: int) -> None:
        super().__init__(env, count, threads)
        self._tip, self._cylinder, self._goal = _body_positions(self, "tips_arm", "object", "goal")

    def step(self, actions: np.ndarray) -> Outcome:
        self._simulate(actions)
        distance = -self.env._reward_dist_weight * _norm(self._cylinder - self._goal)
        control = -self.env._reward_control_weight * _sum_of_squares(actions)
        reach = -self.env._reward_near_weight * _norm(self._cylinder - self._tip)
        info = {"reward_dist": distance, "reward_ctrl": control, "reward_near": reach}
        return Outcome(distance + control + reach, self._never, info)

    def observe(self) -> np.ndarray:
        return _join(self.qpos[:, :7], self.qvel[:, :7], self._tip, self._cylinder, self._goal)

    def _draw_start(self, rng: np.random.Generator) -> State:
        qpos = self.env.init_qpos.copy()
        qpos[7:] = 0.0
        while _norm(qpos[7:9]) <= 0.17:  # until the cylinder is away from the goal
            qpos[7:9] = rng.uniform(-0.3, 0.0), rng.uniform(-0.2, 0.2)
        return qpos, _draw_arm_velocities(self, rng, joints=7)


def _body_positions(task: Task, *names: str) -> list[np.ndarray]:
    """Return views of the positions of some bodies, which the batch keeps current."""
    return [task.derived["xpos"][:, task.env.model.body(name).id] for name in names]


def _draw_arm_velocities(task: Task, rng: np.random.Generator, joints: int) -> np.ndarray:
    qvel = task.env.init_qvel + rng.uniform(-0.005, 0.005, len(task.env.init_qvel))
    qvel[joints:] = 0.0
    return qvel


TASKS: dict[str, type[Task]] = {
    f"{task.__name__}-v5": task
    for task in (
        Ant,
        HalfCheetah,
        Hopper,
        Humanoid,
        HumanoidStandup,
        InvertedDoublePendulum,
        InvertedPendulum,
        Pusher,
        Reacher,
        Swimmer,
        Walker2d,
    )
}


# On so few numbers, np.sum, np.clip and np.hstack spend most of their time in Python.


def _join(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis=1)


def _sum_of_squares(rows: np.ndarray) -> np.ndarray:
    # NumPy adds the numbers of a contiguous row in the same order as those of a single vector.
    return np.add.reduce(np.square(rows, order="C"), axis=1)


def _norm(rows: np.ndarray) -> np.ndarray:
    # np.linalg.norm rounds like this for a single vector, but not along an axis.
    return np.sqrt(np.vecdot(rows, rows))


def _clip(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.minimum(np.maximum(values, low), high)


def _is_between(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return (low < values) & (values < high)

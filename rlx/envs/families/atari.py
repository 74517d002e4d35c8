"""Atari on ALE's threaded vector environment, with the learning signal of SB3's wrappers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms, vector_env
from gymnasium import Space

from rlx.config.environments import AtariConfig
from rlx.envs.vector.base import Call, End, Observation, Renderer, Step, VectorEnv
from rlx.errors import InputError, suggest

_HALF_AN_HOUR = 108_000
_INFO_KEYS = ("episode_frame_number",)


def make_vector_env(config: AtariConfig, seeds: Sequence[int], threads: int) -> VectorEnv:
    """Build an emulator for each seed. They step on `threads` threads."""
    return AtariVectorEnv(config, len(seeds), threads)


def make_renderer(config: AtariConfig, seed: int) -> Renderer:
    """Build one game that can be watched."""
    return _AtariRenderer(config)


class AtariVectorEnv:
    """Atari games, stepped together.

    ALE does the no-ops, frame skip and stacking; this adds what SB3 does on a lost life.

    ALE turns two screens grey and then takes their maximum, and SB3 does the reverse, so the edges
    of moving objects can differ. SB3's order would need whole screens in colour, which is slower.

    With `in_colour` the same games are observed as whole screens, for a video.
    """

    def __init__(
        self, config: AtariConfig, count: int, threads: int, *, in_colour: bool = False
    ) -> None:
        _check(config)
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._config = config
        self._stack_size = 1 if in_colour else config.frame_stack
        limit = config.max_episode_steps
        screen: dict[str, Any] = {"grayscale": False, "img_height": 210, "img_width": 160}
        self._emulators = vector_env.AtariVectorEnv(
            config.game,
            count,
            num_threads=min(threads, count),
            autoreset_mode="SameStep",
            frameskip=config.frame_skip,
            maxpool=config.frame_skip > 1,
            stack_num=self._stack_size,
            noop_max=config.noop_max,
            repeat_action_probability=config.sticky_actions,
            full_action_space=config.full_action_space,
            max_num_frames_per_episode=limit * config.frame_skip if limit else _HALF_AN_HOUR,
            # ALE's episodic_life would restart the game; this signals the loss and plays on.
            life_loss_info=config.terminal_on_life_loss,
            reward_clipping=False,
            # ALE would press FIRE for the first life only.
            use_fire_reset=False,
            **(screen if in_colour else {}),
        )
        actions = self._emulators.ale.get_action_set()
        self._fire = actions.index(Action.FIRE) if Action.FIRE in actions else None
        self._attributes: list[dict[str, Any]] = [
            {
                "observation_space": self._emulators.single_observation_space,
                "action_space": self._emulators.single_action_space,
                "get_action_meanings": lambda: [action.name for action in actions],
            }
            for _ in range(count)
        ]
        self._steps_into_life = np.zeros(count, dtype=np.int64)
        self._game_start = np.zeros(count, dtype=np.int64)
        self._game_frames = np.zeros(count, dtype=np.int64)

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self._emulators.single_observation_space, self._emulators.single_action_space

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        chosen = sorted(seeds)
        mask = np.isin(np.arange(self._emulators.num_envs), chosen)
        observations, info = self._emulators.reset(
            seed=np.array([seeds[index] for index in chosen]), options={"reset_mask": mask}
        )
        self._steps_into_life[mask] = 0
        self._game_start[mask] = _game_start(info)[mask]
        self._game_frames[mask] = info["episode_frame_number"][mask]
        return {index: observations[index] for index in chosen}

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int], with_infos: bool = False
    ) -> Step:
        actions = np.array(actions, dtype=np.int64)
        if self._fire is not None:
            # The emulators step together, so FIRE takes the place of a life's first action.
            actions[self._steps_into_life == 0] = self._fire
        observations, scores, terminated, truncated, info = self._emulators.step(actions)
        self._steps_into_life += 1

        ends = []
        infos = _split_info(info, len(actions)) if with_infos else None
        game_start = _game_start(info)
        for index in np.flatnonzero(terminated | truncated).tolist():
            # `lives` already belongs to the next game, so tell a new game by its first frame.
            game_over = bool(game_start[index] != self._game_start[index])
            final = (info["final_obs"] if game_over else observations)[index].copy()
            self._blank_earlier_lives(final, index)
            frames = int(self._game_frames[index]) + self._config.frame_skip
            if infos and game_over:
                infos[index] |= {"lives": 0, "episode_frame_number": frames}
            extras = (frames,) * len(self._config.info_keys)
            ends.append(End(index, final, not terminated[index], game_over, extras))
            self._steps_into_life[index] = 0
        self._game_start = game_start
        self._game_frames = info["episode_frame_number"].copy()

        for index in np.flatnonzero(self._steps_into_life < self._stack_size - 1).tolist():
            self._blank_earlier_lives(observations[index], index)
        due = {end.env: reseeds[end.env] for end in ends if end.game_over and end.env in reseeds}
        if due:
            for index, observation in self.reset(due).items():
                observations[index] = observation
        scores = scores.astype(np.float64)
        rewards = np.sign(scores) if self._config.clip_reward else scores
        return Step(observations, rewards, scores, ends, infos)

    def call(self, envs: Sequence[int], call: Call) -> list[Any]:
        return [self._call(self._attributes[index], call) for index in envs]

    def _call(self, attributes: dict[str, Any], call: Call) -> Any:
        """The emulators are no Python objects, so each has only a few attributes, and yours."""
        if call.kind in ("get", "method") and call.name not in attributes:
            raise AttributeError(
                f"Atari environments have no {call.name}, only {', '.join(attributes)}. "
                "For Gymnasium's own, with wrappers, use env=gym env.id=ALE/Pong-v5."
            )
        match call.kind:
            case "get":
                return attributes[call.name]
            case "set":
                (attributes[call.name],) = call.arguments
            case "method":
                return attributes[call.name](*call.arguments, **call.keywords or {})
            case "has" | "is_wrapped":
                return call.name in attributes
        return None

    def close(self) -> None:
        self._emulators.close()

    def _blank_earlier_lives(self, frames: np.ndarray, index: int) -> None:
        frames[: max(0, self._stack_size - 1 - self._steps_into_life[index])] = 0


class _AtariRenderer(AtariVectorEnv):
    """ALE's vector environment cannot render, so a twin plays the same game in colour."""

    def __init__(self, config: AtariConfig) -> None:
        super().__init__(config, 1, 1)
        self._twin = AtariVectorEnv(config, 1, 1, in_colour=True)

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        self._screen: np.ndarray = self._twin.reset(seeds)[0][-1]
        return super().reset(seeds)

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int], with_infos: bool = False
    ) -> Step:
        self._screen = self._twin.step(actions, reseeds).observations[0, -1]
        return super().step(actions, reseeds, with_infos)

    def steps_per_second(self) -> float:
        return 60 / self._config.frame_skip

    def frame(self) -> np.ndarray:
        return self._screen

    def close(self) -> None:
        super().close()
        self._twin.close()


def _split_info(info: Mapping[str, np.ndarray], count: int) -> list[dict[str, Any]]:
    keys = "lives", "episode_frame_number", "frame_number"
    return [{key: int(info[key][index]) for key in keys} for index in range(count)]


def _game_start(info: Mapping[str, np.ndarray]) -> np.ndarray:
    return info["frame_number"] - info["episode_frame_number"]


def _check(config: AtariConfig) -> None:
    games = roms.get_all_rom_ids()
    if config.game not in games:
        hint = suggest(config.game, games) or " Names look like ms_pacman and space_invaders."
        raise InputError(f"env.game={config.game} is not a ROM that ALE has.{hint}")
    rom = roms.get_rom_path(config.game)
    if rom is None or ALEInterface.isSupportedROM(rom) is None:
        raise InputError(f"ALE has the ROM {config.game} but cannot play it alone. Pick another.")
    if unknown := [key for key in config.info_keys if key not in _INFO_KEYS]:
        raise InputError(f"env.info_keys: Atari has no {unknown[0]}, only {', '.join(_INFO_KEYS)}.")

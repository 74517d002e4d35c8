"""Atari on ALE's threaded vector environment, with the learning signal of SB3's wrappers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms, vector_env

from rlx.config.environments import AtariConfig
from rlx.envs.vector.base import EndedEpisodes, Renderer, Step, VectorEnv
from rlx.errors import InputError, suggest

_FRAMES_PER_SECOND = 60
_DEFAULT_MAX_FRAMES = 108_000  # half an hour
_INFO_KEYS = ("episode_frame_number",)

AleInfo = Mapping[str, np.ndarray]


def make_vector_env(config: AtariConfig, seeds: Sequence[int], threads: int) -> VectorEnv:
    """Build an emulator for each seed. They step on `threads` threads."""
    return AtariVectorEnv(config, len(seeds), threads)


def make_renderer(config: AtariConfig, seed: int) -> Renderer:
    """Build one game that draws frames."""
    return _AtariRenderer(config)


def describe_preprocessing(config: AtariConfig) -> list[str]:
    """Return what a user of the policy must do to the emulator's frames and actions."""
    return [
        f"each action repeated for {config.frame_skip} frames",
        f"frames made grey and resized to 84x84, the last {config.frame_stack} stacked",
    ]


class AtariVectorEnv(VectorEnv):
    """Atari games that step together.

    ALE does the no-ops, the frame skip and the stacking. This class adds what SB3 does at the start
    of a life: it presses FIRE, and empties the stack. With `in_colour`, the observation is one
    whole screen, for a video.

    ALE turns two screens grey and then takes their maximum, and SB3 does the reverse, so the edges
    of moving objects can differ. SB3's order would need whole screens in colour, which is slower.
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
            max_num_frames_per_episode=limit * config.frame_skip if limit else _DEFAULT_MAX_FRAMES,
            # ALE's episodic_life would restart the game. This option signals the loss and plays on.
            life_loss_info=config.terminal_on_life_loss,
            reward_clipping=False,
            # ALE would press FIRE for the first life only.
            use_fire_reset=False,
            **(screen if in_colour else {}),
        )
        self.num_envs = count
        self.observation_space = self._emulators.single_observation_space
        self.action_space = self._emulators.single_action_space
        actions = self._emulators.ale.get_action_set()
        self._fire = actions.index(Action.FIRE) if Action.FIRE in actions else None
        # An emulator is not a Python object, so it has only these attributes, and any that are set.
        self._attributes: list[dict[str, object]] = [
            {
                "observation_space": self.observation_space,
                "action_space": self.action_space,
                "get_action_meanings": lambda: [action.name for action in actions],
            }
            for _ in range(count)
        ]
        self._steps_into_life = np.zeros(count, dtype=np.int64)
        self._game_start = np.zeros(count, dtype=np.int64)  # the emulator's frame number
        self._game_frames = np.zeros(count, dtype=np.int64)  # the length of the game so far

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        mask = np.isin(self.indices, indices)
        self._observations, info = self._emulators.reset(
            seed=np.array(seeds), options={"reset_mask": mask}
        )
        self._steps_into_life[mask] = 0
        self._game_start[mask] = _game_start(info)[mask]
        self._game_frames[mask] = info["episode_frame_number"][mask]
        return self._observations[mask]

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        actions = np.array(actions, dtype=np.int64)
        if self._fire is not None:
            # The emulators step together, so FIRE takes the place of a life's first action.
            actions[self._steps_into_life == 0] = self._fire
        observations, scores, terminated, truncated, info = self._emulators.step(actions)
        self._steps_into_life += 1

        indices, ended = np.flatnonzero(terminated | truncated), None
        infos = _split_info(info, self.num_envs) if with_infos else None
        if indices.size:
            ended = self._ended(indices, observations, ~terminated[indices], info, infos)
            self._steps_into_life[indices] = 0
        self._game_start = _game_start(info)
        self._game_frames = info["episode_frame_number"].copy()

        for index in np.flatnonzero(self._steps_into_life < self._stack_size - 1).tolist():
            self._blank_earlier_lives(observations[index], index)
        new_games = indices[ended.game_over].tolist() if ended else []
        if reseeded := [index for index in new_games if index in reseeds]:
            observations[reseeded] = self.reset(reseeded, [reseeds[index] for index in reseeded])
        self._observations = observations
        scores = scores.astype(np.float64)
        rewards = np.sign(scores) if self._config.clip_reward else scores
        return Step(observations, rewards, scores, ended, infos)

    def close(self) -> None:
        self._emulators.close()

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        for index in indices:
            if name not in (attributes := self._attributes[index]):
                raise AttributeError(
                    f"Atari environments have no {name}, only {', '.join(attributes)}. "
                    "For Gymnasium's own, with wrappers, use env=gym env.id=ALE/Pong-v5."
                )
        return [self._attributes[index][name] for index in indices]

    def set_attr(self, indices: Sequence[int], name: str, value: object) -> None:
        for index in indices:
            self._attributes[index][name] = value

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        return [name in self._attributes[index] for index in indices]

    def render(self, indices: Sequence[int]) -> list[np.ndarray | None]:
        """Return the newest grey frame that the agent saw in each game, as RGB."""
        return [np.stack([self._observations[index, -1]] * 3, axis=-1) for index in indices]

    def _ended(
        self,
        indices: np.ndarray,
        observations: np.ndarray,
        truncated: np.ndarray,
        info: AleInfo,
        infos: list[dict[str, Any]] | None,
    ) -> EndedEpisodes:
        """Describe the lives and games that have just ended, and correct their `infos`."""
        # ALE's info already belongs to the next game, so a new game shows by its first frame.
        game_over = _game_start(info)[indices] != self._game_start[indices]
        finals, extras = observations[indices], []
        for row, index in enumerate(indices.tolist()):
            frames = int(self._game_frames[index]) + self._config.frame_skip
            extras.append((frames,) * len(self._config.info_keys))
            if game_over[row]:
                finals[row] = info["final_obs"][index]
                if infos:
                    infos[index] |= {"lives": 0, "episode_frame_number": frames}
            self._blank_earlier_lives(finals[row], index)
        return EndedEpisodes(indices, finals, truncated, game_over, extras)

    def _blank_earlier_lives(self, frames: np.ndarray, index: int) -> None:
        frames[: max(0, self._stack_size - 1 - self._steps_into_life[index])] = 0


class _AtariRenderer(AtariVectorEnv, Renderer):
    """ALE's vector environment cannot render, so a twin plays the same game in colour."""

    def __init__(self, config: AtariConfig) -> None:
        super().__init__(config, 1, 1)
        self._twin = AtariVectorEnv(config, 1, 1, in_colour=True)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        self._screen: np.ndarray = self._twin.reset(indices, seeds)[0, -1]
        return super().reset(indices, seeds)

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        self._screen = self._twin.step(actions, reseeds).observations[0, -1]
        return super().step(actions, reseeds, with_infos)

    def frame(self) -> np.ndarray:
        return self._screen

    def steps_per_second(self) -> float:
        return _FRAMES_PER_SECOND / self._config.frame_skip

    def close(self) -> None:
        super().close()
        self._twin.close()


def _split_info(info: AleInfo, count: int) -> list[dict[str, Any]]:
    keys = "lives", "episode_frame_number", "frame_number"
    return [{key: int(info[key][index]) for key in keys} for index in range(count)]


def _game_start(info: AleInfo) -> np.ndarray:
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

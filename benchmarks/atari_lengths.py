"""The median frames in a game of random play, for each Atari game that ends under it.

python benchmarks/atari_lengths.py > rlx/analysis/atari_lengths.json
"""

import json
import random
import statistics

from ale_py import ALEInterface, LoggerMode, roms

GAMES, FRAME_SKIP, MAX_FRAMES = 7, 4, 15_000


def game_frames(ale, rng):
    ale.reset_game()
    actions = ale.getMinimalActionSet()
    while not ale.game_over() and ale.getEpisodeFrameNumber() < MAX_FRAMES:
        ale.act(rng.choice(actions))
    return ale.getEpisodeFrameNumber()


def median_frames(rom):
    """Return None if games last too long, or vary too much, to tell frames from agent steps."""
    ale, rng, frames = ALEInterface(), random.Random(0), []
    ale.setInt("random_seed", 0)
    ale.setInt("frame_skip", FRAME_SKIP)
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(rom)
    while len(frames) < GAMES:
        frames.append(game_frames(ale, rng))
        if frames[-1] >= MAX_FRAMES:
            return None
    frames.sort()
    return statistics.median(frames) if frames[-2] < 2 * frames[1] else None


if __name__ == "__main__":
    ALEInterface.setLoggerMode(LoggerMode.Error)
    paths = {game: roms.get_rom_path(game) for game in roms.get_all_rom_ids()}
    medians = {
        game.title().replace("_", ""): median_frames(path)
        for game, path in sorted(paths.items())
        if ALEInterface.isSupportedROM(path)
    }
    print(json.dumps({game: frames for game, frames in medians.items() if frames}, indent=0))

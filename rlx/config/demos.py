"""The `demos` keys."""

from rlx.config.settings import PositiveCount, section, setting


@section
class DemosConfig:
    """The demonstrations that a run starts from."""

    source: str | None = setting(
        None, "A rule as module.function, a trace, a Minari dataset's id, or a run."
    )
    episodes: PositiveCount | None = setting(None, "How many of its episodes to use.")

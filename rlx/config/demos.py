"""The `demos` keys."""

from rlx.config.settings import Needs, Positive, PositiveCount, section, setting
from rlx.system.objects import without_digests

_NEEDS_SOURCE = Needs(
    lambda config: config.demos.source, "has no effect without demos.source=SOURCE."
)

# Random play at the start would waste the clone, so these take the place of any recipe's values.
VALUES_WITH_DEMOS = {"algo.learning_starts": 0, "algo.exploration_initial_eps": 0.1}


@section
class DemosConfig:
    """The demonstrations that a run starts from."""

    source: str | None = setting(
        None, "A rule as module.function, a trace, a Minari dataset's id, or a run."
    )
    episodes: PositiveCount | None = setting(
        None,
        "How many episodes to use. Default: all that are recorded, or 10,000 steps of play.",
        needs=_NEEDS_SOURCE,
    )
    noise: Positive = setting(
        0.2,
        "The spread of the clone's continuous actions, where their range is -1 to 1.",
        needs=_NEEDS_SOURCE,
    )

    @property
    def source_name(self) -> str:
        """The source as messages show it."""
        return without_digests(str(self.source))

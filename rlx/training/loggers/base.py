"""What a destination of metrics implements."""

from collections.abc import Mapping
from pathlib import Path


class Logger:
    """A destination for metrics. It is called from several threads."""

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Record the values at one step."""
        raise NotImplementedError

    def log_sizes(self) -> dict[Path, int]:
        """The files that it keeps in the run, with their sizes, to which a resume rewinds them."""
        return {}

    def close(self) -> None:
        """Release what it holds."""

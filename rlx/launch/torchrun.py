"""Letting the processes that torchrun started agree on one run folder."""

import datetime
import functools
import os
from pathlib import Path
from typing import Any

from rlx.errors import RunError
from rlx.runs.folder import RunFolder

_KEY = "rlx/run"


def earlier_folder(named: Path) -> Path | None:
    """The folder that was in use before torchrun restarted its processes."""
    restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
    if restarted and _store().check([_KEY]):
        return learn_folder(1.0)
    if restarted and RunFolder(named).exists():
        announce_folder(named)
        return named
    return None


def announce_folder(path: Path) -> None:
    """Tell the other processes which run folder to use."""
    _store().set(_KEY, os.fsencode(path.resolve()))


def learn_folder(timeout: float) -> Path:
    """Wait for the run folder that rank 0 announces."""
    try:
        _store().wait([_KEY], datetime.timedelta(seconds=timeout))
        return Path(os.fsdecode(_store().get(_KEY)))
    except RuntimeError:
        raise RunError(
            f"Rank 0, on {os.environ['MASTER_ADDR']}, named no run folder within {timeout:g} s. "
            "Look at its output."
        ) from None


@functools.cache
def _store() -> Any:
    import torch.distributed as dist

    agent_hosts_it = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=os.environ["RANK"] == "0" and not agent_hosts_it,
        wait_for_workers=False,
    )

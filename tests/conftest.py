import gc
import os

import pytest
from commands import QUICK, Command

# The trackers' libraries would report on themselves to their makers.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")
os.environ.pop("MLFLOW_TRACKING_URI", None)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that torch has imported


@pytest.fixture
def start(tmp_path):
    """Starts an rlx command in the test's folder, and ends it if the test does not."""
    started = []

    def start(*arguments, **variables):
        started.append(Command(arguments, tmp_path, variables))
        return started[-1]

    yield start
    for command in started:
        command.end()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(start, run):
    def train(*overrides, into=run, **variables):
        return start("train", *QUICK, *overrides, f"hydra.run.dir={into}", **variables)

    return train

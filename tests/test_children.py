"""Starting a child process, talking to it and ending it."""

import contextlib
import os
import signal

import psutil
import pytest
from child_functions import evaluate
from commands import all_end

from rlx.errors import InputError
from rlx.system.children import Child, ChildExited, ChildRaised, ChildTimedOut
from rlx.system.fork_server import ForkServer


@pytest.fixture(scope="module", params=["spawned", "forked"])
def server(request):
    if request.param == "spawned":
        yield None
    else:
        with contextlib.closing(ForkServer("json", {})) as server:
            yield server


@pytest.fixture
def evaluator(server):
    """Return a function that starts a child which evaluates each expression that it is sent."""
    with contextlib.ExitStack() as children:
        yield lambda **options: children.enter_context(
            Child.start(evaluate, server=server, **options)
        )


def ask(child, expression, timeout=60):
    child.send(expression)
    return child.receive(timeout)


def test_a_child_answers_and_ends_when_its_channel_closes(evaluator, tmp_path):
    child = evaluator(variables={"COLOUR": "red"}, cwd=tmp_path, output=tmp_path / "output")
    assert ask(child, "os.environ['COLOUR'], os.getcwd()") == ("red", str(tmp_path))
    assert len(ask(child, "print('hello') or bytes(3_000_000)")) == 3_000_000
    os.kill(child.pid, signal.SIGTERM)
    assert child.stop(patience=60) == 0
    assert (tmp_path / "output").read_text() == "hello\n"


def test_a_childs_errors_are_raised_in_the_parent(evaluator):
    with pytest.raises(ChildRaised, match="ZeroDivisionError"):
        ask(evaluator(), "1 / 0")
    with pytest.raises(InputError, match=r"^Set n_envs\.$"):
        ask(evaluator(), "refuse('Set n_envs.')")
    with pytest.raises(ChildExited, match="exited with code 3"):
        ask(evaluator(), "exit(3)")


def test_a_silent_child_times_out(evaluator):
    with pytest.raises(ChildTimedOut, match=r"was silent for 0\.1 s"):
        ask(evaluator(), "time.sleep(600)", timeout=0.1)


def test_a_death_is_noticed_although_a_grandchild_holds_the_channel(evaluator):
    child = evaluator()
    grandchild = psutil.Process(ask(child, "os.fork() or time.sleep(600)"))
    os.kill(child.pid, signal.SIGKILL)
    with pytest.raises(ChildExited, match="was killed by SIGKILL"):
        child.receive()
    assert all_end([grandchild])


def test_a_command_gives_its_exit_code(server, tmp_path):
    command = Child.start_command(["trian"], output=tmp_path / "output", server=server)
    assert command.wait() == 2
    assert "Did you mean train?" in (tmp_path / "output").read_text()

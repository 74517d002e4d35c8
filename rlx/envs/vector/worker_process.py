"""A worker process: it holds some environments and answers its trainer. No torch here."""

import contextlib
import faulthandler
import pickle
import socket
import sys
import traceback

from rlx.envs.registry import make_vector_env
from rlx.envs.vector.base import Call
from rlx.envs.vector.channel import Channel
from rlx.errors import InputError, user_traceback
from rlx.system.console import ignore_broken_pipes
from rlx.system.signals import ignore_stop_signals


def serve(channel: Channel) -> None:
    """Build the environments that the trainer asks for, and answer it until it says stop."""
    config, count, seed = channel.receive()
    with contextlib.closing(make_vector_env(config, count, seed=seed)) as envs:
        envs.call([0], Call("light_rng"))
        channel.send(("done", envs.spaces()))
        while (request := channel.receive()) is not None:
            method, arguments, keywords = request
            try:
                channel.send(("done", getattr(envs, method)(*arguments, **keywords)))
            except Exception as error:
                if method != "call":
                    raise
                channel.send(("call failed", _portable(error)))


def _portable(error: Exception) -> Exception:
    """The error as the trainer can raise it, with this process's traceback as a note."""
    note = "".join(traceback.format_tb(error.__traceback__))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In the worker:\n{note.rstrip()}")
    return copy


def main() -> None:
    """Serve on the socket that the command line names, and report any failure through it."""
    ignore_stop_signals()
    ignore_broken_pipes()
    faulthandler.enable()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    # If the trainer has gone, there is nobody to tell.
    with contextlib.closing(channel), contextlib.suppress(ConnectionError):
        try:
            serve(channel)
        except InputError as error:
            channel.send(("refused", error))
        except Exception as error:
            channel.send(("raised", user_traceback(error)))


if __name__ == "__main__":
    main()

"""`rlx doctor`. Each check runs in a process of its own, since a bad driver can crash or hang."""

import os
from pathlib import Path

from rlx.cli.arguments import parse_arguments
from rlx.cli.checks import CHECKS
from rlx.config.validation import section
from rlx.system.children import Channel, Child, ChildFailed, ChildTimedOut, kill_descendants_on_exit

USAGE = """\
usage: rlx doctor [FOLDER]

Checks this machine, and file locking in FOLDER (by default, outputs).
It fails only for what training needs."""
_CHECK_SECONDS = 120


@section
class DoctorOptions:
    """`rlx doctor` has no keys."""


def main(arguments: list[str]) -> int:
    """Run every check, and fail if one that training needs does."""
    paths, _ = parse_arguments(DoctorOptions, arguments, USAGE)
    folder = paths[0] if paths else Path("outputs" if Path("outputs").is_dir() else ".")
    healthy = True
    with kill_descendants_on_exit():
        for name, check in CHECKS.items():
            passed, finding = _run_check(name, folder)
            healthy &= passed or check.optional
            verdict = "ok" if passed else "absent" if check.optional else "FAILED"
            print(f"{verdict:<8}{name:<18}{finding}", flush=True)
            # Some errors name the remedy themselves.
            if not passed and check.remedy not in finding:
                print(f"{'':<26}{check.remedy}", flush=True)
    return 0 if healthy else 1


def _run_check(name: str, folder: Path) -> tuple[bool, str]:
    """Run a check in a child process. Return whether it passed, and what it found."""
    with Child.start(_check_in_child, name, folder, output=Path(os.devnull)) as child:
        try:
            return child.receive(_CHECK_SECONDS)
        except ChildTimedOut:
            return False, f"no answer in {_CHECK_SECONDS} s"
        except ChildFailed as error:
            return False, f"it {error}"


def _check_in_child(parent: Channel, name: str, folder: Path) -> None:
    try:
        parent.send((True, CHECKS[name].run(folder)))
    except Exception as error:
        parent.send((False, str(error).partition("\n")[0] or repr(error)))

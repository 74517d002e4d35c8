"""`rlx doctor`. Each check runs in a process of its own, since a bad driver can crash or hang."""

import subprocess
from pathlib import Path

from rlx.cli.arguments import parse_arguments
from rlx.cli.checks import CHECKS
from rlx.config.validation import section
from rlx.system.children import describe_exit, kill_descendants_on_exit, start_module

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
    process = start_module(
        "rlx.cli.checks", [name, folder], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        output, _ = process.communicate(timeout=_CHECK_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return False, f"no answer in {_CHECK_SECONDS} s"
    lines = output.decode(errors="replace").splitlines()
    if process.returncode < 0 or not lines:
        return process.returncode == 0, f"it {describe_exit(process.returncode)}"
    return process.returncode == 0, lines[-1]

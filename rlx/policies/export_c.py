"""Export to C: put a header on the policy's code, compile the file, and play it."""

import contextlib
import functools
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cffi
import numpy as np
from gymnasium import Space, spaces

from rlx.algorithms.sb3.mlp import Mlp
from rlx.algorithms.sb3.namespaces import is_stock_module
from rlx.analysis.text import printable
from rlx.envs.adaptation import choice_counts
from rlx.errors import InputError, RunError
from rlx.policies.export_c_code import PolicyCode, Span, comment_text
from rlx.policies.export_check import (
    Arrays,
    Export,
    ExportCheck,
    Infer,
    Interface,
    as_batch,
    tensor_name,
)

SIGNATURE = "Written by rlx export"  # marks a file that a later export may replace
_COMPILERS = "cc", "gcc", "clang"
_FLAGS = "-std=c99", "-O2", "-shared", "-fPIC"
_COMMENT_WIDTH = 96
_MAX_LISTED_RANGES = 32
_EXTRA_INPUTS = {
    "action_masks": "a flag for each choice: 1 if it is legal, else 0",
    "episode_step": "the number of steps since the reset",
}
_FFI = cffi.FFI()

log = logging.getLogger(__name__)


class _BuildError(RunError):
    """A compiler did not turn a C file into a library that this process can load."""


def export_c(
    interface: Interface, mlp: Mlp, check: ExportCheck, env_id: str, *, double: bool
) -> Export:
    """Return the policy as a C file. If this machine has a compiler, it has passed the check."""
    model = interface.policy.model
    code = PolicyCode(interface, mlp, "double" if double else "float")
    compiler, failure = _find_compiler()
    source = _header(interface, code, env_id, is_checked=bool(compiler)) + code.definitions()
    agreement = None
    if compiler:
        with _compiled(compiler, source, code.prototype) as library:
            agreement = check.run(_row_by_row(functools.partial(_call, library, code, interface)))
    elif not is_stock_module(model.predict.__module__):
        raise InputError(
            f"{type(model).__name__} has a predict() of its own, so only playing the C file can "
            f"show that it acts as the policy. {failure}"
        )
    if not double and not (agreement and agreement.is_close):
        _require_that_floats_suffice(interface, check)
    if agreement:
        agreement.require_close(
            "A C file holds only the network's layers: look for a predict() of your own."
        )
    else:
        log.warning("The C file is unchecked. %s", failure)
    inputs, outputs = _summarize(code.inputs, code.real), _summarize(code.outputs, code.real)
    outside = interface.policy.outside
    return Export(source.encode(), model.num_timesteps, inputs, outputs, outside, agreement)


def _require_that_floats_suffice(interface: Interface, check: ExportCheck) -> None:
    """Raise InputError if the policy itself acts differently once it has floats on both sides."""

    def rounded(arrays: Arrays) -> Arrays:
        return {name: x.astype(np.float32).astype(x.dtype) for name, x in arrays.items()}

    if not is_stock_module(interface.policy.model.predict.__module__):
        return  # it may draw random numbers, and so differ from itself
    agreement = check.run(_row_by_row(lambda row: rounded(interface.ask_policy(rounded(row)))))
    if not agreement.is_close:
        raise InputError(
            "A float's 7 digits are too few for this policy's observations or actions. With those "
            f"rounded to floats, {agreement.describe_differences()}. Nothing was written. Add "
            "double=true for a function that takes and gives doubles."
        )


# What the user reads.


def _header(interface: Interface, code: PolicyCode, env_id: str, *, is_checked: bool) -> str:
    """Return the file's opening comment and declarations."""
    policy = interface.policy
    parts = [("observation", interface.observation_parts), ("action", interface.action_parts)]
    meanings = _EXTRA_INPUTS | {
        tensor_name(prefix, path): _describe_space(space)
        for prefix, leaves in parts
        for path, space in leaves
    }
    layout = []
    for name, span in (code.inputs | code.outputs).items():
        label = "" if name == span.array else f"{name.removeprefix(f'{span.array}/')}: "
        layout += _wrap(f"{_place(span):<22} {label}{meanings[name]}", "    ", " " * 27)
    verdict = "UNCHECKED: no C compiler was at hand, so this file has never been compiled or run."
    if is_checked:
        verdict = "Checked: this file was compiled, played episodes, and acted as the policy did."
    lines = [
        *_wrap(
            f"{SIGNATURE}: the deterministic {type(policy.model).__name__} policy for {env_id}, "
            f"at {policy.model.num_timesteps:,} steps."
        ),
        "",
        f"    {code.prototype};",
        "",
        "It reads a raw observation, and writes the action in the environment's own units.",
        "",
        *layout,
        "",
        *_wrap(f"Outside this file, for you to apply: {'; '.join(policy.outside) or 'nothing'}."),
        "",
        *_wrap(
            "This is C99, and also compiles as C++. Link it with -lm. The function allocates "
            f"nothing and keeps no state. Its arrays take {code.stack_bytes:,} bytes of stack."
        ),
        "",
        verdict,
    ]
    comment = "".join(f" * {line}".rstrip() + "\n" for line in lines)
    return f"""/*
{comment} */

#include <math.h>

#define POLICY_OBSERVATION_SIZE {_total_size(code.inputs)}
#define POLICY_ACTION_SIZE {_total_size(code.outputs)}

#ifdef __cplusplus
extern "C"
#endif
{code.prototype};

"""


def _wrap(text: str, indent: str = "", later_indent: str = "") -> list[str]:
    return textwrap.wrap(
        comment_text(text),
        _COMMENT_WIDTH,
        initial_indent=indent,
        subsequent_indent=later_indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _describe_space(space: Space) -> str:
    """Return the shape and the range of one array, in words."""
    if isinstance(space, spaces.Box):
        low, high = space.low.ravel(), space.high.ravel()
    else:
        counts = choice_counts(space)
        low = np.ravel(getattr(space, "start", np.zeros_like(counts)))
        high = low + counts - 1
    noun = "number" if low.dtype.kind == "f" else "integer"
    text = f"{low.size} {noun}{'' if low.size == 1 else 's'}"
    if len(shape := space.shape or ()) > 1:
        text += f", as {''.join(f'[{size}]' for size in shape)} in C's order"
    ranges = [f"{a!s} to {b!s}" for a, b in zip(low, high, strict=True)]
    if len(set(ranges)) == 1:
        return text if ranges[0] == "-inf to inf" else f"{text}, from {ranges[0]}"
    return text if len(ranges) > _MAX_LISTED_RANGES else f"{text}: {', '.join(ranges)}"


def _summarize(spans: dict[str, Span], real: str) -> list[str]:
    """Return the type and the size of one of the function's arrays, and the places of its parts."""
    array = next(iter(spans.values())).array
    parts = [
        f"{printable(name.removeprefix(f'{array}/'))} at {_place(span).removeprefix(array)}"
        for name, span in spans.items()
    ]
    return [f"{real} {array}[{_total_size(spans)}]", *([] if list(spans) == [array] else parts)]


def _place(span: Span) -> str:
    last = f"..{span.start + span.size - 1}" if span.size > 1 else ""
    return f"{span.array}[{span.start}{last}]"


def _total_size(spans: dict[str, Span]) -> int:
    return sum(span.size for span in spans.values())


# Running the file.


def _find_compiler() -> tuple[list[str], str]:
    """Return the command of a compiler whose code runs here. If there is none, return the reason.

    Each one is tried out, since $CC may name a cross-compiler, and a compiler may lack C's headers.
    """
    probe = "#include <math.h>\nfloat probe(float x) { return tanhf(x); }\n"
    reason = "No C compiler was found"
    for command in shlex.split(os.environ.get("CC", "")), *([name] for name in _COMPILERS):
        if command and shutil.which(command[0]):
            try:
                with _compiled(command, probe, "float probe(float x)"):
                    return command, ""
            except _BuildError as error:
                reason = str(error).rstrip(".")
    return [], f"{reason}. Install gcc or clang, or name a compiler in $CC, and export again."


@contextlib.contextmanager
def _compiled(compiler: list[str], source: str, prototype: str) -> Iterator[Any]:
    """Yield C code as a loaded library, which has the function that `prototype` declares."""
    ffi = cffi.FFI()
    ffi.cdef(f"{prototype};")
    with tempfile.TemporaryDirectory(prefix="rlx-export-") as folder:
        file, binary = Path(folder, "policy.c"), Path(folder, "policy.so")
        file.write_bytes(source.encode())
        command = [*compiler, *_FLAGS, str(file), "-o", str(binary), "-lm"]
        try:
            subprocess.run(command, capture_output=True, check=True, errors="replace")
            library = ffi.dlopen(str(binary))
        except subprocess.CalledProcessError as error:
            lines = error.stderr.splitlines() or [f"exit code {error.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise _BuildError(f"{compiler[0]} cannot compile C for this machine: {cause}") from None
        except OSError as error:
            raise _BuildError(f"The code of {compiler[0]} does not run here: {error}") from None
        try:
            yield library
        finally:
            ffi.dlclose(library)


def _call(library: Any, code: PolicyCode, interface: Interface, inputs: Arrays) -> Arrays:
    """Run the compiled function on a batch of one."""
    observation = np.concatenate([inputs[name].ravel() for name in code.inputs], dtype=float)
    action = np.zeros(_total_size(code.outputs), np.float32 if code.real == "float" else float)
    library.policy(observation.tolist(), _FFI.from_buffer(f"{code.real}[]", action.data))
    outputs = {}
    for (name, span), (_, space) in zip(code.outputs.items(), interface.action_parts, strict=True):
        values = action[span.start : span.start + span.size]
        outputs[name] = values.reshape(1, *(space.shape or ())).astype(space.dtype)
    return outputs


def _row_by_row(infer_one: Callable[[Arrays], Arrays]) -> Infer:
    """Extend a function of a batch of one to any batch."""

    def infer(inputs: Arrays) -> Arrays:
        rows = range(len(inputs["episode_step"]))
        return as_batch([infer_one({name: x[[row]] for name, x in inputs.items()}) for row in rows])

    return infer

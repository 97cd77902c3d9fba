"""The location of a call in the project's code, and whether that location is inside a loop."""

import dis
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

_LIBRARY_MODULES = ("sagas.", "django.", "contextlib", "asgiref.", "concurrent.", "asyncio.")
# Prefixes of the instructions after which the next instruction is not executed.
_TERMINATORS = ("RETURN_VALUE", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def is_library_frame(frame: FrameType) -> bool:
    is_library: bool = frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES)
    return is_library


def get_project_frame() -> FrameType:
    """Return the innermost frame of the project's code."""
    frame = sys._getframe(1)
    while is_library_frame(frame) and (caller := frame.f_back) is not None:
        frame = caller
    return frame


def get_call_site() -> str:
    return format_call_site(get_project_frame())


def format_call_site(frame: FrameType) -> str:
    return f"{shorten_path(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def shorten_path(filename: str) -> str:
    path = Path(filename)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)[-240:]


def is_in_loop(outermost: CodeType) -> bool:
    """Whether a project frame, from the caller out to that of ``outermost``, is at an instruction that can repeat."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_library_frame(frame) and _can_repeat(frame.f_code, frame.f_lasti):
            return True
        frame = None if frame.f_code is outermost else frame.f_back
    return False


@cache
def _can_repeat(code: CodeType, offset: int) -> bool:
    """Whether the instruction is on a cycle. A backward jump does not imply one: exception handlers end in them."""
    bytecode = dis.Bytecode(code)
    instructions = {each.offset: each for each in bytecode}
    start = max(each for each in instructions if each <= offset)
    visited: set[int] = set()
    pending = [start]
    while pending:
        current = instructions[pending.pop()]
        successors = {each.target for each in bytecode.exception_entries if each.start <= current.offset < each.end}  # type: ignore[attr-defined]
        # An await polls in a loop that jumps back to its SEND.
        if current.jump_target is not None and instructions[current.jump_target].opname != "SEND":
            successors.add(current.jump_target)
        if not current.opname.startswith(_TERMINATORS):
            successors.add(current.end_offset)
        pending += successors - visited
        visited |= successors
    return start in visited

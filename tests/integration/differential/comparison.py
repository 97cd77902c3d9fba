"""Compares the engine with the reference for one program, and shrinks a program on which they disagree."""

from collections import Counter
from dataclasses import dataclass, replace
from difflib import unified_diff

from tests.integration.differential.engine_execution import MODES, execute_on_engine
from tests.integration.differential.generator import generate_program
from tests.integration.differential.programs import Program, Statement, compile_program
from tests.integration.differential.reference_execution import execute_reference


@dataclass
class Disagreement(AssertionError):
    program: Program
    mode: str
    expected_trace: list
    actual_trace: list
    run_error: str

    def __str__(self):
        diff = unified_diff(self.expected_trace, self.actual_trace, "reference", self.mode, lineterm="", n=12)
        header = f'Seed {self.program.seed} disagrees with the reference in mode "{self.mode}". {self.run_error}'
        return "\n".join([header, "", self.program.render_source(), *diff])


class InvalidProgram(Exception):
    """The body raises an exception other than ``WorkflowError`` in the reference."""


def compare_program(program, modes=MODES, excluded_kinds=()):
    """Raises ``Disagreement``, or returns the number of actions of each kind."""
    with compile_program(program) as code:
        try:
            actions, expected_trace = execute_reference(code, program.seed, excluded_kinds)
        except Exception as error:
            raise InvalidProgram(f"Seed {program.seed}:\n{program.render_source()}") from error
        for mode in modes:
            actual_trace, run_error = execute_on_engine(code, program.seed, actions, mode)
            if actual_trace != expected_trace:
                raise Disagreement(program, mode, expected_trace, actual_trace, run_error)
    return Counter([expected_trace[-1], *(action.kind for action in actions)])


def check_seed(seed, excluded_kinds=()):
    """Like ``compare_program()`` for the program of ``seed``, but the ``Disagreement`` has a minimal program."""
    try:
        return compare_program(generate_program(seed, excluded_kinds), MODES, excluded_kinds)
    except Disagreement as disagreement:
        raise shrink_disagreement(disagreement, excluded_kinds) from None


def shrink_disagreement(disagreement, excluded_kinds=()):
    for statements in get_reductions(disagreement.program.statements):
        try:
            compare_program(replace(disagreement.program, statements=statements), [disagreement.mode], excluded_kinds)
        except InvalidProgram, SyntaxError:
            continue
        except Disagreement as smaller:
            # A reduction can break a rule, for example by removing an await, so a new kind of error does not count.
            if smaller.run_error[:20] == disagreement.run_error[:20]:
                return shrink_disagreement(smaller, excluded_kinds)
    return disagreement


def get_reductions(block):
    """Yields ``block`` with one statement removed, replaced by one of its blocks, or reduced."""
    for index in reversed(range(len(block))):
        yield block[:index] + block[index + 1 :]
    for index, statement in enumerate(block):
        before, after = block[:index], block[index + 1 :]
        for part_index, part in enumerate(statement.parts):
            if isinstance(part, tuple):
                yield before + part + after
                for reduced in get_reductions(part):
                    parts = (*statement.parts[:part_index], reduced, *statement.parts[part_index + 1 :])
                    yield (*before, Statement(parts), *after)

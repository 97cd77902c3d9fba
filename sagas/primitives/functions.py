"""The call of a durable function in a body, and the arguments that its own body receives."""

from collections.abc import Generator
from typing import cast

from sagas.models import FunctionCall
from sagas.primitives.legs import FunctionWork, run
from sagas.replay.driver import get_replay
from sagas.serialization import codec


class ChildCall[T](FunctionWork[T]):
    """A child run that has not started: await it, or pass it to ``run`` or ``branch``."""

    def __await__(self) -> Generator[object, None, T]:
        return run(self.name, self).__await__()


def load_arguments() -> tuple[tuple[object, ...], dict[str, object]]:
    """Their rows behave like those that a step returned."""
    replay = get_replay("a durable function")
    with replay.engine:
        call = cast(FunctionCall, replay.host.get_current_row())
        args, kwargs = codec.decode(call.arguments, replay.returned_rows.get_row_factory("arguments", replay.root))
    return args, kwargs

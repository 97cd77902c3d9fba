"""The permission to begin one attempt under a rate limit."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from uuid import UUID, uuid7

_VALIDITY = timedelta(seconds=5)
# A request reaches its provider some time after the attempt begins. This fraction of the period allows for that.
_MARGIN_FRACTION, _MAX_MARGIN = 0.05, timedelta(seconds=1)


@dataclass
class Permit:
    """An attempt begins some time after its admission, so its token first assumes the latest possible start.

    The attempt's thread sets the times, and the worker's loop then shortens the token.
    """

    budget_key: str
    period: timedelta
    issued_at: datetime
    token_id: UUID = field(default_factory=uuid7)
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def _margin(self) -> timedelta:
        return min(self.period * _MARGIN_FRACTION, _MAX_MARGIN)

    @property
    def latest_expiry(self) -> datetime:
        return self.issued_at + _VALIDITY + self._margin + self.period

    def begin_attempt(self, now: datetime) -> bool:
        """Return False if the permit has expired."""
        if now <= self.issued_at + _VALIDITY:
            self.started_at = now
        return self.started_at is not None

    def get_expiry(self, now: datetime) -> datetime | None:
        """Return when the token expires, or ``None`` if that is not known yet."""
        finished_at, started_at = self.finished_at, self.started_at
        if started_at is None:
            if finished_at is not None:
                return self.issued_at  # the function was not called
            return self.latest_expiry if now > self.issued_at + _VALIDITY else None
        if finished_at is None and now < started_at + self._margin:
            return None
        return min(finished_at or now, started_at + self._margin) + self.period

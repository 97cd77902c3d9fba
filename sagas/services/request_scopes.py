"""Postpones the first pass of a run that a view autostarts, since the view may still be saving related rows."""

import logging
import threading
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import cache
from uuid import UUID

from asgiref.sync import sync_to_async
from django.core.handlers.base import BaseHandler
from django.db import Error
from django.http import HttpRequest, HttpResponseBase

from sagas import compat
from sagas.conf import get_config
from sagas.context import request_scope
from sagas.engine.batch import begin_transaction
from sagas.engine.unit_of_work import UnitOfWork, open_units
from sagas.models import Job, get_database_alias
from sagas.services.passes import get_lease_end
from sagas.store.backends import get_connection
from sagas.store.selects import Lock, get_table

logger = logging.getLogger("sagas")


class RequestScope:
    """The runs that one request has autostarted.

    Their jobs are due one lease period ahead, and a thread keeps moving them. So they become due if the process dies.
    """

    def __init__(self) -> None:
        self.run_ids: frozenset[UUID] = frozenset()  # replaced on each change, because the thread reads it
        self.is_closed = threading.Event()
        self._renewer: threading.Thread | None = None

    def postpone_jobs(self, unit: UnitOfWork) -> None:
        """Postpone the jobs that ``unit`` is about to insert."""
        for job in unit.changes.added[Job].values():
            self.run_ids |= {job.run_id}
            _postpone_job(job, get_lease_end(unit.now))
        if self.run_ids and self._renewer is None:
            self._renewer = threading.Thread(target=self._renew_until_closed, name="sagas-request", daemon=True)
            self._renewer.start()

    def release_runs(self, run_id: UUID | None = None) -> None:
        """Make the jobs of the run ``run_id`` due, or those of every run."""
        if not (run_ids := self.run_ids if run_id is None else self.run_ids & {run_id}):
            return
        self.run_ids -= run_ids
        with begin_transaction() as batch:
            for job in _lock_pass_jobs(batch.unit, run_ids, Lock.WAIT):
                if job.due_at != job.ready_at:
                    job.due_at = job.ready_at
                    batch.unit.changes.save(job)

    def close(self) -> None:
        self.is_closed.set()
        try:
            self.release_runs()
        except Error as error:
            logger.warning("The runs that this request started will begin when their jobs become due: %s", error)

    def _renew_until_closed(self) -> None:
        while not self.is_closed.wait(get_config().LEASE / 4):
            try:
                with begin_transaction() as batch:
                    for job in _lock_pass_jobs(batch.unit, self.run_ids, Lock.SKIP):
                        # The run may have been released while its job was being locked.
                        if job.run_id in self.run_ids and _postpone_job(job, get_lease_end(batch.unit.now)):
                            batch.unit.changes.save(job)
            except Error as error:
                logger.warning("The runs that a request started could not be postponed further: %s", error)
            finally:
                get_connection(get_database_alias()).close()


def _postpone_job(job: Job, due_at: datetime) -> bool:
    if is_early := job.due_at is not None and job.due_at < due_at:
        job.due_at = due_at
    return is_early


def _lock_pass_jobs(unit: UnitOfWork, run_ids: frozenset[UUID], lock: Lock) -> list[Job]:
    condition = "AND lease_token = '' AND due_at IS NOT NULL AND ready_at IS NOT NULL"
    select = get_table(unit.connection, Job).select_where_in(unit.connection, "run_id", run_ids, condition, lock=lock)
    return select.read(unit.connection)


def get_open_scope() -> RequestScope | None:
    """Return ``None`` if no view is executing, or if its writes are invisible to workers until it returns."""
    scope, connection = request_scope.get(), get_connection(get_database_alias())
    is_atomic_request = connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block
    if not isinstance(scope, RequestScope) or scope.is_closed.is_set() or is_atomic_request or open_units.stack:
        return None
    return scope


@cache
def install_request_scopes() -> None:
    """``request_finished`` is too late: it is sent after a streaming response, which may wait for the run."""
    compat.wrap_method(BaseHandler, "get_response", _get_response)
    compat.wrap_method(BaseHandler, "get_response_async", _get_response_async)


def _get_response(
    get_response: Callable[[HttpRequest], HttpResponseBase], handler: BaseHandler, request: HttpRequest
) -> HttpResponseBase:
    with request_scope.set(scope := RequestScope()):
        try:
            return get_response(request)
        finally:
            scope.close()


async def _get_response_async(
    get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]], handler: BaseHandler, request: HttpRequest
) -> HttpResponseBase:
    with request_scope.set(scope := RequestScope()):
        try:
            return await get_response(request)
        finally:
            scope.is_closed.set()
            if scope.run_ids:
                await sync_to_async(scope.close)()

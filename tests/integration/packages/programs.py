"""Programs that run in a subprocess, because the packages under test patch Django when they are installed."""

from functools import partial

from django.db import connection
from django.test.utils import CaptureQueriesContext

from sagas import State, Success, Workflow, run
from sagas.models import HistoryEntry, Run
from sagas.runners.worker import Worker
from tests.apps.worker_app.effects import record_effect
from tests.apps.worker_app.models import Case, Crate
from tests.apps.worker_app.workflows import CrateFlow


def read_crate(crate_run):
    crate, history = Crate.objects.get(pk=crate_run.object_id), HistoryEntry.objects.filter(run=crate_run)
    return crate.status, Run.objects.get(pk=crate_run.pk).status, history.count()


def verify_cached_reads():
    for _ in range(8):  # PostgreSQL statements are prepared at their fifth use
        crate = Crate.objects.create()
        crate_run = CrateFlow.start(crate)
        assert read_crate(crate_run) == ("packing", "running", 1)
        Worker().run(until_idle=True)
        assert read_crate(crate_run) == ("packing", "waiting", 1)
        CrateFlow.seal.send(crate)
        assert read_crate(crate_run) == ("packing", "running", 2)
        Worker().run(until_idle=True)
        assert read_crate(crate_run) == ("sent", "succeeded", 3)
    with CaptureQueriesContext(connection) as queries:
        Crate.objects.get(pk=crate.pk)
    assert not queries, "The cache is not enabled."
    verify_cached_read_in_body()


def verify_cached_read_in_body():
    results = []

    class ReadingFlow(Workflow[Case]):
        running = State(initial=True)
        succeeded = Success()

        @running.enter
        async def read_own_write(self):
            handle = run("effect", partial(record_effect, self.item, "written"))
            results.append(Case.objects.get(pk=self.item.pk).result)
            self.item.result = "saved"
            await handle
            results.append(Case.objects.get(pk=self.item.pk).result)
            return self.succeeded

    ReadingFlow.start(Case.objects.create())
    Worker().run(until_idle=True)
    assert results == ["", "saved"], results


def verify_reversion():
    import reversion
    from reversion.models import Version

    reversion.register(Crate)
    with reversion.create_revision():
        crate = Crate.objects.create(status="sent")
    crate.status = "packing"
    crate.save()
    CrateFlow.start(crate)

    Version.objects.get().revision.revert()
    assert Crate.objects.get().status == "packing"
    CrateFlow.seal.send(crate)
    Worker().run(until_idle=True)
    assert CrateFlow.run_for(crate).status == "succeeded"

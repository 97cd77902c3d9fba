from sagas.services.batching import BatchPolicy
from sagas.services.worker_context import WorkerContext


class UnconditionalBatchPolicy(BatchPolicy):
    """Batches every pass, so that a test does not depend on measured durations."""

    def is_fast(self, kind):
        return True


def create_batching_context():
    return WorkerContext(policy=UnconditionalBatchPolicy())

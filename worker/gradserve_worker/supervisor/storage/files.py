"""All that one attempt reads from the store and writes to it."""

from gradserve_common.store import Store
from gradserve_common.store.buckets.s3 import S3
from gradserve_common.store.queue.attempts import Claim
from gradserve_worker.supervisor.storage.blobs import JobBlobs
from gradserve_worker.supervisor.storage.inputs import JobInputs
from gradserve_worker.supervisor.storage.log import JobLog
from gradserve_worker.supervisor.storage.result import JobResult
from gradserve_worker.supervisor.storage.states import JobStates
from gradserve_worker.supervisor.storage.transfers import Transfers


class JobFiles:
    def __init__(self, claim: Claim, store: Store) -> None:
        self.transfers = transfers = (
            Transfers(claim, store.bucket, store.blobs) if isinstance(store.bucket, S3) else None
        )
        self.blobs, self.inputs = JobBlobs(claim, store, transfers), JobInputs(claim, store, transfers)
        self.result, self.states = JobResult(claim, store, transfers), JobStates(claim, store, transfers)
        self.log = JobLog(claim, store)

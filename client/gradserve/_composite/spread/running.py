"""Runs the shares side by side. The first to fail cancels the rest."""

from collections.abc import Sequence

from gradserve._composite.spread.merging import Merger
from gradserve._composite.spread.shares import Share, Spread, changes_buffers
from gradserve._request.batches import Sent
from gradserve._request.request import JobRequest
from gradserve._results.base import Result
from gradserve._transport import flows, transfers
from gradserve._transport.api import Api, Flow
from gradserve._transport.progress import job_meter
from gradserve.errors import InvalidData, JobError, RequestError
from gradserve_common.protocol.records import JobReply


def run(api: Api, common: JobRequest, spread: Spread, batches: Sequence[Sent]) -> Flow[Result]:
    try:
        return (yield from _run(api, common, spread, batches))
    except RequestError as refusal:
        if not flows.is_lost(refusal):
            raise
    return (yield from _run(api, common, spread, batches))


def _run(api: Api, common: JobRequest, spread: Spread, batches: Sequence[Sent]) -> Flow[Result]:
    shares, has_uploaded = spread.shares(common, batches, spread.jobs), False
    while True:
        ids: list[str] = []
        try:
            records = yield from flows.canceling_on_failure(api, ids, _run_shares(api, shares, ids))
            break
        except JobError as error:
            if error.code == "blob_missing" and not has_uploaded:  # the storage lost a file, and so perhaps others
                for share in shares:
                    yield from transfers.upload(api, share.request.payloads.values(), share.request.retention)
                has_uploaded = True
                continue
            # A share whose labels are all ignored has no mean, though the whole may. Longer shares take it in.
            if isinstance(error, InvalidData) and error.details.get("loss_weight") == 0 and len(shares) > 1:
                shares = spread.shares(common, batches, len(shares) // 2)
                continue
            _place(error, shares[ids.index(str(error.job_id))])
            raise
    merger = Merger(spread, records)
    for record in records:
        merger.add((yield from flows.result_of(api, record)))
    for record in records:
        yield from flows.release(api, record.id)
    result = merger.result()
    if any(record.progress.done != len(share.batches) for record, share in zip(records[:-1], shares, strict=False)):
        result.warnings.append("A file holds several batches, so random draws differ from those of a single job.")
        result.warning_codes.append("other_draws")
    api.warnings.pass_on(result.record)
    return result


def _run_shares(api: Api, shares: Sequence[Share], ids: list[str]) -> Flow[list[JobReply]]:
    for share in shares:
        ids.append((yield from flows.submit(api, share.request, volatile=True)).id)
    records = yield from _wait_for_all(api, ids)
    if changed := [name for record in records for name in record.values.get("changed_buffers", ())]:
        raise changes_buffers(list(dict.fromkeys(changed)))
    return records


def _wait_for_all(api: Api, ids: Sequence[str]) -> Flow[list[JobReply]]:
    """Raises as soon as any of them has failed."""
    records: dict[str, JobReply] = {}
    with job_meter(shown=api.shows_progress) as meter:
        while waiting := [job_id for job_id in ids if job_id not in records or not records[job_id].ended]:
            for job_id in waiting:
                seconds = flows.WATCHED_SECONDS if job_id == waiting[0] else 0
                record = records[job_id] = yield from flows.glance(api, job_id, seconds, with_result=True)
                if record.error is not None:
                    api.warnings.pass_on(record)
                flows.raise_unless_succeeded(record)
                if not record.ended:
                    api.warnings.pass_on(record)
            meter.follow(list(records.values()))
    return list(records.values())


def _place(error: JobError, share: Share) -> None:
    """A job counts its own batches from 0."""
    if first := share.batches.start:
        error.message += f" (This job had batches {first} to {share.batches.stop - 1}, and counts them from 0.)"
        error.args = (error.message,)
        if isinstance(error.details.get("batch"), int):
            error.details["batch"] += first

"""Whether a slot's device works: a confined convolution and its backward must give the right numbers."""

import asyncio

from gradserve_common.protocol.errors import JobFailure
from gradserve_worker.messages import Confinement, Done, Probe
from gradserve_worker.supervisor.link import Garbled
from gradserve_worker.supervisor.sandbox import Sandbox
from gradserve_worker.supervisor.sandboxes import START_SECONDS, Sandboxes


async def probe(sandboxes: Sandboxes) -> tuple[str | None, Confinement | None]:
    """What is wrong, if anything, and how a sandbox is confined."""
    fault: str | None
    try:
        fault, confinement = await _try(await sandboxes.take(None))
    except JobFailure:
        fault, confinement = "no sandbox starts.", None
    if fault is None:
        return None, confinement
    free = await sandboxes.take_unconfined()
    if free is None:
        return f"{fault} Check that `python -c 'import torch'` works.", confinement
    if (await _try(free))[0] is None:
        return f"{fault} It works unconfined, so confinement denies it something: please report this.", confinement
    return f"{fault} It fails unconfined too.", confinement


async def _try(sandbox: Sandbox) -> tuple[str | None, Confinement | None]:
    try:
        async with asyncio.timeout(START_SECONDS):
            await sandbox.link.send(Probe())
            answer = await sandbox.link.receive()
        assert isinstance(answer, Done)
        return answer.error.message if answer.error else None, answer.confinement
    except (EOFError, TimeoutError, Garbled):
        return f"a trial convolution crashed or hung. {sandbox.output.content().decode(errors='replace')[-2000:]}", None
    finally:
        sandbox.retire()

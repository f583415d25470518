"""Whether a slot works: torch must be as we know it, and a confined convolution must give the right numbers."""

from gradserve_worker.messages import Confinement, Done, Probe
from gradserve_worker.supervisor.machine.installed_torch import TESTED, installed_torch
from gradserve_worker.supervisor.sandboxes.handle import Sandbox
from gradserve_worker.supervisor.sandboxes.link import Garbled
from gradserve_worker.supervisor.sandboxes.patience import patience
from gradserve_worker.supervisor.sandboxes.pool import Sandboxes
from gradserve_worker.supervisor.sandboxes.spares import START_SECONDS


async def self_test(sandboxes: Sandboxes) -> tuple[str | None, Confinement | None]:
    """What is wrong, if anything, and how a sandbox is confined."""
    fault, confinement = await _try(await sandboxes.start_afresh())
    if fault is None:
        return None, confinement
    versions = f"This is torch {installed_torch().version}, and gradserve is tested on {TESTED}."
    free = await sandboxes.start_afresh(confined=False)
    if free is None:
        return f"{fault} The worker's log has the cause. {versions}", confinement
    if (await _try(free))[0] is not None:
        return f"{fault} It fails unconfined too. {versions}", confinement
    # After a boot, the first process to use CUDA makes its device nodes, which a confined one cannot do.
    fault, confinement = await _try(await sandboxes.start_afresh())
    if fault is None:
        return None, confinement
    return f"{fault} It works unconfined, so confinement denies it something: please report this.", confinement


async def _try(sandbox: Sandbox | None) -> tuple[str | None, Confinement | None]:
    if sandbox is None:
        return "no sandbox starts.", None
    try:
        async with patience(START_SECONDS):
            await sandbox.link.send(Probe())
            answer = await sandbox.link.receive()
        assert isinstance(answer, Done)
        return answer.error.message if answer.error else None, answer.confinement
    except (EOFError, TimeoutError, Garbled):
        return f"its trial crashed or hung. {sandbox.output.content().decode(errors='replace')[-2000:]}", None
    finally:
        sandbox.retire()

"""Parameters that no batch gives a gradient, and that no other finding accounts for."""

from collections.abc import Iterable

from torch import nn

from gradserve_common.protocol.text import listed
from gradserve_worker.sandbox.checking.findings import Findings, Layer, Site
from gradserve_worker.sandbox.diagnosis.retracing import definition_of

HINT = (
    "Use it in forward, or freeze it with requires_grad_(False) or leave it out of params if it is meant to be idle. "
    "If it serves only some inputs, send a batch that has them. A comparison or an argmax passes no gradient."
)


def report_unreached(model: nn.Module, unreached: Iterable[str], findings: Findings) -> None:
    """One finding for each outermost layer that is idle as a whole, and for each layer's other idle parameters."""
    idle = dict.fromkeys(name for name in unreached if name not in findings.explained)
    modules = dict(model.named_modules())
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    busy = {owner for name in trained if name not in idle for owner in _owners(name)}
    groups: dict[str, list[str]] = {}
    for name in idle:
        owners = _owners(name)
        groups.setdefault(next((owner for owner in owners if owner and owner not in busy), owners[-1]), []).append(name)
    for owner, names in groups.items():
        callers = [
            modules[owner] for owner in reversed(_owners(names[0])) if owner in modules and (owner in busy or not owner)
        ]
        frames = [frame for caller in callers for frame in definition_of(type(caller).forward, findings.code)]
        site = Site(frames, Layer(owner, type(modules.get(owner)).__name__))
        message = f"No gradient reaches {listed(names)}{{at}}: the loss does not depend on it, on any batch."
        findings.add("unreached_parameter", message, HINT, site, apart=owner, parameters=names)


def _owners(name: str) -> list[str]:
    """The names of the modules around a parameter, from the model inwards."""
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(len(steps))]

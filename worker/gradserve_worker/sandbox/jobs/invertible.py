"""The gradient through an invertible model, whose activations are rebuilt instead of stored."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.requests import InvertibleRequest
from gradserve_layers import Reversible
from gradserve_worker.sandbox.job import Job, Outcome
from gradserve_worker.sandbox.loading.losses import load_loss
from gradserve_worker.sandbox.torch_internals import child_table, forward_hooks, forward_pre_hooks
from gradserve_worker.sandbox.wrapped_gradient import gradient_through


class _Inverted(Reversible):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.inverse(*args, **kwargs)


def run(job: Job[InvertibleRequest]) -> Outcome:
    request, loss = job.request, load_loss(job)
    model = loss["model"]
    own: dict[str, Any] = {"exact": model.exact, "tol": model.tol} if isinstance(model, Reversible) else {}
    options = own | request.model_dump(include={"exact", "tol"}, exclude_none=True)
    layer = (Reversible if request.direction == "forward" else _Inverted)(*_blocks(model, ""), **options)
    outcome = gradient_through(job, loss, layer)
    outcome.values["reconstruction_error"] = outcome.values["reports"]["reversible"]["reconstruction_error"]
    return outcome


def _blocks(module: nn.Module, name: str) -> Iterator[nn.Module]:
    is_chain = type(module).forward in (nn.Sequential.forward, Reversible.forward)
    if is_chain and not forward_hooks(module) and not forward_pre_hooks(module):
        for key, child in child_table(module).items():  # not `children()`, which skips a block that is used twice
            assert child is not None
            yield from _blocks(child, f"{name}.{key}".lstrip("."))
    elif callable(getattr(module, "inverse", None)):
        yield module
    else:
        raise JobFailure(
            "invalid_model",
            f"{f'The block {name}' if name else 'The model'} ({type(module).__name__}) has no method `inverse`.",
            "Send a module with `inverse`, or a Sequential of such with no hooks of its own. To mix in other layers, "
            "put a gradserve_layers.Reversible inside your model, and use the kind `grad`.",
            block=name,
        )

"""The module that `client.remote` gives."""

import copy
import operator
from functools import partial
from typing import Any, Self, SupportsIndex

import torch
from torch import nn

from gradserve._composite.remote import autograd
from gradserve._composite.remote.call import RemoteCall
from gradserve._composite.series import Run
from gradserve._request.arguments import make_request
from gradserve.errors import RequestError
from gradserve_common.wire.torch_internals import ProxyModule

FIELDS = ("device", "dtype", "env", "isolation", "limits", "mode", "seed", "tags")


class Remote(ProxyModule):
    """Runs `model` on a worker. It has the model's own parameters, buffers and layers, under the same names."""

    def __init__(self, run: Run, model: nn.Module, /, **fields: Any) -> None:
        if not isinstance(model, nn.Module):
            raise RequestError(
                f"model: remote needs an nn.Module, whose parameters are here to be trained, not {model!r:.100}. "
                "For a model in files, call client.forward or client.grad."
            )
        if strange := sorted(fields.keys() - FIELDS):
            raise RequestError(
                f"{strange[0]}: remote takes only {', '.join(FIELDS)}. "
                "Compute the loss from its output, and choose parameters with requires_grad_."
            )
        super().__init__(model._model if isinstance(model, Remote) else model)
        self._run, self._fields = run, {name: value for name, value in fields.items() if value is not None}
        seed = self._fields.pop("seed", None)
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
            raise RequestError(f"seed: expected a whole number from 0 to 2**63 - 1, not {seed!r}.")
        self._seeds = None if seed is None else torch.Generator().manual_seed(seed)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(None, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """The model's own methods, such as `inverse`, run on the worker too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Private names are Python's and torch's own questions.
            found = None if name.startswith("_") else getattr(self._model, name, None)
            if not callable(found) or isinstance(found, type):
                raise
        return RemoteMethod(self, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        seed = int(torch.randint(2**63 - 1, (), generator=self._seeds, device="cpu"))
        request_for = partial(make_request, "forward", seed=seed, **self._fields)
        return autograd.run(RemoteCall(self._run, self._model, method, args, kwargs, request_for))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """In a file or in another job it is the model itself, which has the same names and gives the same output."""
        if self.has_own_hooks():
            raise RequestError("A remote module is saved or sent as its model, so put its hooks on the model.")
        return operator.getitem, ([self._model], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    # The rest leaves to the model whatever its class may do in its own way.

    @property
    def training(self) -> bool:
        return self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_model" in vars(self):
            self._model.training = mode

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)


class RemoteMethod:
    def __init__(self, remote: Remote, name: str) -> None:
        self._remote, self._name = remote, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._remote._call(self._name, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Where the remote module becomes its model, this becomes the model's method."""
        return getattr, (self._remote, self._name)

    def __repr__(self) -> str:
        return f"<remote method {type(self._remote._model).__name__}.{self._name}>"

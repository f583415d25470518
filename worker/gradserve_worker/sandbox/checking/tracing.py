"""Watches one forward pass for whatever can make autograd differ from the truth, and takes chosen suspects out.

A cut that is out gives the values that it gave in the first pass, so finite differences see a constant there, as
autograd does. A hook that is out does not run, and a Function has a stand-in.
"""

import inspect
import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradserve_common.wire.torch_internals import pytree, version_of
from gradserve_layers import DEQ, Reversible
from gradserve_worker.locating import Frame, stack_from
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.checking.differences import Noise, magnitude, products
from gradserve_worker.sandbox.checking.findings import Site
from gradserve_worker.sandbox.checking.graphs import Layers, in_graph
from gradserve_worker.sandbox.checking.hooks import Hooks
from gradserve_worker.sandbox.checking.straight_through import StraightThrough
from gradserve_worker.sandbox.checking.subject import floats_in, has_floats
from gradserve_worker.sandbox.torch_internals import IMPLICIT_SAMPLERS, call_past_modes, original_apply, replacing_apply

MAX_CALLS = 8  # kept of each Function, each of another shape; and one for each other setting that it is given
TO_PYTHON = {"item", "tolist", "numpy", "__float__", "__array__"}
COPIES = {"detach", "detach_", "data", "tensor", "new_tensor", "as_tensor", "asarray", "__deepcopy__", "grad"}
LIBRARY = (f"{torch.__path__[0]}/", __file__.rpartition("/")[0])


class Call(NamedTuple):
    function: Any
    arguments: list[Any]
    site: Site


@dataclass
class Cut:
    """One line at which values leave the graph."""

    means: str
    site: Site
    sources: list[Tensor] = field(default_factory=list)


class Border(NamedTuple):
    """What enters or leaves a layer, and the code that ran just before."""

    tensors: list[Tensor]
    module: nn.Module | None
    site: Site


class Trace(TorchFunctionMode):
    def __init__(
        self,
        model: nn.Module,
        code: Mapping[str, Code],
        out: Set[object] = frozenset(),
        first: "Trace | None" = None,
        *,
        copies_borders: bool = False,
    ) -> None:
        super().__init__()
        self._out, self._first, self._copies_borders = {*out, *IMPLICIT_SAMPLERS}, first, copies_borders
        self._layers = Layers(model, self._note_border)
        self._values: dict[object, Any] = {}
        self._counts: Counter[object] = Counter()
        self._depth = 0  # of custom Functions
        self._turned_off = Site()
        self._aliases: list[tuple[object, int, Tensor, int, Tensor]] = []
        self.hooks, self.straight_through = Hooks(model, code, out), StraightThrough()
        self.cuts: dict[object, Cut] = {}
        self.calls: dict[Any, dict[str, Call]] = {}
        self.untried: dict[Any, Site] = {}  # Functions that cannot be called by position
        self.inputs: dict[object, list[Tensor]] = {}  # of each Function
        self.hidden: set[object] = set()  # Functions within our layers, which cannot be taken out
        self.borders: list[Border] = []
        self.forward_borders = 0  # a checkpoint crosses more, going back
        self.writes: dict[int, Site] = {}  # past autograd, by the number of the next border
        self.padding: list[tuple[Tensor, int]] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Surrounds both passes, and `with trace:` the forward one within it."""
        with replacing_apply(self._apply), self._layers.following(), self.hooks.installed():
            yield

    def finish(self) -> None:
        """An alias that was written to, as in `x.data.round_()`, cannot be swapped for a constant."""
        for key, border, alias, version, values in self._aliases:
            if key in self.cuts and version_of(alias) != version and not alias.equal(values):
                self.writes[border] = self.cuts.pop(key).site
        self._aliases.clear()
        self.forward_borders = len(self.borders)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + ("=" if name == "__set__" else "")
        if name == "_set_grad_enabled" and torch.is_grad_enabled() and not args[0]:
            self._turned_off = self._here()
        if name == "register_hook" and "/gradserve_layers/" not in self._line(self._here()).path:
            return func(args[0], self.hooks.seen((*args[1:], *kwargs.values())[0], self._here()))
        if name in ("embedding", "embedding_bag") and kwargs.get("padding_idx") is not None:
            self.padding.append((args[1], kwargs["padding_idx"]))
        if name == "gumbel_softmax":  # with hard=True, it holds a straight-through estimator
            with self:
                return call_past_modes(func, types, args, kwargs)
        sources = [tensor for tensor in floats_in((args, kwargs)) if tensor.requires_grad]
        result = func(*args, **kwargs)
        if self._is_hidden:
            return result
        self.straight_through.follow(name, args, result)
        if not sources:
            return result
        if func in IMPLICIT_SAMPLERS and torch.is_grad_enabled():
            return self._stand_in(func, sources, result)
        is_off = not torch.is_grad_enabled()
        if name == "data=" or (is_off and name != "grad" and result is sources[0] and name.endswith("_")):
            self.writes[len(self.borders)] = self._here()
        elif name in TO_PYTHON or (
            (is_off or name in COPIES) and any(not tensor.requires_grad for tensor in floats_in(result))
        ):
            return self._cut(name, is_off, sources, result)
        return result

    @property
    def _is_hidden(self) -> bool:
        """In code whose derivative does not come from the operations that it runs."""
        return self._depth > 0 or any(isinstance(layer, DEQ | Reversible) for layer, _ in self._layers.running)

    def _cut(self, name: str, is_off: bool, sources: list[Tensor], result: Any) -> Any:
        in_region = is_off and bool(self._turned_off.frames) and not torch.is_inference_mode_enabled()
        site = self._turned_off if in_region else self._here()
        key = self._line(site)
        if "/gradserve_layers/" in key.path or "/gradserve_curvature/_loss/" in key.path:
            return result
        self.cuts.setdefault(key, Cut("no_grad" if is_off else name, site)).sources += map(in_graph, sources)
        if self._first is None and name in ("detach", "data"):
            self._aliases.append((key, len(self.borders), result, version_of(result), result.clone()))
            self.straight_through.start(key, sources[0], result)
        return self._held(key, result)

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        apply = original_apply(function)
        sources = [tensor for tensor in floats_in(args) if tensor.requires_grad]
        if function is CheckpointFunction:  # the same derivative, with its layers in sight
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(sources)):
                return args[0](*args[2:])
        is_users = not function.__module__.startswith(("torch.", "gradserve_layers.", "gradserve_curvature."))
        is_tried = is_users and torch.is_grad_enabled()
        if self._is_hidden:
            self.hidden.add(function)
        self._depth += 1
        try:
            if is_tried and self._first is None:
                self._note_call(function, args, kwargs)
            result = apply(*args, **kwargs)
        finally:
            self._depth -= 1
        if is_tried and not self._is_hidden:
            self.inputs.setdefault(function, []).extend(sources)
        if not torch.is_grad_enabled() or function not in self._out or function in self.hidden:
            return result
        self._depth += 1
        try:
            return self._stand_in(function, sources, result)
        finally:
            self._depth -= 1

    def _stand_in(self, function: Any, sources: list[Tensor], result: Any) -> Any:
        """A random linear map through the Function's first result, so that faults before and after it still show."""
        noise = Noise(0)
        sizes = [magnitude(source) * math.sqrt(source.numel() or 1) for source in sources]
        sums = [products(noise.like(source), source).sum() for source in sources]
        result, sizes, starts = self._held(function, (result, sizes, sums))
        change = sum((total - start.detach()) / size for total, start, size in zip(sums, starts, sizes, strict=True))
        return pytree.tree_map(
            lambda leaf: leaf.detach() + noise.direction(leaf) * change if has_floats(leaf) else leaf, result
        )

    def _held(self, key: object, result: Any) -> Any:
        if key not in self._out:
            return result
        self._counts[key] += 1
        turn = key, self._counts[key]
        if self._first is None:
            self._values[turn] = _copied(result)
            return result
        return _copied(self._first._values.get(turn, result))

    def _note_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs:  # which torch allows only where forward takes no context
            bound = inspect.signature(function.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                self.untried.setdefault(function, self._here())
                return
            args = bound.args
        calls = self.calls.setdefault(function, {})
        setting = str(
            [arg.requires_grad if isinstance(arg, Tensor) else isinstance(arg, bool | str) and arg for arg in args]
        )
        sizes = [arg.shape if isinstance(arg, Tensor) else isinstance(arg, int | float) and arg for arg in args]
        is_wanted = len(calls) < MAX_CALLS or not any(form.startswith(setting) for form in calls)
        if is_wanted and (form := f"{setting}{sizes}") not in calls:
            calls[form] = Call(function, list(map(_kept, args)), self._here())

    def _note_border(self, crossing: Any) -> None:
        running = self._layers.running
        inside = any(isinstance(layer, DEQ | Reversible) for layer, _ in running[:-1])
        if torch.is_grad_enabled() and not self._depth and not inside:
            module = running[-1][0] if running else None
            copies = [tensor.clone() for tensor in floats_in(crossing)] if self._copies_borders else []
            self.borders.append(Border(copies, module, self._here()))

    def _here(self) -> Site:
        return Site(stack_from(sys._getframe(1)), self._layers.current)

    @staticmethod
    def _line(site: Site) -> Frame:
        """The innermost that is neither torch's nor the check's."""
        return next(frame for frame in site.frames if not frame.path.startswith(LIBRARY))


def _copied(result: Any) -> Any:
    def copy(item: Any) -> Any:
        return item.detach().clone() if isinstance(item, Tensor) else item.copy() if hasattr(item, "copy") else item

    return pytree.tree_map(copy, result)


def _kept(argument: Any) -> Any:
    """A parameter stays itself: a Function may also reach it through its module."""
    if not isinstance(argument, Tensor) or isinstance(argument, nn.Parameter):
        return argument
    return argument.detach().clone().requires_grad_(argument.requires_grad)

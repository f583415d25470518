"""Tries each of torch's private names that we use, as a worker starts. Any release may change one without notice.

A trial is given one entry of a package's `torch_internals`, and says whether it still does what its callers count on.
"""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode

from gradserve_common.wire import torch_internals as of_wire
from gradserve_curvature import _torch_internals as of_curvature
from gradserve_layers import _torch_internals as of_layers
from gradserve_worker.sandbox import torch_internals as of_sandbox

INTERNALS = of_wire, of_curvature, of_layers, of_sandbox


def changed_internals() -> list[str]:
    return sorted(
        {
            name
            for module in INTERNALS
            for name, entry in vars(module).items()
            if name in TRIALS and not _holds(TRIALS[name], entry)
        }
    )


def _holds(trial: Callable[[Any], object], entry: object) -> bool:
    try:
        return bool(trial(entry))
    except Exception:
        return False


def _leaf() -> Tensor:
    return torch.ones(2, requires_grad=True)


class _Calls(torch.autograd.Function):
    """Hands what `look` sees in its forward to a list."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, look: Callable[[], object], seen: list[object]) -> Tensor:
        seen.append(look())
        return x.clone()


def _of_custom_node(look: Callable[[Any], object]) -> object:
    output = _Calls.apply(_leaf(), int, [])  # type: ignore[no-untyped-call]
    return look(output.grad_fn)


def _in_forward(look: Callable[[], object]) -> object:
    seen: list[object] = []
    _Calls.apply(_leaf(), look, seen)  # type: ignore[no-untyped-call]
    return seen[0]


def _in_backward(look: Callable[[Any], object]) -> object:
    """What `look` gives while the node that it is handed runs."""
    seen, y = [], _leaf().sum()
    node: Any = y.grad_fn
    node.register_prehook(lambda _: seen.append(look(node)))
    y.backward()
    return seen[0]


def _in_vmap(look: Callable[[], object]) -> object:
    seen = []

    def function(x: Tensor) -> Tensor:
        seen.append(look())
        return x

    torch.func.vmap(function)(torch.ones(1))
    return seen[0]


def _is_live_table(add: Callable[[nn.Module], object]) -> Callable[[Any], bool]:
    def trial(table_of: Any) -> bool:
        module = nn.Module()
        table = table_of(module)
        add(module)
        return len(table) == 1

    return trial


def _holds_new_hook(register: Callable[..., object]) -> Callable[[Any], bool]:
    def trial(table_of: Any) -> bool:
        x = _leaf()
        register(x, print)
        return list(table_of(x).values()) == [print]

    return trial


def _is_base_of(*classes: type) -> Callable[[Any], bool]:
    return lambda base: all(issubclass(cls, base) for cls in classes) and not issubclass(nn.Linear, base)


def _is_what_parametrizes(parametrize: Callable[[nn.Module], nn.Module]) -> Callable[[Any], bool]:
    return lambda cls: any(isinstance(part, cls) for part in parametrize(nn.Linear(2, 2)).modules())


def _backward_hook_tables(tables_of: Any) -> bool:
    module = nn.Module()
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(print)
    return list(map(len, tables_of(module))) == [1, 1]


def _swaps_parametrization_cache(swap: Any) -> bool:
    module = parametrizations.weight_norm(nn.Linear(1, 1))
    old = swap((1, {}))
    try:
        weight = module.weight
    finally:
        _, cache = swap(old)
    return [id(value) for value in cache.values()] == [id(weight)] and module.weight is not weight


def _proxy_module(proxy_of: Any) -> bool:
    model = nn.BatchNorm1d(1)
    proxy = proxy_of(model).double()
    nn.ModuleList([proxy]).load_state_dict({"0.running_var": torch.zeros(1)}, strict=False)
    variance: Any = model.running_var
    return variance.dtype == torch.float64 and variance.item() == 0 and not proxy.has_own_hooks()


def _version_of(version_of: Any) -> bool:
    x = torch.ones(2)
    before = version_of(x)
    x[:1].add_(1)
    return bool(version_of(x) > before)


def _numbers_count_nodes(_: object) -> bool:
    for module in (of_layers, of_sandbox):
        before, node = module.nodes_recorded(), _leaf().sin().grad_fn
        if (module.number_of(node), module.nodes_recorded()) != (before, before + 1):
            return False
    return True


def _group_named(find: Any) -> bool:
    """A sandbox can make no group, so all that can be tried is that none is found."""
    try:
        return not torch.distributed.is_available() or find("absent") is None
    except RuntimeError:
        return True


def _saved_tensor_hooks(top: Any) -> bool:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        inside = top()
    return bool(inside != top())


def _in_forward_mode(is_on: Any) -> bool:
    with forward_ad.dual_level():
        inside = is_on()
    return inside and not is_on()


def _packed_fields(_: object) -> bool:
    x = _leaf()
    node: Any = x.sin().grad_fn
    (saved,) = (getattr(node, field) for field in of_curvature.packed_fields(node))
    packed: Any = saved
    return isinstance(saved, of_curvature.SavedTensor) and packed.unpack_hook is None and packed.data.equal(x)


def _after_running_pass(after: Any) -> bool:
    order: list[str] = []

    def queue(_: object) -> None:
        after(lambda: order.append("after"))
        order.append("during")

    _in_backward(queue)
    return order == ["during", "after"]


def _pass_accumulates(accumulates: Any) -> bool:
    x, seen = _leaf(), []
    y = x.sum()
    y.register_hook(lambda _: seen.append(accumulates()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    return seen == [False, True]


def _asserts(check: Any) -> bool:
    check(torch.tensor(True), "sound")
    try:
        check(torch.tensor(False), "unsound")
    except RuntimeError as error:
        return "unsound" in str(error)
    return False


def _hook_present_value(hook: Any) -> bool:
    x = _leaf()
    y = x * 1
    hook(y, lambda gradient: 3 * gradient)
    return torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 3]


def _outside_func_transforms(outside: Any) -> bool:
    def look() -> bool:
        with outside():
            return not of_layers.in_func_transform()

    return bool(_in_vmap(look))


class _Tagged(Tensor):
    pass


def _without_subclasses(without: Any) -> bool:
    tagged = torch.ones(1).as_subclass(_Tagged)
    with without():
        return type(tagged + 1) is Tensor


def _dispatch_mode(base: Any) -> bool:
    class Answers(base):  # type: ignore[misc]
        def __torch_dispatch__(self, *_: object, **__: object) -> Tensor:
            return answer

    answer = torch.zeros(1)
    with Answers():
        return answer.cos() is answer


def _active_modes(modes: Any) -> bool:
    before = modes()
    with TorchFunctionMode() as mode:
        return bool(modes() == [*before, mode])


def _hidden_settings(read: Any) -> bool:
    before = read()
    with nn.modules.module.register_module_forward_hook(print):
        hooked = read()
    with torch.autocast("cpu"):
        cast = read()
    return bool(hooked != before != cast and read() == before)


def _loads_from_memory(_: object) -> bool:
    stream = io.BytesIO()
    torch.save(torch.arange(3), stream)
    whole = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8).untyped_storage()
    stream.seek(0)
    return bool(of_sandbox.load_from_memory(of_sandbox.archive_reader(stream), whole, pickle).tolist() == [0, 1, 2])


def _wraps_engine(_: object) -> bool:
    calls: list[None] = []
    original = getattr(torch.autograd.graph, of_sandbox.ENGINE_ENTRY)

    def counted(*args: Any, **kwargs: Any) -> Any:
        calls.append(None)
        return original(*args, **kwargs)

    of_sandbox.wrap_engine(lambda _: counted)
    try:
        x = _leaf()
        torch.autograd.grad(x.sum(), x)
        x.sum().backward()
    finally:
        of_sandbox.wrap_engine(lambda _: original)
    return len(calls) == 2


def _is_looked_up_by(use: Callable[[], object]) -> Callable[[Any], bool]:
    def trial(entry: Any) -> bool:
        calls: list[None] = []
        owner, name = entry
        original = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            calls.append(None)
            return original(*args, **kwargs)

        setattr(owner, name, counted)
        try:
            use()
        finally:
            setattr(owner, name, original)
        return len(calls) == 1

    return trial


def _is_one_of_many(is_batched: Any) -> bool:
    x, seen = _leaf(), []
    y = x.sin()
    y.register_hook(lambda gradient: seen.append(is_batched(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    return seen == [True] and not is_batched(x)


def _hidden_operators(table: Any) -> bool:
    names = [name.partition(".") for names in table.values() for name in names]
    return all(hasattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in names)


def _below_autograd(below: Any) -> bool:
    x = _leaf()
    with below():
        return not x.sin().requires_grad


def _unregisters(unregister: Any) -> bool:
    library = torch.library.Library("aten", "IMPL")
    library.impl("sinc", torch.cos, "AutogradCPU")
    replaced = torch.ones(1).sinc()
    unregister(library)
    return bool(replaced > 0.5 > torch.ones(1).sinc())


def _replaces_apply(_: object) -> bool:
    of_sandbox.make_apply_replaceable()
    bound: Any = _Calls.apply
    with of_sandbox.replacing_apply(lambda function, *args: 2 * of_sandbox.original_apply(function)(*args)):
        return bool(bound(_leaf(), int, []).tolist() == [2, 2])


def _call_past_modes(call: Any) -> bool:
    seen = []

    class Looks(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func.__name__)
            if func is not F.gumbel_softmax:
                return func(*args, **kwargs or {})
            with self:
                return call(func, types, args, kwargs)

    with Looks():
        F.gumbel_softmax(torch.ones(2), hard=True)
    return "detach" in seen


def _pass_locals(_: object) -> bool:
    value = object()
    references = sys.getrefcount(value)
    of_sandbox.set_pass_local("gradserve_trial", value)
    is_found = _in_backward(lambda _: of_sandbox.pass_local("gradserve_trial") is value)
    of_sandbox.set_pass_local("gradserve_trial", ())
    return bool(is_found) and sys.getrefcount(value) == references and of_sandbox.pass_local("gradserve_unset") is None


TRIALS: dict[str, Callable[[Any], object]] = {
    # Modules
    "parameter_table": _is_live_table(lambda module: module.register_parameter("p", nn.Parameter(torch.ones(1)))),
    "buffer_table": _is_live_table(lambda module: module.register_buffer("b", torch.ones(1))),
    "child_table": _is_live_table(lambda module: module.add_module("m", nn.Module())),
    "forward_hooks": _is_live_table(lambda module: module.register_forward_hook(print)),
    "forward_pre_hooks": _is_live_table(lambda module: module.register_forward_pre_hook(print)),
    "backward_hook_tables": _backward_hook_tables,
    "weight_loaders": lambda loaders: all(map(callable, loaders(nn.BatchNorm1d(1)))),
    "swap_parametrization_cache": _swaps_parametrization_cache,
    "ProxyModule": _proxy_module,
    "AnyBatchNorm": _is_base_of(nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm),
    "AnyRunningNorm": _is_base_of(nn.BatchNorm2d, nn.InstanceNorm2d),
    "AnyDropout": _is_base_of(nn.Dropout, nn.Dropout2d, nn.AlphaDropout),
    "SpectralNormParametrization": _is_what_parametrizes(parametrizations.spectral_norm),
    # Tensors
    "version_of": _version_of,
    "base_of": lambda base_of: base_of((x := torch.ones(2))[:1]) is x and base_of(x) is None,
    "is_view": lambda is_view: is_view((x := torch.ones(2))[:1]) and not is_view(x),
    "is_zeros_shorthand": lambda is_shorthand: is_shorthand(torch.zeros(1)) is False,
    "has_storage": lambda has: has(torch.ones(1)) and not has(torch.ones(1).to_sparse()),
    "storage_id": lambda id_of: id_of((x := torch.ones(2))[1:]) == id_of(x) != id_of(x.clone()),
    "can_take_data_of": lambda can: can(x := torch.ones(1), x.double()) and not can(x, x.to_sparse()),
    "hook_table": _holds_new_hook(Tensor.register_hook),
    "accumulation_hook_table": _holds_new_hook(Tensor.register_post_accumulate_grad_hook),
    "hook_present_value": _hook_present_value,
    "wrap_as": lambda wrap_as: type(made := wrap_as(_Tagged, torch.ones(1), True)) is _Tagged and made.requires_grad,
    "without_subclasses": _without_subclasses,
    "pytree": lambda pytree: pytree.tree_leaves(pytree.tree_map_only(int, str, {"a": (1, [2.0])})) == ["1", 2.0],
    # Operators
    "assert_in_graph": _asserts,
    "norm_of_each": lambda norms: norms([torch.tensor([3.0, 4.0])])[0] == 5,
    "masked_softmax": lambda softmax: softmax(torch.tensor([[0.0], [-torch.inf]]), 1).tolist() == [[1], [0]],
    "softmax_backward": lambda back: back(torch.eye(2)[0], torch.ones(2) / 2, 0, torch.float32)[0] == 0.25,
    "schema_of": lambda schema_of: schema_of(torch.ops.aten.add_.Tensor).arguments[0].alias_info.is_write,
    "OPERATOR_CLASSES": lambda classes: (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)) == classes,
    "CustomOperator": lambda cls: isinstance(cls, type),
    "IMPLICIT_SAMPLERS": lambda samplers: all(map(callable, samplers)),
    "HIDDEN_OPERATORS": _hidden_operators,
    "below_autograd": _below_autograd,
    "unregister": _unregisters,
    "DispatchMode": _dispatch_mode,
    "call_past_modes": _call_past_modes,
    # The graph
    "function_of": lambda function_of: _of_custom_node(function_of) is _Calls,
    "node_class_of": lambda class_of: _of_custom_node(type) is class_of(_Calls),
    "incoming_gradients": lambda incoming: _of_custom_node(lambda node: list(incoming(node)[0].shape)) == [2],
    **dict.fromkeys(("number_of", "nodes_recorded"), _numbers_count_nodes),
    **dict.fromkeys(("packed_fields", "SavedTensor"), _packed_fields),
    **dict.fromkeys(("make_apply_replaceable", "replacing_apply", "original_apply"), _replaces_apply),
    # The engine
    "running_pass": lambda running: running() == -1 != _in_backward(lambda _: running()),
    "running_node": lambda running: running() is None and _in_backward(lambda node: running() is node),
    "will_run": lambda will_run: _in_backward(lambda node: will_run(node.next_functions[0][0])),
    "pass_accumulates": _pass_accumulates,
    "after_running_pass": _after_running_pass,
    **dict.fromkeys(("wrap_engine", "ENGINE_ENTRY"), _wraps_engine),
    "BACKWARD_ENTRY": _is_looked_up_by(lambda: _leaf().sum().backward()),
    "TRANSFORM_ENTRY": _is_looked_up_by(lambda: torch.func.vjp(torch.sin, torch.ones(1))),
    **dict.fromkeys(("pass_local", "set_pass_local"), _pass_locals),
    # Modes and settings
    "in_func_transform": lambda is_on: _in_vmap(is_on) and not is_on(),
    "is_one_of_many": _is_one_of_many,
    "outside_func_transforms": _outside_func_transforms,
    "in_forward_mode": _in_forward_mode,
    "in_custom_forward": lambda is_in: _in_forward(is_in) and not is_in(),
    "saved_tensor_hooks": _saved_tensor_hooks,
    "group_named": _group_named,
    "active_modes": _active_modes,
    "hidden_settings": _hidden_settings,
    # Saved files
    "REBUILDERS": lambda names: torch.ones(1).__reduce_ex__(2)[0].__name__ in names,
    **dict.fromkeys(("archive_reader", "load_from_memory"), _loads_from_memory),
}

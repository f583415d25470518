"""From the arguments of a call to a `JobRequest`. Each is read as the role of its field says."""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from inspect import Parameter, Signature
from typing import Any

from gradserve._request.batches import Sent, batches, one_batch
from gradserve._request.checkpoints import checkpoints_in
from gradserve._request.code import code_and_name
from gradserve._request.files import Files
from gradserve._request.inputs import Source
from gradserve._request.models import describe_checkpoint, describe_model, parameter_patterns
from gradserve._request.optimizers import adam_denominators, is_optimizer
from gradserve._request.plain import as_json
from gradserve._request.request import JobRequest
from gradserve._request.stored import are_results, batches_in_results, is_result, tensors_in_result, whole_result
from gradserve._request.surroundings import variables
from gradserve.errors import RequestError
from gradserve_common.batches.reading import Use, is_array
from gradserve_common.protocol.registry import KINDS, forms_of
from gradserve_common.protocol.roles import Role

TORCH_LOSSES = {
    "cross_entropy": "cross_entropy",
    "nll_loss": "nll",
    "mse_loss": "mse",
    "l1_loss": "l1",
    "binary_cross_entropy_with_logits": "bce_with_logits",
}


def by_name(kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a kind's method, each under its field's name."""
    # The service may be newer than we are. If it is not, it says which kinds there are.
    if kind not in KINDS or (not args and "data" in kwargs):
        return dict(zip(("model", "data"), args, strict=False)) | kwargs
    positional = _signature(kind).bind(*args, **kwargs).arguments
    others: dict[str, Any] = positional.pop("fields", {})
    if KINDS[kind].batch_entries:
        return {"data": {name: entry for name, entry in positional.items() if entry is not None}} | others
    return positional | others


@cache
def _signature(kind: str) -> Signature:
    defaults = dict.fromkeys(KINDS[kind].optional_entries)
    positional = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(name, Parameter.empty))
        for name in KINDS[kind].positional
    ]
    return Signature([*positional, Parameter("fields", Parameter.VAR_KEYWORD)])


def make_request(kind: str, /, **arguments: Any) -> JobRequest:
    """An argument that is None is left out."""
    if "kind" in arguments:
        raise RequestError(f"kind: this is already a {kind} job. Leave the field out.")
    given = {name: value for name, value in arguments.items() if value is not None}
    if "model" in given:
        given |= variables(given)
    if "params" in given:
        given["params"] = parameter_patterns(given.get("model"), given["params"])
    if is_optimizer(given.get("preconditioner")):
        given["preconditioner"] = adam_denominators(given["preconditioner"], given.get("model"))
    return _Reader(kind, given).request()


def batches_for(kind: str, arguments: Mapping[str, Any], field: str = "data") -> Iterator[Sent]:
    """As this job reads them."""
    always_ordered = kind in KINDS and KINDS[kind].row_for_each_sample
    ordered = always_ordered or bool(arguments.get("per_sample")) or arguments.get("wrt") in ("input", "both")
    use = Use.INPUT if kind in KINDS and field in KINDS[kind].without_targets else _use(kind, arguments)
    return batches(arguments[field], use, ordered=ordered, field=field)


class _Reader:
    def __init__(self, kind: str, arguments: Mapping[str, Any]) -> None:
        self._kind, self._arguments, self._forms = kind, arguments, forms_of(kind)
        self._files = Files()
        self._sources = [value for value in arguments.values() if isinstance(value, Source)]
        self._packed_functions: dict[str, object] = {}

    def request(self) -> JobRequest:
        """Functions come first, since they may travel with the model, and a loader, which is slow, comes last."""
        places = {Role.FUNCTION: 0, Role.MODEL: 1, Role.BATCH: 3}
        names = sorted(self._arguments, key=lambda name: places.get(self._role(name), 2))
        content = {name: self._field(name, self._arguments[name]) for name in names}
        return JobRequest(self._kind, content, self._files.payloads, self._files.model_tensors)

    def _role(self, name: str) -> Role:
        return self._forms[name].role if name in self._forms else Role.PLAIN

    def _field(self, name: str, value: Any) -> Any:
        files, is_list = self._files, name in self._forms and self._forms[name].is_list
        if name in self._forms and isinstance(value, str) and value in self._forms[name].choices:
            return value
        match self._role(name):
            case Role.MODEL:
                return describe_model(files, value, self._packed_functions, self._sources)
            case Role.FUNCTION:
                return self._function(name, value)
            case Role.DIRECTIONS:
                return self._directions(name, value)
            case Role.CHECKPOINTS:
                is_folder_alone = (
                    isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str | os.PathLike)
                )
                found = checkpoints_in(value[0] if is_folder_alone else value, name)
                return [describe_checkpoint(files, checkpoint) for _, checkpoint in found]
            case Role.STORED:
                return [whole_result(entry, name) for entry in value] if is_list else whole_result(value, name)
            case Role.BATCH if is_list and are_results(value):
                return batches_in_results(value, name)
            case Role.BATCH | Role.SHARDS | Role.TENSORS if not is_list and is_result(value):
                return tensors_in_result(value)
            case Role.BATCH if is_list:
                return [files.add(*batch) for batch in batches_for(self._kind, self._arguments, name)]
            case Role.BATCH:
                return files.add(*one_batch(value, _use(self._kind, self._arguments), name))
            case Role.SHARDS | Role.TENSORS as role:
                add = files.shards if role is Role.SHARDS else files.tensors
                if not is_list:
                    return add(value, name)
                return [tensors_in_result(entry) if is_result(entry) else add(entry, name) for entry in value]
        return as_json([value] if is_list and isinstance(value, str) else value, name)

    def _directions(self, field: str, value: Any) -> Any:
        """A list of bare tensors stays together: only the worker can tell one vector from several flat ones."""
        if isinstance(value, list | tuple) and not any(map(is_array, value)):
            return [self._directions(field, vector) for vector in value]
        if is_result(value):
            return tensors_in_result(value)
        if isinstance(value, str) and not os.path.lexists(os.path.expanduser(value)):  # noqa: PTH111
            raise RequestError(f"{field}: {value!r:.80} is no file. Give 'random', 'eigen', or one or two vectors.")
        return self._files.shards(value, field)

    def _function(self, field: str, function: Any) -> Any:
        if isinstance(function, Source):
            if function.args or function.kwargs or function.checkpoint or function.checkpoint_key:
                raise RequestError(
                    f"{field}: a Source's args, kwargs and checkpoint apply to a model, and would be ignored here. "
                    "Bind the function's arguments in its file, and name the result."
                )
            code, name_in_code = code_and_name(function, self._sources)
            return {"source": self._files.add(code), "name": name_in_code}
        if (name := _torch_loss_name(function)) in self._forms[field].choices:
            return name
        if callable(function):
            self._packed_functions[field] = function
            return {"name": field}
        if hasattr(function, "backward"):
            raise RequestError(
                f"{field}: this is a tensor that has already been computed. The worker runs the model itself, so "
                'give what computes it: loss="cross_entropy", a loss(output, target) or an objective(model, batch).'
            )
        return as_json(function, field)


def _use(kind: str, arguments: Mapping[str, Any]) -> Use:
    loss, objective = arguments.get("loss"), arguments.get("objective")
    needs_loss = kind not in KINDS or KINDS[kind].needs_loss
    lacks_loss = needs_loss and loss is None and objective is None  # which the service has words for
    return Use.TARGET if lacks_loss else Use.of(loss, objective)


def _torch_loss_name(function: object) -> str | None:
    if getattr(function, "__module__", None) != "torch.nn.functional":
        return None
    return TORCH_LOSSES.get(getattr(function, "__name__", ""))

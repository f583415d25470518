"""An optimizer in place of a preconditioner."""

from typing import Any

from gradserve.errors import RequestError


def is_optimizer(value: Any) -> bool:
    """Or its state dict."""
    return hasattr(value, "param_groups") or (isinstance(value, dict) and "param_groups" in value)


def adam_denominators(optimizer: Any, model: Any) -> dict[str, Any]:
    """√(v / (1 − β₂ᵗ)) + ε by name, which is what Adam divides its step by."""
    if isinstance(optimizer, dict):
        raise RequestError("preconditioner: a state dict does not name its parameters. Give the optimizer itself.")
    if not hasattr(model, "named_parameters"):
        raise RequestError(
            "preconditioner: an optimizer goes only with the nn.Module that it trains. Give tensors by name."
        )
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    own = [(group, weight) for group in optimizer.param_groups for weight in group["params"] if id(weight) in names]
    if not own:
        raise RequestError(
            "preconditioner: this optimizer trains none of the model's parameters. Give the model's own."
        )
    stepped = [(group, weight, optimizer.state[weight]) for group, weight in own if optimizer.state.get(weight)]
    if not all("betas" in group for group, _ in own) or not all("exp_avg_sq" in state for *_, state in stepped):
        raise RequestError(
            f"preconditioner: {type(optimizer).__name__} keeps no second moments as Adam does. "
            "Give an Adam or AdamW optimizer, or positive tensors by name."
        )
    if not stepped:
        raise RequestError("preconditioner: the optimizer has taken no step, so it has no second moments yet.")
    return {names[id(weight)]: _denominator(group, state) for group, weight, state in stepped}


def _denominator(group: dict[str, Any], state: dict[str, Any]) -> Any:
    import torch

    moments = state["max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq"].detach()
    parts = torch.view_as_real(moments) if moments.is_complex() else moments
    correction = 1 - float(group["betas"][1]) ** float(state["step"])
    denominator = (parts.to(torch.promote_types(parts.dtype, torch.float32)) / correction).sqrt() + group["eps"]
    return torch.view_as_complex(denominator) if moments.is_complex() else denominator

"""Why a tap has no right answer."""

from gradserve_layers._errors import InputError


def changed_view_error(name: str) -> InputError:
    return InputError(
        f"Tap {name!r} watches a view whose memory was then changed in place, in a way that hides its gradient.",
        "Make the change out of place, or watch a clone of the view and go on with that clone.",
        tap=name,
    )


def dropped_call_error(name: str) -> InputError:
    return InputError(
        f"Tap {name!r} has a hook and gets no gradient, but was watched too many calls ago to be given one.",
        "Give each watch a name of its own, or call clear() after forward passes that are no part of the step.",
        tap=name,
    )


def hook_in_parts_error(name: str) -> InputError:
    return InputError(
        f"Tap {name!r} has a hook, but its gradient comes in parts, from a backward pass within the backward pass. "
        "A reentrant checkpoint runs one, and so does a DEQ with create_graph=True or a Jacobian penalty.",
        "Give the checkpoint use_reentrant=False, or watch a tensor outside the DEQ's cell. A tap with no hook works.",
        tap=name,
    )


def replaced_in_a_solve_error(name: str) -> InputError:
    return InputError(
        f"Tap {name!r} replaces a gradient inside a DEQ's cell, which the DEQ has already solved for.",
        "Replace the gradient at the DEQ's input or output. Inside the cell a tap can only read.",
        tap=name,
    )


def unknown_pass_error(name: str, node: str) -> InputError:
    return InputError(
        f"Tap {name!r} gets something from a torch.autograd.grad inside {node}, which need not be a part of the "
        "loss's gradient.",
        "Watch that Function's input or output, and pass it each watched tensor that it reads as an argument.",
        tap=name,
    )


def missed_pass_error(name: str) -> InputError:
    return InputError(
        f"Tap {name!r} is inside a DEQ's cell and depends only on the state. With create_graph=True the DEQ computes "
        "no gradient there.",
        "Watch a tensor that depends on the cell's parameters or on `x` too, or leave create_graph off.",
        tap=name,
    )


def revived_error(name: str) -> InputError:
    return InputError(
        f"An earlier watch of tap {name!r} looked abandoned, but a backward pass within the backward pass, such as a "
        "reentrant checkpoint's, has reached it.",
        "Give each watch a name of its own, or give the checkpoint use_reentrant=False.",
        tap=name,
    )


def transform_error(what: str, transform: str, name: str | None = None) -> InputError:
    return InputError(
        f"Taps cannot {what} under {transform}.",
        f"Watch and attach outside {transform}, and differentiate with backward() or torch.autograd.grad.",
        tap=name,
    )

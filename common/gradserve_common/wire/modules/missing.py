"""Libraries that the sender has and the worker lacks."""

from typing import NoReturn

from gradserve_common.protocol.errors import JobFailure


def missing_library(error: ModuleNotFoundError) -> JobFailure:
    return JobFailure(
        "invalid_model",
        f"The model needs the module {error.name}, which the worker does not have.",
        "If it is a library, install it where the worker runs. If it is your own, send it with the model's source.",
        module=error.name,
    )


class Missing:
    """Stands for such a library, or a name from it, and fails when used: a `plot` method need not stop a job."""

    def __init__(self, error: ModuleNotFoundError) -> None:
        self._error = error

    def _fail(self, *args: object, **kwargs: object) -> NoReturn:
        raise missing_library(self._error)

    __getattr__ = __call__ = __getitem__ = __instancecheck__ = __subclasscheck__ = _fail

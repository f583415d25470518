"""Stops a backward pass that starts itself again without end.

Python's recursion limit does not: the engine moves to a new thread every 60 levels, until memory runs out.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from gradserve_common.protocol.errors import JobFailure
from gradserve_curvature import is_out_of_memory
from gradserve_worker.locating import Place
from gradserve_worker.messages import Code
from gradserve_worker.sandbox.guards.misuse import Misuse
from gradserve_worker.sandbox.torch_internals import function_of, pass_local, running_node, set_pass_local, wrap_engine

MAX_REENTRIES = 8  # of one node. A hook that removes or disarms itself has one.
MAX_DEPTH = 200  # of any nodes, for a backward that builds a new node at each level
SUSPECT_REENTRIES = 3  # from here on, running out of memory or of stack is put down to the recursion
KEY = "gradserve_enclosing_nodes"

DEQ_HINT = "For the gradient through a fixed point, use gradserve_layers.DEQ or kind deq, which need no hook."
HOOK_HINT = (
    "A hook that calls autograd.grad or backward on its own tensor runs again: remove the hook before that call. "
    + DEQ_HINT
)
FUNCTION_HINT = (
    "A backward that calls autograd.grad on its Function's own output runs again: write the derivative out, or "
    "drop the Function and let autograd do it. For linear interpolation, use gradserve_layers.interp1d or kind "
    "interp1d. " + DEQ_HINT
)


class BackwardRecursion(Misuse):
    def __init__(self, node: Any, depth: int) -> None:
        function = function_of(node)
        self.node: str = node.name()
        self.function: str | None = function and function.__name__
        self.depth = depth
        super().__init__(f"The backward pass re-entered itself at {self.node}.")

    def describe(self, raised: Place, code: Mapping[str, Code]) -> tuple[JobFailure, Place]:
        culprit = f"the backward of {self.function}, or a hook on it," if self.function else f"a hook on {self.node}"
        message = (
            f"The backward pass re-enters itself{raised.phrase}: {culprit} starts a pass that runs it again. "
            f"It was stopped {self.depth} passes deep."
        )
        hint = FUNCTION_HINT if self.function else HOOK_HINT
        return JobFailure("backward_recursion", message, hint, node=self.node, depth=self.depth), raised


class RecursionGuard:
    def __init__(self, found: list[Misuse]) -> None:
        self._found = found

    def install(self) -> None:
        wrap_engine(self._guarding)

    def _guarding(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            node = running_node()
            return run(*args, **kwargs) if node is None else self._nested(node, lambda: run(*args, **kwargs))

        return guarded

    def _nested(self, node: Any, run: Callable[[], Any]) -> Any:
        if self._found:  # a solver that catches the error and tries again would take exponential time
            raise self._found[0]
        enclosing = pass_local(KEY) or ()
        reentries = sum(outer is node for outer in enclosing)
        if reentries >= MAX_REENTRIES or len(enclosing) >= MAX_DEPTH:
            raise self._recorded(node, len(enclosing) + 1)
        set_pass_local(KEY, (*enclosing, node))
        try:
            return run()
        except Exception as error:
            if reentries >= SUSPECT_REENTRIES and (isinstance(error, RecursionError) or is_out_of_memory(error)):
                raise self._recorded(node, len(enclosing) + 1) from error
            raise
        finally:
            set_pass_local(KEY, enclosing)

    def _recorded(self, node: Any, depth: int) -> Misuse:
        self._found.append(BackwardRecursion(node, depth))
        return self._found[-1]

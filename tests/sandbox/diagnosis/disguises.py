"""Models whose true fault is not what their exception says. The line to blame is marked `# here`."""

import ctypes
import mmap
import os
import threading

import numpy as np
import torch
from torch import nn

from gradserve_layers import DEQ, Reversible


class Acts(nn.Linear):
    def __init__(self, *given):
        super().__init__(4, 2)
        self.given = given

    def forward(self, x):
        return self.then(super().forward(x), *self.given)


class AllocatesInNumpy(Acts):
    def then(self, x):
        np.ones(2**31)  # here


class Maps(Acts):
    def then(self, x):
        mmap.mmap(-1, 2**34, flags=mmap.MAP_PRIVATE)  # here


class StartsThreads(Acts):
    def then(self, x):
        threading.stack_size(2**30)
        threading.Thread(target=int).start()  # here


class WrapsItsStarvation(Acts):
    def then(self, x, how):
        try:
            torch.ones(2**32)  # here
        except RuntimeError as error:
            if how == "cause":
                raise ValueError("the layer failed") from error
            if how == "hidden":
                raise KeyError("no head") from None
            kept = error
        raise ExceptionGroup("the heads failed", [kept])


class StarvesOpenMP(Acts):
    def then(self, x):
        torch.set_num_threads(2)
        big = torch.empty(2**20)
        big.fill_(1)
        ctypes.CDLL("libgomp.so.1").omp_set_num_threads(500)  # each has a stack of several MiB
        big.sin_()  # here


class RaisesAsTorchDoes(Acts):
    def then(self, x, kind, text, number=None):
        error = getattr(torch, kind, RuntimeError)(text)
        if number is not None:
            error.error_code = number
        print("blocking:", os.environ.get("CUDA_LAUNCH_BLOCKING"))
        raise error  # here


class RaisesUnprintable(Acts):
    class Odd(Exception):
        def __str__(self):
            raise SystemExit

        @property
        def __notes__(self):
            raise ZeroDivisionError

    def then(self, x):
        raise self.Odd  # here


class RaisesOddDetails(Acts):
    def then(self, x):
        from gradserve_layers import ConvergenceError

        loop = []
        loop.append(loop)
        odd = {"nan": float("nan"), "scalar": torch.tensor(2.0), "dtype": x.dtype, "text": "\ud800", "loop": loop}
        raise ConvergenceError("a" * 10**7, "\udfff", **odd, many=["b" * 10**4] * 10**4, last=1)  # here


class TakesLogOfNegative(Acts):
    def then(self, x):
        harmless = (-x.detach().abs()).sqrt().nan_to_num()
        masked = x.masked_fill(torch.tensor([True, False]), float("-inf")).softmax(1)
        faulty = (-1 - x.abs()).log()  # here
        return faulty + harmless + masked


class TakesRootOfZero(Acts):
    def then(self, x):
        root = (x - x.detach()).sqrt()  # here
        return x + root


class UsesZeta(Acts):
    def then(self, x):
        zeta = torch.special.zeta(x.abs() + 2, 1.0)  # here
        return x + zeta


class LeavesAutogradGoingBack(Acts):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):  # here
            return 2 * ctx.saved_tensors[0].detach() * grad.detach()

    def then(self, x):
        return self.Square.apply(x)


class HasNoFixedPoint(Acts):
    class Cell(nn.Module):
        def forward(self, z, x):
            return z + 1 + x.abs()

    def __init__(self):
        super().__init__()
        self.deq = DEQ(self.Cell(), max_iter=5, solver="fixed_point")

    def then(self, x):
        return self.deq(x)  # here


class HasWrongInverse(Acts):
    class Block(nn.Module):
        def forward(self, x):
            return 2 * x

        def inverse(self, y):
            return y / 3

    def __init__(self):
        super().__init__()
        self.stack = Reversible(self.Block(), self.Block())

    def then(self, x):
        return self.stack(x)


class ImportsWhatIsMissing(Acts):
    def then(self, x):
        __import__("no_such_library")  # here

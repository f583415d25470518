"""Backward passes that re-enter themselves, tensors used after a free, and valid code that looks like either.

The line to blame is marked `# here`.
"""

import contextlib
import ctypes

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradserve_layers import DEQ


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        return self.then(super().forward(x))


class HooksItsFixedPoint(Layer):
    def then(self, x):
        z = x.detach().requires_grad_()
        out = torch.tanh(z / 2 + x)

        def solve(grad):
            return grad + torch.autograd.grad(out, z, grad, retain_graph=True)[0]  # here

        out.register_hook(solve)
        return out


class HidesItsRecursion(Layer):
    def then(self, x):
        out = x.tanh()

        def solve(grad):
            for _ in range(10):
                with contextlib.suppress(Exception):
                    torch.autograd.grad(out, x, grad, retain_graph=True)  # here

        out.register_hook(solve)
        return out


class RecursesHungrily(Layer):
    def then(self, x):
        out = x.tanh()

        def solve(grad):
            return torch.empty(20 * 2**20), torch.autograd.grad(out, x, grad, retain_graph=True)  # here

        out.register_hook(solve)
        return out


class DifferentiatesItsOwnOutput(Layer):
    class Interpolate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = 2 * x
            ctx.save_for_backward(out, x)
            return out

        @staticmethod
        def backward(ctx, grad):
            return torch.autograd.grad(*ctx.saved_tensors, grad, retain_graph=True)  # here

    def then(self, x):
        return self.Interpolate.apply(x)


class AppliesItselfGoingBack(Layer):
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                x = torch.zeros_like(grad, requires_grad=True)
                return torch.autograd.grad(AppliesItselfGoingBack.Again.apply(x), x, grad)  # here

    def then(self, x):
        return self.Again.apply(x)


class NestsCheckpoints(Layer):
    """Deep enough for the engine to change threads."""

    def then(self, x, depth=63):
        return checkpoint(self.then, x * 1.01, depth - 1, use_reentrant=True) if depth else x.sin()


class RemovesItsHook(Layer):
    def then(self, x):
        z = x.detach().requires_grad_()
        out = torch.tanh(z / 2 + x)

        def solve(grad):
            handle.remove()
            total = grad
            for _ in range(40):
                total = grad + torch.autograd.grad(out, z, total, retain_graph=True)[0]
            return total

        handle = out.register_hook(solve)
        return out


class TakesThreeDerivativesOfDeq(Layer):
    class Cell(nn.Module):
        def forward(self, z, x):
            return torch.tanh(z / 3 + x)

    def then(self, x):
        z = DEQ(self.Cell())(x)
        for _ in range(2):
            (z,) = torch.autograd.grad(z.square().sum(), x, create_graph=True)
        return z


class UsesFreed(Layer):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def then(self, x):
        t = x.detach() + 1
        view = t[1:]
        t.untyped_storage().resize_(0)
        uses = {
            "sum": lambda: t.sum(),
            "add": lambda: x + t,
            "clone": lambda: t.clone(),
            "mm": lambda: view @ x.T,
            "cat": lambda: torch.cat([x, t]),
            "copy_": lambda: t.copy_(x),
            "mul": lambda: torch.mul(x.detach(), 2, out=t),
            "select": lambda: t[0],
            "numpy": lambda: t.numpy(),
            "tolist": lambda: t.tolist(),
            "set_": lambda: torch.empty(0).set_(t),
        }
        uses[self.use]()
        return x


class FreesWhatBackwardReads(Layer):
    def then(self, x):
        out = x.sin()
        x.untyped_storage().resize_(0)  # here
        return out


class FreesTypedStorage(Layer):
    def then(self, x):
        x._typed_storage()._resize_(0)
        return x * 2  # here


class HalvesItsStorage(Layer):
    def then(self, x):
        x.untyped_storage().resize_(12)
        return x * 2  # here


class ForgetsToRefill(Layer):
    def then(self, x):
        x.untyped_storage().resize_(0)
        x.untyped_storage().resize_(24)
        return x * 2  # here


class FreesGoingBack(Layer):
    def then(self, x):
        def free(grad):
            x.untyped_storage().resize_(0)  # here

        out = x.sin()
        out.register_hook(free)
        return out


class HidesItsFree(Layer):
    def then(self, x):
        spare = x.detach().clone()
        with contextlib.suppress(BaseException):
            spare.untyped_storage().resize_(0)
            spare.sum()  # here
        return x


class Refills(Layer):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def then(self, x):
        out, kept = x.sin(), x.detach().clone()
        x.untyped_storage().resize_(0)

        def refill(grad):
            x.untyped_storage().resize_(kept.nbytes)
            if self.how == "operator":
                x.data.copy_(kept)
            elif self.how == "storage":
                x.untyped_storage().copy_(kept.untyped_storage())
            elif self.how == "numpy":
                x.detach().numpy()[:] = kept.numpy()
            else:
                ctypes.memmove(x.data_ptr(), kept.data_ptr(), kept.nbytes)

        out.register_hook(refill)
        return out + torch.zeros_like(x) + x.new_ones(x.shape)


class ReportsModes(Layer):
    def then(self, x):
        print(torch._C._len_torch_dispatch_stack(), "numpy" in vars(torch.Tensor))
        return x


class KeepsEveryProduct(Layer):
    def then(self, x):
        w, products = torch.ones(2**20, requires_grad=True), []
        for _ in range(1000):
            products.append(self.product(w))
        return x

    def product(self, w):
        grad = torch.autograd.grad
        return grad(grad(w.sin().sum(), w, create_graph=True), w, w, create_graph=True)  # here

"""Models that really fail, each in its own way. The line to blame is marked `# here`."""

import ctypes
import inspect
import os
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn

BATCH = torch.arange(12.0).view(3, 4) / 10, torch.tensor([0, 1, 1])
LIMITS = {"memory_mib": 300, "run_s": 60}


class Sound(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        self.act()
        return super().forward(x)

    def act(self):
        pass


def marked_line(owner):
    lines, first = inspect.getsourcelines(owner)
    return next((first + index, line.strip()) for index, line in enumerate(lines) if line.endswith("# here\n"))


def failure(client, model, expected, kind="grad", **fields):
    with pytest.raises(expected) as caught:
        getattr(client, kind)(model, BATCH, **{"loss": "cross_entropy", "limits": LIMITS} | fields)
    return caught.value


def blamed(client, model, expected, **fields):
    """The job's error, which must point at the marked line."""
    error, (line, code) = failure(client, model, expected, **fields), marked_line(type(model))
    assert error.where, error.message
    assert (error.where["line"], error.where["code"].partition("  #")[0]) == (line, code.partition("  #")[0])
    return error


def assert_serves(client, **fields):
    model = Sound()
    expected = torch.autograd.grad(nn.functional.cross_entropy(model(BATCH[0]), BATCH[1]), model.weight)[0]
    result = client.grad(model, BATCH, loss="cross_entropy", **fields)
    torch.testing.assert_close(result.grad["weight"], expected)
    return result


class Segfaults(Sound):
    def act(self):
        ctypes.string_at(0)  # here


class Aborts(Sound):
    def act(self):
        os.abort()  # here


class Terminates(Sound):
    def act(self):
        signal.raise_signal(signal.SIGTERM)  # here


class OverflowsDividing(Sound):
    def act(self):
        torch.div(torch.tensor([-(2**63)]), torch.tensor([-1]), rounding_mode="trunc")  # here


class SegfaultsInThread(Sound):
    def act(self):
        thread = threading.Thread(target=self.work)
        thread.start()
        thread.join()

    def work(self):
        ctypes.string_at(0)  # here


class SegfaultsGoingBack(Sound):
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return ctypes.string_at(0)  # here

    def forward(self, x):
        return self.Broken.apply(super().forward(x))


class ExitsPolitely(Sound):
    def act(self):
        sys.exit(0)  # here


class ExitsAtOnce(Sound):
    def act(self):
        os._exit(0)  # here


class ExitsInC(Sound):
    def act(self):
        ctypes.CDLL(None).exit(3)  # here


class Raises(Sound):
    def act(self):
        raise KeyError("no such head")  # here


class Recurses(Sound):
    def act(self):
        self.act()  # here


class Sleeps(Sound):
    def act(self):
        print(f"falling asleep in {os.getpid()}")
        time.sleep(600)  # here


class Spins(Sound):
    def act(self):
        sum(range(10**18))  # here


class AllocatesAtOnce(Sound):
    def act(self):
        torch.ones(2**32)  # here


class Leaks(Sound):
    def act(self):
        return [torch.ones(2**20) for _ in range(2**12)]  # here


class LeaksInPython(Sound):
    def act(self):
        return [b"x" * (2**20 + n) for n in range(2**14)]  # here


class Prints(Sound):
    def act(self):
        print(os.getpid())

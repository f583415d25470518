"""Jobs that each have an answer of their own, known from plain autograd."""

import time

import torch
import torch.nn.functional as F


class Slow(torch.nn.Linear):
    def __init__(self, seconds):
        super().__init__(300, 300)
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        return super().forward(x)


class KnownJob:
    """Queues a job whose weights are too large to travel in its request, so it needs the blobs as well as Redis."""

    def __init__(self, client, seconds=0):
        model, x, y = Slow(seconds), torch.randn(4, 300), torch.randn(4, 300)
        (self._gradient,) = torch.autograd.grad(F.mse_loss(F.linear(x, model.weight, model.bias), y), model.weight)
        self.id = client.submit("grad", model, (x, y), loss="mse").id

    def right_record(self, client):
        """Waits for it, and checks its answer."""
        result = client.job(self.id).result(timeout=120)
        torch.testing.assert_close(result.grad["weight"], self._gradient)
        return result.record

"""Jobs that each have an answer of their own, known from plain autograd."""

import inspect
import json
import time

import httpx
import torch
import torch.nn.functional as F
from safetensors.torch import save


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
        self.id = self._submit(client, model, x, y)

    def _submit(self, client, model, x, y):
        return client.submit("grad", model, (x, y), loss="mse").id

    def right_record(self, client):
        """Waits for it, and checks its answer."""
        result = client.job(self.id).result(timeout=120)
        torch.testing.assert_close(result.grad["weight"], self._gradient)
        return result.record


class JobByHttp(KnownJob):
    """One that the released service takes too, as it does not take all that today's SDK sends."""

    def __init__(self, client, key, seconds=0):
        self._headers = {"Authorization": f"Bearer {key}"}
        super().__init__(client, seconds)

    def _submit(self, client, model, x, y):
        source = {
            "source": {"part": "code"},
            "factory": "Slow",
            "args": [model.seconds],
            "checkpoint": {"part": "weights"},
        }
        job = {"kind": "grad", "loss": "mse", "model": {"format": "source", **source}, "data": [{"part": "batch"}]}
        files = {
            "job": (None, json.dumps(job)),
            "code": ("slow.py", f"import time, torch\n{inspect.getsource(Slow)}"),
            "weights": save(model.state_dict()),
            "batch": save({"input": x, "target": y}),
        }
        reply = httpx.post(f"{client.url}/v1/jobs", files=files, headers=self._headers, trust_env=False, timeout=60)
        return reply.raise_for_status().json()["id"]

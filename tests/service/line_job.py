"""A job small enough to do by hand: y = w·x with w = 2, at x = 3, target 1. Loss 25, gradient 30."""

import hashlib
import json

SOURCE = b"""import torch


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor([2.0]))

    def forward(self, x):
        print("forward ran")
        return self.w * x
"""
BATCH = {"inline": {"input": [[3.0]], "target": [[1.0]]}}
BOB = {"Authorization": "Bearer b-key"}


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def job(source=None, **fields):
    model = {"format": "source", "source": source or {"part": "code"}, "factory": "Line"}
    return {"kind": "grad", "loss": "mse", "model": model, "data": [BATCH]} | fields


def send(http, headers=None, **fields):
    files = {"job": (None, json.dumps(job(**fields))), "code": ("line.py", SOURCE)}
    return http.post("/v1/jobs", files=files, headers=headers)


def refusal(reply, status, code):
    """The refusal's words, once its form has been checked."""
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), reply.text
    problem = reply.json()
    assert (problem["status"], problem["code"]) == (status, code)
    return problem["detail"]

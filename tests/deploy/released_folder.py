"""`python released_folder.py FOLDER`, run with the released code: leaves a data folder in mid-work, as a kill would."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn

import gradserve

folder = Path(sys.argv[1])
data, command = folder / "data", [sys.executable, "-m", "gradserve", "keys"]


def keys(*words):
    return subprocess.check_output([*command, *words, "--data-dir", data], text=True).strip()


class Talking(nn.Linear):
    stuck_under = ""  # the folder of the code under which it never ends

    def forward(self, x):
        print("forward ran", flush=True)
        if self.stuck_under and sys.modules["gradserve_common"].__file__.startswith(self.stuck_under):
            time.sleep(600)
        return super().forward(x).tanh()


torch.manual_seed(0)
model, x = Talking(300, 300), torch.randn(4, 300)
noisy = nn.Sequential(nn.Linear(300, 2), nn.Dropout())
with gradserve.local(data_dir=data, lease_seconds=8, threads=1, api_keys="bob:bobs-key") as bob:
    key, revoked = keys("create", "ann"), keys("create", "ann")
    keys("revoke", revoked)
    ann = gradserve.Client(bob.url, key)
    uploaded = ann.upload(x)
    blocking, dropped = ann.grad(model, uploaded, loss="sum"), ann.grad(noisy, x, loss="sum")
    jobs = {
        "blocking": ann.job(blocking.id),
        "tagged": ann.submit("eigen", noisy.eval(), (x, x[:, :2]), loss="mse", tags=["paper"]),
        "failed": ann.submit("grad", model, x[:, :3], loss="sum"),
    }
    ended = {name: json.loads(job.wait().model_dump_json(exclude={"result"})) for name, job in jobs.items()}
    model.stuck_under = str(folder)
    jobs["running"] = ann.submit("grad", model, uploaded, loss="sum")
    model.stuck_under = ""
    while jobs["running"].status != "running":
        time.sleep(0.02)
    jobs["queued"] = ann.submit("grad", noisy.train(), x, loss="sum")
    jobs["long request"] = ann.submit("grad", model, [x] * 60, loss="sum")
    jobs["bob's"] = bob.submit("grad", model, x, loss="sum")
    jobs["canceled"] = ann.submit("grad", model, x, loss="sum")
    jobs["canceled"].cancel()
    assert jobs["running"].status == "running"
    told = {
        "code": gradserve.__file__,
        "key": key,
        "revoked": revoked,
        "ids": {name: job.id for name, job in jobs.items()},
        "ended": ended,
        "blob": uploaded.payloads[0].digest,
        "grad": blocking.grad,
        "with dropout": dropped.grad,
        "eigenvectors": jobs["tagged"].result().eigenvectors,
    }
    torch.save(told, folder / "told.pt")
    processes = psutil.Process().children(recursive=True)
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)
    os._exit(0)

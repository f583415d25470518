"""A pretrained language model: what is sent, what a job adds to its computation, and how often its weights are held."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, logging

import gradserve
from benchmarks.measuring import Figure, medians
from benchmarks.relay import Relay
from gradserve_curvature import Hessian

MIB = 2**20
FACTORY = """
from transformers import GPT2Config, GPT2LMHeadModel

def build(**config):
    return GPT2LMHeadModel(GPT2Config(**config))
"""


def figures(device: str) -> Iterator[Figure]:
    torch.manual_seed(0)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager").to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # in memory, and not mapped from the download
    ids = torch.randint(model.config.vocab_size, (4, 128))
    batch = {"input_ids": ids, "labels": ids}
    vector = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}
    with gradserve.local(device=device, threads=2) as client:
        yield client_memory(client, model, batch, vector)
        yield from bytes_sent(client, model, batch, vector)
        yield from repeated_job(client, model, batch, vector, device)
        if device == "cpu":
            yield from sandbox_memory(client, model)


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def own_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def client_memory(client: gradserve.Client, model: nn.Module, batch: Any, vector: Any) -> Figure:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from now
    before = own_mib("VmRSS")
    job = client.submit("hvp", model, batch, vector=vector, loss="model")
    added = own_mib("VmHWM") - before
    job.wait()
    largest = max(parameter.nbytes for parameter in model.parameters()) / MIB
    name = "Sending distilgpt2 adds to the client's memory, MiB"
    return Figure(name, added, f"its largest tensor has {largest:.0f}", round(largest + 100))


def bytes_sent(client: gradserve.Client, model: Any, batch: Any, vector: Any) -> Iterator[Figure]:
    with Relay(client.url) as relay, gradserve.Client(relay.url) as counted:
        counted.hvp(model, batch, vector=vector, loss="model")
        yield Figure("A second hvp job on it uploads, MiB", relay.take() / MIB, "from a new client", 1)
        for parameter in model.transformer.h[-1].parameters():
            parameter.data.mul_(1.001)
        counted.hvp(model, batch, vector=vector, loss="model")
        sent, weights = relay.take(), weight_bytes(model)
    detail = f"{sent / MIB:.1f} / {weights / MIB:.0f} MiB"
    yield Figure("With its last block changed, % of the weights sent", 100 * sent / weights, detail, 15)


def repeated_job(client: gradserve.Client, model: nn.Module, batch: Any, vector: Any, device: str) -> Iterator[Figure]:
    parameters = list(model.parameters())

    def by_hand() -> list[Tensor]:
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        gradient = torch.autograd.grad(loss, parameters, create_graph=True)
        return [part.cpu() for part in torch.autograd.grad(gradient, parameters, list(vector.values()))]

    ours, library, plain = medians(
        lambda: client.hvp(model, batch, vector=vector, loss="model"),
        lambda: [part.cpu() for part in (Hessian(model, [batch], "model", memory_budget=0) @ vector).values()],
        by_hand,
        rounds=2,
        repeats=3,
    )
    yield Figure("That second job, against one's own process", ours / library, f"{ours:.2f} / {library:.2f} s", 1.1)
    yield Figure("The same, against plain double backward", ours / plain, f"{ours:.2f} / {plain:.2f} s", 1.3)


def sandbox_memory(client: gradserve.Client, model: Any) -> Iterator[Figure]:
    """The peak of a job that computes next to nothing, above that of the same job on a very small model."""
    slight = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=12, n_layer=model.config.n_layer)).eval()
    ids = torch.arange(4)[None]
    fields = {"loss": "model", "params": ["*ln_f*"], "isolation": "fresh"}
    with tempfile.TemporaryDirectory() as folder:
        large, small = (formats(it, Path(folder, name)) for name, it in (("large", model), ("small", slight)))
        for name in large:
            peak, base = (
                client.grad(it[name], {"input_ids": ids, "labels": ids}, **fields).stats["peak_memory_mib"]
                for it in (large, small)
            )
            copies, detail = (peak - base) * MIB / weight_bytes(model), f"{peak:.0f} less {base:.0f} MiB"
            yield Figure(f"Copies of the weights in the sandbox, as {name}", copies, detail, 1.5)


def formats(model: Any, folder: Path) -> dict[str, Any]:
    model.save_pretrained(folder / "saved")
    torch.save(model, folder / "whole.pt")
    (folder / "net.py").write_text(FACTORY)
    sizes = {name: getattr(model.config, name) for name in ("vocab_size", "n_embd", "n_layer")}
    weights = folder / "saved/model.safetensors"
    return {
        "module": model,
        "source": gradserve.Source(folder / "net.py", "build", kwargs=sizes, checkpoint=weights),
        "pickle": folder / "whole.pt",
        "transformers": folder / "saved",
    }

"""Models that work at home, and meet something on an accelerator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradserve
from tests.devices.fixtures import needs_cuda
from tests.worker.faults import BATCH, Sound, failure


class StaysOnTheCpu(Sound):
    def __init__(self, how):
        super().__init__()
        self.how, self.generator = how, torch.Generator()

    def act(self):
        row = self.weight[0]
        match self.how:
            case "zeros":
                row + torch.zeros(4)
            case "numpy":
                row.detach().numpy()
            case "lengths":
                nn.utils.rnn.pack_padded_sequence(row.view(2, 2), row.new_ones(2).long())
            case "generator":
                torch.randn(2, device=row.device, generator=self.generator)
            case "unknown":
                assert row.is_cpu


@pytest.fixture
def slot(accelerated_client, request):
    if request.node.callspec.params["accelerated_client"] == "cpu":
        pytest.skip("it needs a device other than the CPU")
    return accelerated_client


@pytest.mark.parametrize("how", ["zeros", "numpy", "lengths", "generator"])
def test_code_that_expects_the_cpu_is_told_both_cures(slot, how):
    hint = failure(slot, StaysOnTheCpu(how), gradserve.ModelError).hint
    assert 'device="cpu"' in hint
    assert "device=x.device" in hint


def test_no_error_is_promised_to_happen_at_home_too(slot):
    hint = failure(slot, StaysOnTheCpu("unknown"), gradserve.ModelError).hint
    assert 'If they work there, send the job with device="cpu"' in hint


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 2)
        self.rnn.register_forward_hook(lambda *_: print("cuDNN:", torch.backends.cudnn.enabled))

    def forward(self, x):
        return self.rnn(x)[0]


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_check_runs_an_rnn_as_the_other_kinds_do(slot, mode):
    result = slot.check(Recurrent(), BATCH, loss="cross_entropy", mode=mode)
    assert result.findings == []
    assert set(slot.job(result.id).logs().splitlines()) == {"cuDNN: False"}


class Transcribes(nn.Linear):
    """As the speech models of transformers compute their loss."""

    def forward(self, x):
        log_p = super().forward(x).log_softmax(-1)
        with torch.backends.cudnn.flags(enabled=False):
            return F.ctc_loss(log_p, x.new_ones(1).long(), (len(x),), (1,))


def test_a_model_may_set_cudnns_flags(accelerated_client):
    model = Transcribes(4, 3)
    result = accelerated_client.grad(model, BATCH[0], loss="model")
    torch.testing.assert_close(result.grad["weight"], torch.autograd.grad(model(BATCH[0]), model.weight)[0])


class UsesTriton(Sound):
    def act(self):
        import triton.runtime

        triton.runtime.driver.active.get_current_target()  # as every launch does first


@pytest.mark.gpu
@needs_cuda
def test_triton_is_named(clients):
    assert "Triton compiles" in failure(clients("cuda"), UsesTriton(), gradserve.SandboxViolation, limits={}).hint


class UsesNvrtc(Sound):
    def forward(self, x):
        return torch.special.erfcx(super().forward(x))


def test_a_kernel_that_torch_compiles_on_the_spot_works(accelerated_client):
    model = UsesNvrtc()
    torch.testing.assert_close(accelerated_client.forward(model, BATCH).output, model(BATCH[0]))

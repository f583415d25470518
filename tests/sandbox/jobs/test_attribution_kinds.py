"""The kinds that rest on EKFAC, through the real service."""

import subprocess
import sys

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradserve
import gradserve_curvature
from gradserve_common.protocol.errors import JobFailure
from gradserve_common.protocol.registry import KINDS
from tests.curvature import attribution_oracle
from tests.curvature.oracle import randn, split
from tests.sandbox.small_jobs import SmallJobs

MSE = {"loss": "mse"}


class Linear:
    """With one output and no bias, EKFAC is the GGN itself."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, (x, y), self.queries = nn.Linear(3, 1, bias=False).double(), self.samples(9), self.samples(2)
        self.data, self.ggn = split([4, 5], x, y), attribution_oracle.ggn(self.model, x, y, F.mse_loss)
        self.gradients, self.asked = (
            attribution_oracle.gradients(self.model, *batch, F.mse_loss) for batch in ((x, y), self.queries)
        )

    def samples(self, count):
        return randn(count, 3), randn(count, 1)

    def scores(self, asked, damping):
        return asked @ torch.linalg.solve(self.ggn + damping * torch.eye(3), self.gradients.T)


@pytest.fixture(scope="module")
def case():
    return Linear()


@pytest.fixture(scope="module")
def fitted(client, case):
    return client.factors(case.model, case.data, **MSE)


def test_factors_stay_on_the_service_and_give_the_scores(client, case, fitted):
    assert (fitted.samples, fitted.tensors) == (9, {})
    assert fitted.mean_eigenvalue == pytest.approx(float(case.ggn.trace()) / 3)
    result = client.attribution(case.model, case.data, queries=case.queries, factors=fitted, **MSE)
    assert result.damping == pytest.approx(0.1 * fitted.mean_eigenvalue)
    assert_close(result.scores, case.scores(case.asked, result.damping))
    assert "approximation" in result.approximation
    own = client.self_influence(case.model, case.data, factors=fitted.id, damping=0.5, **MSE)
    assert_close(own.scores, case.scores(case.gradients, 0.5).diagonal())


def test_downloaded_factors_work_in_the_library(client, case, fitted):
    factors = gradserve_curvature.Factors.from_state_dict(client.job(fitted.id).result(download=True).factors)
    matrix = gradserve_curvature.EKFAC(case.model, case.data, "mse", factors=factors, damping=1.0)
    assert_close(matrix @ torch.eye(3, dtype=torch.float64), case.ggn + torch.eye(3))


def test_influence_chooses_the_damping_of_a_refined_attribution(client, case):
    query = tuple(part[:1] for part in case.queries)
    refined = client.attribution(case.model, case.data, queries=query, refine=2, **MSE)
    exact = client.influence(case.model, case.data, query=query, tol=1e-9, **MSE)
    assert refined.ranking_change == 0
    assert exact.damping == pytest.approx(refined.damping, rel=0.3)
    for result in (refined, exact):
        assert_close(result.scores.flatten(), case.scores(case.asked[0], result.damping))


def test_an_index_stands_for_the_data_and_brings_its_factors(client, case):
    index = client.index(case.model, case.data, **MSE)
    best = case.scores(case.asked, index.damping).topk(2)
    for data, fields in [(index, {}), (case.data, {"factors": index})]:
        result = client.attribution(case.model, data, queries=case.queries, top_k=2, **fields, **MSE)
        assert_close((result.scores, result.indices, result.samples), (*best, 9))
    with pytest.raises(gradserve.RequestError, match=r"refine.*give the samples as data"):
        client.attribution(case.model, index, queries=case.queries, refine=1, **MSE)
    torch.manual_seed(1)
    with pytest.raises(gradserve.InvalidModel, match="weights are not those"):
        client.attribution(nn.Linear(3, 1, bias=False), index, queries=case.queries, **MSE)


def test_results_are_refused_where_they_do_not_belong(client, case, fitted):
    with pytest.raises(gradserve.InvalidModel, match="The loss, 'l1', is not that of the factors"):
        client.self_influence(case.model, case.data, factors=fitted, loss="l1")
    with pytest.raises(gradserve.InvalidData, match="result of the factors job") as raised:
        client.attribution(case.model, fitted, queries=case.queries, **MSE)
    assert raised.value.hint == "Name a job of kind index."


def test_a_measure_of_ones_own(client, case):
    result = client.attribution(
        case.model, case.data, queries=case.queries, method="dot", measure=lambda output, _: output, **MSE
    )
    assert_close(result.scores, case.queries[0] @ case.gradients.T)
    assert (result.damping, result.approximation) == (None, None)


def test_by_id_over_http_and_the_command_line(client, http, tmp_path):
    def sent(kind, **fields):
        request = KINDS[kind].example_request | fields
        return http.post("/v1/jobs", json=request, headers={"Prefer": "wait=60"}).raise_for_status().json()["id"]

    scores = [
        client.job(sent("self_influence", **given)).result().scores for given in ({}, {"factors": sent("factors")})
    ]
    assert_close(*scores)

    model, batch = nn.Linear(2, 1), (torch.randn(4, 2), torch.randn(4, 1))
    torch.save(model, tmp_path / "model.pt")
    torch.save(batch, tmp_path / "batch.pt")
    index = client.index(model, batch, **MSE)
    words = f"run attribution --model model.pt --data {index.id} --queries batch.pt --loss mse --top-k 1 --detach"
    command = [sys.executable, "-m", "gradserve", *words.split(), "--url", client.url]
    result = client.job(subprocess.check_output(command, cwd=tmp_path, text=True).strip()).result()
    assert_close(result.indices, client.attribution(model, batch, queries=batch, top_k=1, **MSE).indices)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_k": 1, "bottom_k": 1}, "not both"),
        ({"method": "dot", "damping": 1}, "uses no curvature"),
        ({"damping": 0}, "damping"),
        ({"loss": "model"}, "causal_lm"),
        ({"measure": {"name": "mine"}}, "measure.source is required"),
        ({"queries": []}, "queries"),
    ],
)
def test_a_request_that_cannot_work_is_refused_at_once(http, fields, message):
    response = http.post("/v1/jobs", json=KINDS["attribution"].example_request | fields)
    assert (response.status_code, message in response.json()["detail"]) == (422, True)


def test_progress_names_each_stage_and_a_plot_shows_both_ends(tmp_path):
    jobs, (x, y) = SmallJobs(tmp_path), (torch.randn(20, 4), torch.randn(20, 3))
    outcome = jobs.run("attribution", *split([12, 8], x, y), queries=[jobs.file((x[:1], y[:1]))], **MSE)
    assert [unit for done, total, unit in jobs.host.steps if done == total][-4:] == [
        "bases",
        "batches for the eigenvalues",
        "batches of queries",
        "batches scored",
    ]
    order, (panel,) = outcome.tensors["scores"][0].argsort(descending=True).tolist(), outcome.panels
    assert panel.names == [str(sample) for sample in order[:8] + order[-8:]]


def test_pieces_change_no_score(tmp_path):
    jobs, batch = SmallJobs(tmp_path), (torch.randn(8, 4), torch.randint(3, (8,)))
    fields = {"loss": "cross_entropy", "dtype": "float64", "queries": [jobs.file(batch)], "params": ["f*.weight"]}
    whole, cut = (jobs.run("attribution", batch, pieces=pieces, **fields).tensors for pieces in (1, 2))
    assert_close(cut, whole)


def test_a_bad_file_of_queries_is_named(tmp_path):
    jobs, batch = SmallJobs(tmp_path), (torch.randn(8, 4), torch.randn(8, 3))
    with pytest.raises(JobFailure, match="atch 0 of the queries"):
        jobs.run("attribution", batch, queries=[jobs.file(b"no tensors")], **MSE)


@pytest.mark.parametrize("spread", [None, 2])
def test_tables_are_read_in_the_order_of_the_index_or_the_factors(client, case, spread):
    def table(batch, order="abcy", **options):
        frame = pd.DataFrame(torch.cat(batch, 1).numpy(), columns=list("abcy"))
        return gradserve.Table(frame[list(order)], target="y", **options)

    data, queries = [table(batch) for batch in case.data], table(case.queries, "ycab")
    index = client.index(case.model, data, damping=0.5, spread=spread, **MSE)
    expected = case.scores(case.asked, 0.5)
    found = client.attribution(case.model, index, queries=queries, **MSE).scores
    assert_close(found, client.attribution(case.model, index, queries=case.queries, **MSE).scores)
    assert (found - expected).norm() < 0.1 * expected.norm()
    with pytest.raises(gradserve.InvalidData, match="in that order"):
        client.attribution(case.model, index, queries=table(case.queries, columns=list("cab")), **MSE)
    reordered = [table(batch, "bcya") for batch in case.data]
    for factors in (index, client.factors(case.model, data, spread=spread, **MSE)):
        fields = MSE | {"factors": factors, "damping": 0.5, "spread": spread}
        assert_close(client.attribution(case.model, reordered, queries=queries, **fields).scores, expected)

"""Each tutorial runs, draws its figures, and shows what its text says that it shows."""

from pathlib import Path

import huggingface_hub
import matplotlib.pyplot as plt
import pytest

from tests.manual.pages import TUTORIALS, figures_of


@pytest.fixture
def follow(run_page):
    def run(name):
        page = TUTORIALS / f"{name}.md"
        found = run_page(name.replace("-", "_"), page.read_text())
        assert figures_of(page)
        assert [figure for figure in figures_of(page) if not Path(figure).exists()] == []
        return found

    yield run
    plt.close("all")


@pytest.fixture
def distilgpt2():
    try:
        huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


def test_each_has_a_test():
    source = Path(__file__).read_text()
    assert [page.stem for page in TUTORIALS.glob("*.md") if f'follow("{page.stem}")' not in source] == []


def test_sharpness_rises_to_the_edge_of_stability(follow):
    found = follow("sharpness")
    limit, late = 2 / found["RATE"], found["sharpness"][10:]
    assert found["sharpness"][0] < 0.9 * limit
    assert 0.95 * limit < sum(late) / len(late) < 1.25 * limit
    assert found["top"].sum() > found["total"].trace / 2
    assert found["lowest"] < 0


def test_gauss_newton_finishes_a_pinn(follow):
    found = follow("pinn")
    assert found["spectrum"].eigenvalues[0] > 1e4 * found["spectrum"].eigenvalues[-1]
    assert found["after_newton"].max() < found["after_adam"].max() / 20


def test_a_deq_and_a_flow_learn(follow):
    found = follow("deq-and-flow")
    assert found["accuracy"] > 0.9
    assert found["verdict"].ok
    assert found["surprise"] < 2


def test_laplace_doubts_noise_and_ranks_models(follow):
    found = follow("laplace")
    right = found["accuracy"][-1]
    assert found["claimed"]["the network"][-1] > right + 0.4
    assert abs(found["claimed"]["Laplace"][-1] - right) < 0.15
    assert found["evidence"][2] < min(found["evidence"][8], found["evidence"][32])


def test_a_hypergradient_agrees_with_retraining_and_finds_the_noise(follow):
    found = follow("hypergradient")
    assert found["predicted"] == pytest.approx(found["measured"], rel=0.05)
    assert found["history"][-1][1] < found["history"][0][1] / 2
    assert found["log_decay"][:64].median() < -5 < found["log_decay"][64:].median()


@pytest.mark.pretrained
@pytest.mark.timeout(600)
def test_hugging_face_bends_by_its_eigenvalue(distilgpt2, follow):
    found = follow("hugging-face")
    assert found["gradient"].loss == pytest.approx(found["own_loss"], rel=1e-4)
    assert found["block"] == "transformer.h.5.*"
    line = found["lines"]["sharpest"]
    before, middle, after = line.losses[4:7].tolist()
    bend = (before - 2 * middle + after) / float(line.coordinates[6]) ** 2
    assert bend == pytest.approx(float(found["sharpest"][found["block"]].eigenvalues[0]), rel=0.1)


@pytest.mark.pretrained
@pytest.mark.timeout(900)
def test_the_texts_behind_an_answer_are_found(distilgpt2, follow):
    found = follow("texts-behind-an-answer")
    ranked = [found["texts"][sample] for sample in found["order"]]
    assert "Vornia" in ranked[0]
    assert found["answer"] in ranked[0]
    assert "cheese" in ranked[-1]

from examples import cycle_loss, dead_branch, flipped_labels, sharpness


def test_the_cycle_loss_falls(client):
    losses = cycle_loss.main(client)
    assert losses[-1] < losses[0] / 3


def test_the_probe_finds_the_dead_branch(client):
    assert dead_branch.main(client) == ["columns"]


def test_each_sharpness_is_that_of_its_own_step(client):
    results = sharpness.main(client)
    assert results[100].loss < results[0].loss / 5
    assert max(result.eigenvalues[0] for result in results.values()) > 1.5 * results[0].eigenvalues[0]


def test_influence_finds_most_flipped_labels(client):
    assert flipped_labels.main(client) >= 0.75 * flipped_labels.FLIPPED

from examples import cycle_loss, dead_branch


def test_the_cycle_loss_falls(client):
    losses = cycle_loss.main(client)
    assert losses[-1] < losses[0] / 3


def test_the_probe_finds_the_dead_branch(client):
    assert dead_branch.main(client) == ["columns"]

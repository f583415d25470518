"""A job that crashes or fills its container ends with an error, and the same worker runs the next."""

import pytest

import gradserve
from tests.deploy.engine.machine import WORKER_MIB
from tests.worker import faults

pytestmark = [pytest.mark.compose, pytest.mark.compose_core, pytest.mark.timeout(1800)]


def test_a_segfault_names_its_line(deployment):
    life = deployment.life_of("worker")
    with deployment.client() as client:
        assert faults.blamed(client, faults.Segfaults(), gradserve.Crashed).details == {"signal": "SIGSEGV"}
        faults.assert_serves(client)
    assert deployment.life_of("worker") == life


def test_a_job_with_no_limit_of_its_own_gets_its_share_of_the_containers(deployment):
    life = deployment.life_of("worker")
    with deployment.client() as client:
        error = faults.blamed(client, faults.Leaks(), gradserve.OutOfMemory, limits={})
        faults.assert_serves(client)
    assert error.details["limit_mib"] == int(0.8 * WORKER_MIB)
    assert deployment.life_of("worker") == life


def test_a_job_that_the_kernel_kills_in_a_full_container_is_out_of_memory(new_machine):
    """In so small a container, the worker's own processes need more than the fifth that is left to them."""
    with new_machine(GRADSERVE_WORKER_MEMORY="700m") as machine:
        machine.compose("up", "--build", "--wait")
        life = machine.life_of("worker")
        with machine.client() as client:
            error = faults.failure(client, faults.Leaks(), gradserve.OutOfMemory, limits={})
            faults.assert_serves(client)
        assert "The kernel killed" in error.message
        assert "GRADSERVE_WORKER_MEMORY" in error.hint
        assert machine.life_of("worker") == life

"""Run a worker: `python -m gradserve_worker`."""

import sys
from contextlib import nullcontext

import uvloop

from gradserve_common.descriptors import raise_descriptor_limit
from gradserve_common.logs import configure_logging, log_refusal, stray_output_logged, writes_text
from gradserve_common.settings import MISCONFIGURED, Misconfigured, load_settings
from gradserve_worker.supervisor.worker import work

if __name__ == "__main__":
    try:
        settings = load_settings()
        configure_logging(settings)
        raise_descriptor_limit()
        with nullcontext() if writes_text(settings) else stray_output_logged():
            uvloop.run(work(settings))
    except* Misconfigured as errors:
        log_refusal(errors.exceptions[0])
        sys.exit(MISCONFIGURED)

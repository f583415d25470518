"""Run the service: `python -m gradserve_service [LISTENING_DESCRIPTOR]`."""

import socket
import sys

import structlog
import uvicorn

from gradserve_common.descriptors import raise_descriptor_limit
from gradserve_common.listening import listen
from gradserve_common.logs import configure_logging, log_refusal
from gradserve_common.settings import MISCONFIGURED, Misconfigured, load_settings
from gradserve_common.store import check_configured
from gradserve_common.store.access.keys import keys_at_start
from gradserve_common.store.buckets import open_bucket
from gradserve_service.app import create_app


def main() -> None:
    settings = load_settings()
    configure_logging(settings)
    raise_descriptor_limit()
    open_bucket(check_configured(settings)[1])
    if sys.argv[1:]:
        listener = socket.socket(fileno=int(sys.argv[1]))
    else:
        listener = listen(settings, lambda: keys_at_start(settings).closed)
    structlog.get_logger().info("listening", host=settings.host, port=listener.getsockname()[1])
    config = uvicorn.Config(
        create_app(settings),
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,  # those who wait on a job ask again
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    try:
        main()
    except Misconfigured as error:
        log_refusal(error)
        sys.exit(MISCONFIGURED)

"""Run a slot's zygote: `python -m gradserve_worker.sandbox DESCRIPTOR DEVICE`."""

import socket
import sys

from gradserve_worker.sandbox.zygote import Zygote, preload

if __name__ == "__main__":
    Zygote(socket.socket(fileno=int(sys.argv[1])), preload(sys.argv[2])).serve()

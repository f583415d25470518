"""Run a slot's zygote: `python -m gradserve_worker.sandbox DESCRIPTOR DEVICE`."""

import gc
import socket
import sys

if __name__ == "__main__":
    gc.disable()  # until `preload` is done: nearly all that importing makes is kept
    from gradserve_worker.sandbox.linux import wake_when_orphaned
    from gradserve_worker.sandbox.process.zygote import Zygote, preload

    wake_when_orphaned()
    Zygote(socket.socket(fileno=int(sys.argv[1])), preload(sys.argv[2])).serve()

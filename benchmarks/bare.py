"""The peer for latency: an empty FastAPI route, on the same server and client libraries as ours."""

import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx
import uvicorn
from fastapi import FastAPI

app = FastAPI()


@app.get("/")
async def answer() -> dict[str, bool]:
    return {"ok": True}


@contextmanager
def bare_request() -> Iterator[Callable[[], object]]:
    with socket.create_server(("127.0.0.1", 0)) as listener, httpx.Client(trust_env=False, timeout=30) as http:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        command = [sys.executable, "-m", __name__, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                yield lambda: http.get(url).raise_for_status().json()
            finally:
                server.terminate()


if __name__ == "__main__":
    config = uvicorn.Config(app, log_level="error", access_log=False, timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])

"""What a process prints once it has set up its logging."""

import json
import os
import subprocess
import sys

PASSWORD, KEY = "pass/word of redis", "a-key-of-alice"
PROGRAM = """
import asyncio, logging, subprocess, threading, warnings
import structlog, uvicorn
from gradserve_common.logs import configure_logging, stray_output_logged
from gradserve_common.settings import load_settings

settings = load_settings()
configure_logging(settings)
uvicorn.Config("unused:app", log_config=None, log_level="error")
structlog.get_logger().info("ours", text='a\\r\\n{"event": "forged"}\\x1b[2J\\u2028\\u202e')
logging.getLogger("uvicorn.error").error("100% of uvicorn", exc_info=ValueError("a-key-of-alice"))
logging.getLogger("docket.worker").error("at %s", settings.redis_url.get_secret_value())
asyncio.new_event_loop().call_exception_handler({"message": "GET /b?X-Amz-Signature=0a1b2c&x=1"})
warnings.warn("Authorization: Bearer an-unknown-key, or gs_" + "0a1b2c" * 8)
with stray_output_logged():
    subprocess.run(["sh", "-c", "echo a child; echo its error >&2"])
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise RuntimeError("pass/word of redis")
"""


def printed(*arguments, **settings):
    environment = os.environ | {f"GRADSERVE_{name.upper()}": str(value) for name, value in settings.items()}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode != 0
    assert done.stdout == ""
    return done.stderr


def with_secrets(folder, **settings):
    url = "redis://:pass%2Fword%20of%20redis@localhost"
    text = printed("-c", PROGRAM, redis_url=url, api_keys=f"alice:{KEY}", data_dir=folder, **settings)
    assert not [secret for secret in (PASSWORD, "pass%2F", KEY, "0a1b2c", "an-unknown-key") if secret in text]
    return text


def test_every_line_is_one_object_with_no_secret(tmp_path):
    lines = [json.loads(line) for line in with_secrets(tmp_path).splitlines()]
    assert all({"timestamp", "level", "event"} <= line.keys() for line in lines)
    lines = [line for line in lines if "ResourceWarning" not in line["event"]]
    ours, uvicorn, docket, loop, warning, child, its_error, thread, main = lines
    assert ours["text"] == 'a\r\n{"event": "forged"}\x1b[2J\u2028\u202e'
    assert (uvicorn["event"], uvicorn["exception"]) == ("100% of uvicorn", "ValueError: ***")
    assert docket["event"] == "at redis://***@localhost"
    assert (loop["library"], warning["library"]) == ("asyncio", "py.warnings")
    assert (child["text"], its_error["text"]) == ("a child", "its error")
    assert "ZeroDivisionError" in thread["exception"]
    assert main["exception"].endswith("RuntimeError: ***")


def test_text_cannot_be_forged_either(tmp_path):
    text = with_secrets(tmp_path, log_format="text")
    assert all(line.startswith("timestamp=") and line.isprintable() for line in text.splitlines())


def test_a_worker_that_cannot_start_says_why_in_json(tmp_path):
    line = json.loads(printed("-m", "gradserve_worker", threads=0, data_dir=tmp_path))
    assert (line["level"], line["event"]) == ("critical", "cannot run")
    assert "GRADSERVE_THREADS" in line["cause"]

"""What the service and the worker print: one JSON object to a line, or text for a person at a terminal."""

import faulthandler
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TextIO

import structlog
from structlog.typing import EventDict

from gradserve_common.logs.redaction import Redactor
from gradserve_common.protocol.text import plain_line
from gradserve_common.settings import Settings

MAX_STRAY_BYTES = 8192
_logfmt = structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"])


def configure_logging(settings: Settings) -> None:
    """Also takes over `logging`, warnings and uncaught exceptions."""
    redact = Redactor(settings)

    def without_secrets(_: Any, __: str, line: EventDict) -> EventDict:
        return {
            name: value if value is None or isinstance(value, int | float) else redact(str(value))
            for name, value in line.items()
        }

    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            without_secrets,
            _text if writes_text(settings) else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[settings.log_level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(_stream()),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_Relay()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _uncaught(error)
    threading.excepthook = lambda failure: _uncaught(failure.exc_value)
    sys.unraisablehook = lambda failure: _uncaught(failure.exc_value)


def writes_text(settings: Settings) -> bool:
    return _stream().isatty() if settings.log_format == "auto" else settings.log_format == "text"


def log_refusal(reason: object) -> None:
    """Say why this process ends, even if its settings could not be read."""
    if not structlog.is_configured():
        configure_logging(Settings.model_construct())
    if _stream().isatty():
        print(reason, file=_stream(), flush=True)
    else:
        structlog.get_logger().critical("cannot run", cause=str(reason))


@contextmanager
def stray_output_logged() -> Iterator[None]:
    """Turn what child processes and native code print into lines of the log."""
    if faulthandler.is_enabled():
        faulthandler.enable(_stream())
    _stream()  # before its descriptor is replaced
    reading, writing = os.pipe()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    for descriptor in originals:
        os.dup2(writing, descriptor)
    os.close(writing)

    def relay() -> None:
        with os.fdopen(reading, "rb") as pipe:
            while line := pipe.readline(MAX_STRAY_BYTES):
                structlog.get_logger().warning("printed", text=line.decode(errors="replace").rstrip())

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    try:
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        relaying.join(1)


@cache
def _stream() -> TextIO:
    return os.fdopen(os.dup(2), "w", encoding="utf-8", errors="backslashreplace")


def _text(logger: Any, level: str, line: EventDict) -> str:
    return plain_line(_logfmt(logger, level, line))


def _uncaught(error: BaseException | None) -> None:
    structlog.get_logger().critical("uncaught exception", exc_info=error)


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
            structlog.get_logger().log(
                level, record.getMessage().strip(), library=record.name, exc_info=record.exc_info
            )
        except Exception:
            self.handleError(record)

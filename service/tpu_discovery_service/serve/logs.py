"""Logs on standard error: text on a terminal, and otherwise a JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime


def configure() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Text() if sys.stderr.isatty() else _Json())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("tpu_discovery_service").setLevel(logging.INFO)
    # It prints a stack trace for each garbled page, which the scope reports in one line.
    logging.getLogger("grpc._common").setLevel(logging.CRITICAL)
    logging.captureWarnings(True)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Messages quote upstream, whose control characters must not reach the terminal.
        message = "".join(sign if sign.isprintable() else " " for sign in record.message)
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {message}"


class _Json(logging.Formatter):
    """`severity`, `time` and `message` are the names that Cloud Logging reads."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "severity": record.levelname,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["stack_trace"] = self.formatException(record.exc_info)
        return json.dumps(line)

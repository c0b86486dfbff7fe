"""The server's log: text for a person at a terminal, and one JSON object a line for anything else."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

from rich.console import Console

from inferloom.cli import terminal
from inferloom.serving.sources import Progress
from inferloom.serving.timeline import TIMELINE

_log = logging.getLogger(__name__)


class Format(StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSON = "json"


def start(format: Format) -> Console | None:
    """Gives the terminal that the log goes to, if it does."""
    screen = terminal.console(stderr=True)
    handler: logging.Handler
    is_live = screen.is_terminal and format != Format.JSON
    if is_live:
        from rich.logging import RichHandler  # slow to import

        handler = RichHandler(console=screen, show_path=False, log_time_format="%X")
        handler.setFormatter(_TextFormatter())
    else:
        handler = logging.StreamHandler()
        text = _TextFormatter("%(asctime)s %(levelname)s %(message)s")
        handler.setFormatter(text if format == Format.TEXT else _JsonFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("inferloom").setLevel(logging.INFO)
    return screen if is_live else None


def progress_of(name: str) -> Progress:
    """Logs each stage of a model's load once."""
    seen = set()

    def report(stage: str, done: int, total: int) -> None:
        if stage not in seen:
            seen.add(stage)
            _log.info("%s: %s", name, stage)

    return report


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        timeline = TIMELINE.get()
        return terminal.printable(super().formatMessage(record)) + (f" (trace {timeline.trace_id})" if timeline else "")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if timeline := TIMELINE.get():
            entry |= {"trace_id": timeline.trace_id, "span_id": timeline.span_id}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)

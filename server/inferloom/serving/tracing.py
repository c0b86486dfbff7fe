"""Turns tracing on if the standard OTEL_* variables ask for it. Until then OpenTelemetry is not even imported."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferloom.serving.spans import Tracer

_log = logging.getLogger(__name__)

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def start_tracing() -> "Tracer | None":
    """As the standard says, a wrong setting is logged and stops nothing else."""
    chosen = _variable("TRACES_EXPORTER").lower() or ("otlp" if _otlp_variable("ENDPOINT") else "none")
    if chosen == "none" or _variable("SDK_DISABLED").lower() == "true":
        return None
    try:
        exporters = [_otlp_exporter() if name == "otlp" else name for name in chosen.replace(",", " ").split()]
        from inferloom.serving.spans import Tracer

        tracer = Tracer(exporters)
    except (ValueError, OSError) as error:
        _log.warning("Going on without tracing, since an OTEL_* variable is wrong: %s", error)
        return None
    _log.info("Sending traces with %s", " and ".join(exporters))
    return tracer


def _otlp_exporter() -> str:
    protocol = _otlp_variable("PROTOCOL").lower() or "http/protobuf"
    if protocol not in _OTLP_EXPORTERS:
        raise ValueError(f"the OTLP protocol is {protocol!r}; expected {' or '.join(_OTLP_EXPORTERS)}")
    return _OTLP_EXPORTERS[protocol]


def _otlp_variable(name: str) -> str:
    return _variable(f"EXPORTER_OTLP_TRACES_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()

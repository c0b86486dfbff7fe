"""Reads the files for TLS. They are checked first, since gRPC would only fail to connect and not say why."""

import os
import ssl
from pathlib import Path

_File = str | os.PathLike[str] | None


def read_pem_files(ca: _File, key: _File, cert: _File) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The contents of those given. Raises ValueError, naming a file that will not do."""
    contents = _read(ca), _read(key), _read(cert)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca:
            context.load_verify_locations(ca)
    except ssl.SSLError:
        raise ValueError(f"{ca} holds no PEM certificate") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise ValueError(f"{cert} and {key} are not a PEM certificate and its unencrypted key") from None
    return contents


def _read(file: _File) -> bytes | None:
    try:
        return Path(file).read_bytes() if file else None
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None

"""A stand-in for S3 on loopback, which holds any key and can break a download off. It checks no signature."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

KEY, SECRET = "inferloom", "not-a-secret"


def s3_environment(port):
    """Static credentials, and no address but that one on loopback."""
    address = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": address,
        "AWS_METADATA_ENDPOINT": address,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }


def _tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, store = urlsplit(self.path), self.server
        bucket, _, key = unquote(url.path)[1:].partition("/")
        if bucket != "bucket":
            return self.reply(403 if bucket == "private" else 404)
        if not key:
            return self.reply(200, self.listing(**dict(parse_qsl(url.query))))
        store.downloads.append(key)
        store.objects |= store.overwrites.pop(key, {})
        if (data := store.objects.get(key)) is None:
            return self.reply(404)
        if self.headers.get("If-Match", _tag(data)) != _tag(data):
            return self.reply(412)
        self.reply(200, data, len(data) // 2 if key in store.breaking else None)

    def listing(self, prefix="", delimiter=None, **others):
        parts = {}
        for key, data in sorted(self.server.objects.copy().items()):
            if not key.startswith(prefix):
                continue
            if delimiter and "/" in (rest := key.removeprefix(prefix)):
                folder = escape(prefix + rest.partition("/")[0])
                parts[f"<CommonPrefixes><Prefix>{folder}/</Prefix></CommonPrefixes>"] = None
            else:
                facts = f"<Size>{len(data)}</Size><ETag>{_tag(data)}</ETag>"
                when = "<LastModified>2026-01-01T00:00:00.000Z</LastModified>"
                parts[f"<Contents><Key>{escape(key)}</Key>{facts}{when}</Contents>"] = None
        return f"<ListBucketResult>{''.join(sorted(parts))}</ListBucketResult>".encode()

    def reply(self, status, body=b"", cut_at=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", _tag(body))
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(body[:cut_at])

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_bucket():
    """s3://bucket. `overwrites` holds, by key, the objects that are written just as that key is first read."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as store:
        store.objects, store.overwrites, store.breaking, store.downloads = {}, {}, set(), []
        store.environment = s3_environment(store.server_port)
        threading.Thread(target=store.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()

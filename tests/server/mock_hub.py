"""A stand-in for the Hugging Face hub on loopback: just the calls that listing and downloading make."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _commit(repository, revision):
    return hashlib.sha1(f"{repository}@{revision}".encode()).hexdigest()


@contextmanager
def mock_hub(snapshots, home):
    """Serves {(repository, revision): {file: bytes}}, and gives the environment that points at it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            status, headers, body = self.answer()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def answer(self):
            route = re.match(r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve)/([^/?]+)/?([^?]*)", self.path)
            repository, action, wanted, file = route.groups() if route else (None,) * 4
            revisions = [revision for name, revision in snapshots if name == repository]
            found = [revision for revision in revisions if wanted in (revision, _commit(repository, revision))]
            if not found:
                return 404, {"X-Error-Code": "RevisionNotFound" if revisions else "RepoNotFound"}, b""
            files, headers = snapshots[repository, found[0]], {"X-Repo-Commit": _commit(repository, found[0])}
            if action == "tree":
                tree = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
                return 200, headers, json.dumps(tree).encode()
            if file not in files:
                return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
            return 200, headers | {"ETag": f'"{hashlib.sha1(files[file]).hexdigest()}"'}, files[file]

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
                "HF_HOME": home,
                "HF_HUB_CACHE": home / "hub",
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
        finally:
            hub.shutdown()

"""A loopback file server with range requests and injectable faults, run in a separate process.

GDAL makes some requests while holding the GIL, so a server thread in the test process would deadlock.
"""

import base64
import contextlib
import http.server
import json
import re
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _send_response(self, status, body=b"", headers=(), fault=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault in ("truncate", "stall_body"):
            body = body[: len(body) // 2]
            self.close_connection = True
        self.server.state["sent_bytes"] += len(body)
        with contextlib.suppress(OSError):
            self.wfile.write(body)
        if fault == "stall_body":
            time.sleep(60)

    def do_POST(self):
        self.server.state |= json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send_response(200, json.dumps(self.server.state).encode())

    def _choose_fault(self, stop):
        state = self.server.state
        with self.server.lock:
            if not state["fault_count"] or stop <= state["fault_start"]:
                return None
            state["fault_count"] -= 1
            return state["fault"]

    def _is_authorized(self, url):
        state = self.server.state
        if state["userinfo"]:
            return self.headers["Authorization"] == f"Basic {base64.b64encode(state['userinfo'].encode()).decode()}"
        return (not state["query"] or url.query == state["query"]) and (self.command != "HEAD" or state["allows_head"])

    def do_GET(self):
        state = self.server.state
        url = urllib.parse.urlsplit(self.path)
        state["request_count"] += 1
        if not self._is_authorized(url):
            return self._send_response(403, f"Access denied: {self.path}".encode())
        if url.path.startswith("/redirect/"):
            return self._send_response(302, headers={"Location": url.path.removeprefix("/redirect") + "?sig=SECRET9"})
        path = self.server.root / urllib.parse.unquote(url.path[1:])
        if not path.is_file():
            return self._send_response(404)
        status = path.stat()
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "") if state["has_ranges"] else None
        start = int(match[1]) if match else 0
        stop = min(int(match[2]) + 1, status.st_size) if match and match[2] else status.st_size
        fault = self._choose_fault(1 if self.command == "HEAD" else stop)
        if isinstance(fault, int):
            return self._send_response(fault)
        if fault in ("stall", "disconnect"):
            self.close_connection = True
            return time.sleep(60 if fault == "stall" else 0)
        headers = {"ETag": f'"{status.st_mtime_ns}"'} if state["has_etag"] else {}
        if match:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        if self.command == "HEAD":
            return self._send_response(200, headers=headers | {"Content-Length": status.st_size})
        with path.open("rb") as file:
            file.seek(start)
            return self._send_response(206 if match else 200, file.read(stop - start), headers, fault)

    def do_HEAD(self):
        self.do_GET()


DEFAULT_STATE = {
    "has_ranges": True,
    "has_etag": True,
    "allows_head": True,
    "query": "",
    "userinfo": "",
    "fault": None,  # An HTTP status, "stall", "stall_body", "truncate" or "disconnect".
    "fault_count": 0,  # Negative for no limit.
    "fault_start": 0,  # The fault applies to requests that include a byte from this offset on.
    "sent_bytes": 0,
    "request_count": 0,
}


class FileServer:
    """Serves `root` at `url` until it is closed."""

    def __init__(self, root):
        self.root = root
        self._process = subprocess.Popen([sys.executable, "-I", __file__, root], stdout=subprocess.PIPE)
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def configure(self, **changes):
        """Applies `changes` to the keys of `DEFAULT_STATE`, and returns the state."""
        with urllib.request.urlopen(self.url, json.dumps(changes).encode()) as response:
            return json.load(response)

    def close(self):
        self._process.kill()
        self._process.communicate()


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.root = Path(sys.argv[1])
    server.state = dict(DEFAULT_STATE)
    server.lock = threading.Lock()
    server.handle_error = lambda *_: None
    print(server.server_port, flush=True)
    server.serve_forever()

"""A hub on loopback, which has one folder as every repository."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    trickles = False
    """Sends files so slowly that no large one arrives."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.files = {it.relative_to(folder).as_posix(): it.read_bytes() for it in folder.rglob("*") if it.is_file()}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/revision/" in self.path:
            body = json.dumps({"sha": COMMIT}).encode()
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
                for name, data in self.server.files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            body = self.server.files[self.path.split(f"/resolve/{COMMIT}/")[1]]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            for start in range(0, len(body), 4096):
                self.wfile.write(body[start : start + 4096])
                time.sleep(0.1 if self.server.trickles else 0)

    def log_message(self, *_):
        pass

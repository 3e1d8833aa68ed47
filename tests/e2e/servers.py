"""Loopback servers: the site, a stand-in for the Hugging Face Hub, and a proxy that lets nothing out."""

import contextlib
import io
import shutil
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

from lite import OUTPUT
from lite.serve import Server, SiteHandler

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
MODEL_FILE = "model.safetensors"

# Scripts that take a feature away from the kernel's worker before Pyodide loads.
NO_JSPI = "delete WebAssembly.Suspending; delete WebAssembly.promising;"
NO_WEBGPU = "delete WorkerNavigator.prototype.gpu;"
NO_ADAPTER = "GPU.prototype.requestAdapter = async () => null;"

ISOLATION = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
LOADER = "static/pyodide/pyodide.mjs"


@contextlib.contextmanager
def running(handler):
    with Server(handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@dataclass
class Host:
    """How the site is hosted. A test may change this while it is served.

    `replaced` maps a path to other bytes, or to None for a file that is not there. `sent` gains each path that is sent.
    """

    root: Path = OUTPUT
    prefix: str = "/linmat"
    headers: dict = field(default_factory=lambda: {"Cache-Control": "no-cache"})
    replaced: dict = field(default_factory=dict)
    sent: list = field(default_factory=list)


@contextlib.contextmanager
def site(prelude="", host=None):
    """Serve the site from a subfolder, as GitHub Pages would, and run `prelude` in each kernel's worker first."""
    host = host or Host()
    if prelude:
        host.replaced[LOADER] = f"{prelude}\n".encode() + (host.root / LOADER).read_bytes()

    class Handler(SiteHandler):
        extra_headers = property(lambda _: host.headers)

        def send_head(self):
            self.directory = str(host.root)
            inside = self.path.startswith(f"{host.prefix}/")
            self.path = self.path.removeprefix(host.prefix)
            name = urlsplit(self.path).path[1:]
            if not inside or (name in host.replaced and host.replaced[name] is None):
                return self.send_error(404)
            if name in host.replaced:
                self.send_response(200)
                self.send_header("Content-Type", self.guess_type(name))
                self.end_headers()
                body = io.BytesIO(host.replaced[name])
            else:
                body = super().send_head()
            if body and self.command == "GET":
                host.sent.append(name)
            return body

    with running(Handler) as server:
        yield server.url + host.prefix


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextlib.contextmanager
def hub(model):
    """Serve the model at the Hub's path, under endpoints that behave as they are named.

    `/whole` works, `/silent` never answers, `/stalled` goes quiet midway, `/cut` hangs up midway, and others give 404.
    """
    closing = threading.Event()

    class Handler(QuietHandler):
        def end_headers(self):
            self.send_header("Access-Control-Allow-Origin", "*")
            super().end_headers()

        def do_GET(self):
            endpoint = self.path.removesuffix(f"/{REPOSITORY}/resolve/main/{MODEL_FILE}")
            if endpoint == "/silent":
                closing.wait()
                return
            if endpoint not in ("/whole", "/stalled", "/cut"):
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(model.stat().st_size))
            self.end_headers()
            with model.open("rb") as file:
                if endpoint == "/whole":
                    shutil.copyfileobj(file, self.wfile)
                else:
                    self.wfile.write(file.read(3_000_000))
            if endpoint == "/stalled":
                closing.wait()

    with running(Handler) as server:
        try:
            yield server.url
        finally:
            closing.set()


@contextlib.contextmanager
def answering(answers):
    """Gives each request the next `(status, headers, body)`, or none for None. Also yields the requests' headers."""
    waiting, requests, closing = list(answers), [], threading.Event()

    class Handler(QuietHandler):
        def do_GET(self):
            requests.append(self.headers)
            if (answer := waiting.pop(0)) is None:
                closing.wait()
                return
            status, headers, body = answer
            self.send_response(status)
            for name, value in {
                "Access-Control-Allow-Origin": "*",
                "Access-Control-Expose-Headers": "*",
                **headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with running(Handler) as server:
        try:
            yield server.url, requests
        finally:
            closing.set()


@contextlib.contextmanager
def dead_end():
    """A proxy that refuses everything. Yields its address and the list of what was asked of it."""
    asked = []

    class Handler(QuietHandler):
        def parse_request(self):
            if super().parse_request():
                asked.append(self.path)
                self.send_error(502)
            return False

    with running(Handler) as server:
        yield server.url, asked

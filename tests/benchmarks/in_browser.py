"""Runs Python in a browser's worker, on the site's Pyodide, and prints its output. It needs only the standard library,
so it also works on a GPU host with no Playwright. The code can import `tests.benchmarks` and `tests.conformance`.

python -m tests.benchmarks.in_browser --browser chromium "import linmat; print(linmat.devices())"
"""

import argparse
import io
import json
import os
import queue
import shlex
import subprocess
import sys
import tempfile
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Starts Pyodide with linmat, and with the tests in its working directory.
LOADER = """
export async function loadLinmat(packages, options) {
  const { loadPyodide } = await import("/pyodide.mjs");
  const pyodide = await loadPyodide(options);
  await pyodide.loadPackage(["linmat", ...packages], { messageCallback() {} });
  const unpack = async (path, to) => pyodide.unpackArchive(await (await fetch(path)).arrayBuffer(), "zip", to);
  await unpack("/tests.zip");
  await unpack("/source.zip", { extractDir: pyodide.runPython("__import__('site').getsitepackages()[0]") });
  return pyodide;
}
"""

WORKER = """
import { loadLinmat } from "/loader.mjs";
const post = (path, body) => fetch(path, { method: "POST", body });
const say = (line) => {
  const request = new XMLHttpRequest();
  request.open("POST", "/line", false);
  request.send(line);
};
try {
  const pyodide = await loadLinmat(["pytest"], { stdout: say, stderr: say });
  await pyodide.runPythonAsync(CODE);
  await post("/done", "");
} catch (error) {
  await post("/done", String(error));
}
"""

TESTS = {"tests/benchmarks": "tests/benchmarks", "tests/conformance": "tests/conformance"}
# The compiled CPU kernels stay the wheel's.
SOURCE = {"playground/linmat": "linmat", "shaders": "linmat/shaders", "native": "linmat/native"}


def archive(folders, files=()):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", strict_timestamps=False) as zipped:
        for name in files:
            zipped.write(ROOT / name, name)
        for folder, place in folders.items():
            for file in (ROOT / folder).rglob("*"):
                if file.suffix in (".py", ".wgsl", ".js", ".json"):
                    zipped.write(file, place / file.relative_to(ROOT / folder))
    return "application/zip", content.getvalue()


class Handler(SimpleHTTPRequestHandler):
    extensions_map = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

    def reply(self, kind, body):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        page = self.server.pages.get(self.path)
        if page is None:
            super().do_GET()
        elif isinstance(page, Path):
            self.reply(self.guess_type(page), page.read_bytes())
        else:
            self.reply(*page)

    def do_POST(self):
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.reply("text/plain", (self.server.on_post(self.path, text) or "").encode())

    def log_message(self, *arguments):
        pass


def add_arguments(parser):
    parser.add_argument("--browser", required=True, help="a Chromium command, with the flags that reach your GPU")
    parser.add_argument("--pyodide", default=ROOT / "lite/_output/static/pyodide", help="default: from `make site`")
    parser.add_argument("--source", action="store_true", help="lay the checkout's Python and shaders over the wheel")


@contextmanager
def visit(arguments, pages, on_post):
    """Serves Pyodide and `pages` (a file, or a type and bytes, for each path), and yields a browser that is on "/"."""
    if not Path(arguments.pyodide, "pyodide.mjs").exists():
        raise SystemExit(f"{arguments.pyodide} holds no Pyodide. Run `make site`, or give --pyodide.")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=arguments.pyodide))
    server.on_post = on_post
    server.pages = pages | {
        "/loader.mjs": ("text/javascript", LOADER.encode()),
        "/tests.zip": archive(TESTS, ["tests/__init__.py"]),
        "/source.zip": archive(SOURCE if arguments.source else {}),
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [f"--user-data-dir={profile}", "--no-first-run", "--disable-background-networking"]
        flags += ["--disable-component-update", "--disable-sync", "--disable-quic"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            flags.append("--no-sandbox")
        command = [*shlex.split(arguments.browser), *flags, f"http://127.0.0.1:{server.server_port}/"]
        browser = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            yield browser
        finally:
            browser.terminate()
            try:
                browser.wait(5)
            except subprocess.TimeoutExpired:
                browser.kill()
            server.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("code")
    add_arguments(parser)
    parser.add_argument("--timeout", type=float, default=600)
    arguments = parser.parse_args()

    errors = queue.Queue()
    pages = {
        "/": ("text/html", b'<script>new Worker("/worker.mjs", { type: "module" })</script>'),
        "/worker.mjs": ("text/javascript", WORKER.replace("CODE", json.dumps(arguments.code)).encode()),
    }
    with visit(arguments, pages, lambda path, text: errors.put(text) if path == "/done" else print(text, flush=True)):
        try:
            sys.exit(errors.get(timeout=arguments.timeout) or None)
        except queue.Empty:
            sys.exit("the browser did not finish in time")


if __name__ == "__main__":
    main()

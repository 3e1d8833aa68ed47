"""Serve the built site on this machine alone: `python -m lite.serve`."""

import argparse
import contextlib
import errno
import sys
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from . import FIRST_NOTEBOOK, OUTPUT

HOST = "127.0.0.1"
DEFAULT_PORT = 8000


class SiteHandler(SimpleHTTPRequestHandler):
    """The site's files."""

    # A reload must pick up a rebuilt site.
    extra_headers = {"Cache-Control": "no-cache"}  # noqa: RUF012

    # The system's table of types may lack these, and browsers refuse modules and WebAssembly of the wrong type.
    extensions_map = {  # noqa: RUF012
        ".js": "text/javascript",
        ".mjs": "text/javascript",
        ".wasm": "application/wasm",
    }

    def __init__(self, *args: Any) -> None:
        super().__init__(*args, directory=str(OUTPUT))

    def end_headers(self) -> None:
        for name, value in self.extra_headers.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, so that the address stays on the screen."""


class Server(ThreadingHTTPServer):
    # JupyterLab asks for its modules in a burst, which overflows the default backlog of 5.
    request_queue_size = 128

    def __init__(self, handler: type[BaseHTTPRequestHandler], port: int = 0) -> None:
        super().__init__((HOST, port), handler)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.server_port}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A browser that drops a connection is no fault.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


def notebook_url(site_url: str, notebook: str) -> str:
    return f"{site_url}/lab/index.html?path={notebook}"


def listen(port: int) -> Server:
    """Listen on `port`, or on a free one if that is taken."""
    try:
        return Server(SiteHandler, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    print(f"Port {port} is taken; using a free one.")
    return Server(SiteHandler)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lite.serve", description="Serve lite/_output.")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s, or a free one if taken")
    port = parser.parse_args().port
    if not OUTPUT.exists():
        sys.exit("There is no site yet. Run `make site` first.")
    try:
        server = listen(port)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port}: {error}")
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"\n    Landing page:    {server.url}/\n    First notebook:  {notebook_url(server.url, FIRST_NOTEBOOK)}")
        print("\nOpen one in your browser. Ctrl-C stops the server.", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()

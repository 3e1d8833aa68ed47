"""A loopback stand-in for Pyodide's distribution and for PyPI, with tiny packages under the real names."""

import contextlib
import hashlib
import io
import json
import threading
import zipfile
from dataclasses import dataclass, field

from jupyterlite_pyodide_kernel.constants import PYODIDE_CDN_URL
from lite import OUTPUT

from . import servers

LOCK = "static/pyodide/pyodide-lock.json"
PYPI = "https://pypi.org/simple"
# Like the real one, it imports matplotlib only when it is asked for a plot.
PANDAS = """
import dateutil, numpy, pytz

def plot():
    try:
        import matplotlib
    except ImportError:
        raise ImportError("matplotlib is required for plotting") from None
    return matplotlib.NAME
"""
ON_PYPI = {
    "greeter": ("py3-none-any", ["polite>=1", "toolz"]),
    "polite": ("py3-none-any", []),
    "loner": ("py3-none-any", []),
    "desktop": ("cp314-cp314-manylinux_2_28_x86_64", []),
}
REDIRECT = """{
    const usual = fetch;
    globalThis.fetch = (resource, options) => {
        const address = String(resource.url ?? resource);
        const local = address.replace(%r, "%s/pyodide").replace(%r, "%s/simple");
        return usual(local === address ? resource : local, options);
    };
}"""


def wheel(name, version, modules, requires=()):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    files = {f"{module}.py": f"NAME = {name!r}\n{PANDAS * (module == 'pandas')}" for module in modules}
    files |= {f"{folder}/METADATA": "\n".join(["Metadata-Version: 2.1", *headers]), f"{folder}/RECORD": ""}
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return data.getvalue()


@dataclass
class Indexes:
    """`state` is "online", "offline" or "silent". `asked` gains the name of each package that is asked for."""

    state: str = "online"
    asked: list = field(default_factory=list)
    prelude: str = ""
    """Sends the kernel's requests for the two hosts here."""


@contextlib.contextmanager
def serving(host):
    """Also gives `host` the site's lock file with the stand-ins' checksums."""
    indexes, files, closing = Indexes(), {}, threading.Event()

    class Handler(servers.QuietHandler):
        def do_GET(self):
            indexes.asked.append(self.path.split("/")[2].partition("-")[0].lower())
            if indexes.state == "silent":
                closing.wait()
            elif indexes.state == "online":
                self.send_response(200 if self.path in files else 404)
                self.send_header("Access-Control-Allow-Origin", "*")
                self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
                self.end_headers()
                self.wfile.write(files.get(self.path, b""))

    with servers.running(Handler) as server:
        lock = json.loads((OUTPUT / LOCK).read_text())
        for name, entry in lock["packages"].items():
            if entry["file_name"].startswith(f"{PYODIDE_CDN_URL}/"):
                data = wheel(name, entry["version"], entry["imports"])
                files[entry["file_name"].replace(PYODIDE_CDN_URL, "/pyodide")] = data
                entry["sha256"] = hashlib.sha256(data).hexdigest()
        host.replaced[LOCK] = json.dumps(lock).encode()

        for name, (tag, requires) in ON_PYPI.items():
            file, data = f"{name}-1.0-{tag}.whl", wheel(name, "1.0", [name], requires)
            digests = {"sha256": hashlib.sha256(data).hexdigest()}
            listed = [{"filename": file, "url": f"{server.url}/files/{file}", "hashes": digests}]
            page = {"meta": {"api-version": "1.1"}, "name": name, "versions": ["1.0"], "files": listed}
            files |= {f"/files/{file}": data, f"/simple/{name}/": json.dumps(page).encode()}

        indexes.prelude = REDIRECT % (PYODIDE_CDN_URL, server.url, PYPI, server.url)
        try:
            yield indexes
        finally:
            closing.set()

"""Calls a contender's functions in a worker of the browser, and replaces a browser that hangs or dies."""

import json
import queue
import time
from contextlib import ExitStack
from pathlib import Path

from .. import cases, in_browser

HERE = Path(__file__).parent
# A contender that hangs this often in a row would only use up the rest of the run.
PATIENCE = 2


class ContenderError(Exception):
    pass


class Remote(ExitStack):
    def __init__(self, arguments):
        super().__init__()
        self.arguments, self.browser = arguments, None
        self.hangs, self.given_up = {}, {}
        self.pages = {
            "/": ("text/html", b'<script type="module" src="/bench/page.mjs"></script>'),
            **{f"/bench/{file.name}": file for file in HERE.glob("*.mjs")},
            **{f"/peers/{file.parent.name}/{file.name}": file for file in arguments.peers.glob("*/*")},
            **{f"/pool/{d}": ("application/octet-stream", cases.pool(d).tobytes()) for d in ("float32", "float16")},
        }

    def _start(self):
        # Each browser has its own queues, so that a late answer cannot pass for another's.
        requests, answers = self.requests, self.answers = queue.Queue(), queue.Queue()

        def exchange(_, answer):
            if answer:
                answers.put(json.loads(answer))
            return requests.get()

        self.browser = self.enter_context(in_browser.visit(self.arguments, self.pages, exchange))

    def call(self, module, function, *arguments):
        """`function` of `module`.mjs. Only one module has a worker at a time, so the others hold no GPU memory."""
        if module in self.given_up:
            raise ContenderError(self.given_up[module])
        if self.browser is None:
            self._start()
        self.requests.put(json.dumps({"module": module, "name": function, "args": arguments}))
        deadline = time.monotonic() + self.arguments.timeout
        while time.monotonic() < deadline and self.browser.poll() is None:
            try:
                answer = self.answers.get(timeout=0.2)
            except queue.Empty:
                continue
            self.hangs[module] = 0
            if "error" in answer:
                raise ContenderError(answer["error"])
            return answer["value"]
        status, self.browser = self.browser.poll(), None
        self.close()
        reason = f"no answer in {self.arguments.timeout:g} s" if status is None else f"the browser exited with {status}"
        self.hangs[module] = self.hangs.get(module, 0) + 1
        if self.hangs[module] == PATIENCE:
            self.given_up[module] = f"not tried, after {PATIENCE} calls in a row ended with: {reason}"
        raise ContenderError(reason)

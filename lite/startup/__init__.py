"""Adjusts the site's kernel as it starts. It runs in the browser, and nothing in the build imports it."""

from typing import Any

from IPython import get_ipython

from . import interrupts, packages


def adjust() -> None:
    shell = get_ipython()
    shell.Completer.use_jedi = False
    packages.install(shell)
    stopper = interrupts.Stopper(shell)
    run = shell.kernel.run

    async def run_cell(code: str) -> dict[str, Any]:
        return await stopper.watch(packages.explained(run(code)))

    shell.kernel.run = run_cell

"""Adjusts the site's kernel as it starts. It runs in the browser, and nothing in the build imports it."""

from typing import Any, NoReturn

from IPython import get_ipython
from IPython.core.error import UsageError

from . import interrupts, packages


def _no_shell(command: str, **options: Any) -> NoReturn:
    raise UsageError(f"A browser has no shell to run `{command}`. Python's os and pathlib work, and so does %pip.")


def adjust() -> None:
    shell = get_ipython()
    shell.Completer.use_jedi = False
    shell.system = shell.getoutput = _no_shell
    # The kernel would only print these, and Run All would go on as if the cell had worked.
    shell.show_usage_error = lambda error: shell._showtraceback(UsageError, error, [f"UsageError: {error}"])
    packages.install(shell)
    stopper = interrupts.Stopper(shell)
    run = shell.kernel.run

    async def run_cell(code: str) -> dict[str, Any]:
        return await stopper.watch(packages.explained(run(code)))

    shell.kernel.run = run_cell

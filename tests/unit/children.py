"""Runs code in a fresh Python, for faults that would end or spoil the process of the tests."""

import os
import subprocess
import sys
import textwrap


def command(*code):
    return [sys.executable, "-c", "\n".join(map(textwrap.dedent, code))]


def output_of(*code, **variables):
    """The words that the code prints. It must end well, and write nothing to stderr."""
    done = subprocess.run(command(*code), env=os.environ | variables, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stderr) == (0, ""), f"exit status {done.returncode}\n{done.stderr}"
    return done.stdout.split()

"""`linmat chat` and `linmat quantize`. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.errors import ArgumentError
from .loading import load
from .model import Model
from .quality import divergence
from .sampling import Sampling
from .text import read_text


def _text_of(file: str | None) -> str | None:
    text = None if file is None else read_text(Path(file))
    if text is not None and not text.strip():
        raise ArgumentError(f"{file} holds no text.")
    return text


def _questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if question := line.removeprefix("\ufeff").strip():
            yield question


def chat(
    source: str,
    bits: int | None,
    calibration: str | None,
    device: str | None,
    quiet: bool,
    system: str | None,
    **options: Any,
) -> None:
    Sampling.checked("chat", options["temperature"], options["top_k"], options["top_p"], 1)
    model = load(source, bits=bits, calibration=_text_of(calibration), device=device, progress=not quiet)
    if not quiet:
        print(f"{model}\nCtrl-C stops an answer. At the prompt, it ends the chat.", file=sys.stderr)
    messages = [] if system is None else [{"role": "system", "content": system}]
    for question in _questions():
        messages.append({"role": "user", "content": question})
        try:
            answer = model.chat(messages, **options)
        except ArgumentError as error:
            # One paste that is too long should not cost the conversation.
            if not sys.stdin.isatty():
                raise
            print(f"linmat: {error}", file=sys.stderr)
            messages.pop()
            continue
        try:
            for piece in answer:
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        print(flush=True)
        messages.append({"role": "assistant", "content": answer.text})
        if not quiet:
            cut = f", cut off by the {answer.finish_reason} limit" * (answer.finish_reason in ("length", "context"))
            print(f"[{len(answer.ids)} tokens, {answer.tokens_per_second:.0f} a second{cut}]", file=sys.stderr)


def quantize(
    source: str, out: str, bits: int, calibration: str | None, report: str | None, device: str | None, quiet: bool
) -> None:
    samples, held_out, target = _text_of(calibration), _text_of(report), Path(out)
    if samples is not None and samples == held_out:
        raise ArgumentError("--report is the calibration text, which would flatter the result. Give other text.")
    if not target.parent.is_dir():
        raise ArgumentError(f"cannot write {out}: the folder {target.parent} does not exist.")
    if target.exists() and Path(source).exists() and target.samefile(source):
        raise ArgumentError(f"{out} is the model itself. Write to another place.")
    model = load(source, bits=bits, calibration=samples, device=device, progress=not quiet)
    model.save(target)
    print(f"{out}: {model.nbytes / 1e6:.1f} MB of weights in {bits} bits", flush=True)
    if held_out is not None:
        reference: Model = load(source, device=device, progress=not quiet)
        print(f"The original: {reference.nbytes / 1e6:.1f} MB")
        print(f"KL divergence from it on {report}: {divergence(reference, model, held_out):.3g} nats")

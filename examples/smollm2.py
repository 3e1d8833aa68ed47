"""How far SmolLM2's predictions move when its block linears become `QuantizedLinear`, with and without rotation.

pip install torch transformers
python examples/smollm2.py TEXT_FILE
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import linmat as lm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Setting(NamedTuple):
    title: str
    bits: int
    activation_bits: int | None
    group_size: int | None


SETTINGS = {
    "w8a8": Setting("8-bit weights and activations, per row", 8, 8, None),
    "w4a4": Setting("4-bit weights and activations, groups of 64", 4, 4, 64),
    "w4": Setting("4-bit weights only, groups of 64", 4, None, 64),
}
ROTATIONS: dict[str, bool | int] = {"No rotation": False, "Blocks of 64": 64, "Full width": True}


def log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def kl_divergence(reference: NDArray[Any], logits: NDArray[Any]) -> float:
    """KL(reference ‖ logits) in nats, averaged over positions. Both are (positions, vocabulary)."""
    pairs = zip(map(log_softmax, reference), map(log_softmax, logits), strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs]))


def perplexity(logits: NDArray[Any], ids: Sequence[int]) -> float:
    """Each position's logits predict the next id."""
    return float(np.exp(-np.mean([log_softmax(row)[id_] for row, id_ in zip(logits[:-1], ids[1:], strict=True)])))


def block_linears(model: Any) -> list[Any]:
    """The linears of a Llama-like model's blocks. The embedding and the output head stay in float32."""
    import torch

    return [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]


def _forward(layer: lm.QuantizedLinear, x: Any) -> Any:
    return layer(x.detach())


@contextmanager
def quantized(
    linears: Sequence[Any], setting: Setting, rotate: bool | int, seed: int = 0, device: str = "cpu"
) -> Iterator[None]:
    """Inside the block, a `QuantizedLinear` does the work of each `torch.nn.Linear`."""
    try:
        for index, linear in enumerate(linears):
            layer = lm.QuantizedLinear.from_weights(
                linear.weight.detach(),
                None if linear.bias is None else linear.bias.detach(),
                bits=setting.bits,
                group_size=setting.group_size,
                activation_bits=setting.activation_bits,
                rotate=rotate,
                seed=seed * len(linears) + index,
                device=device,
            )
            linear.forward = partial(_forward, layer)
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)


def logits_of(model: Any, ids: Sequence[int]) -> NDArray[np.float32]:
    import torch

    with torch.no_grad():
        return np.asarray(model(torch.tensor([ids]), use_cache=False).logits[0].numpy())


def report(model: Any, ids: Sequence[int], settings: Sequence[Setting], seed: int, device: str) -> Iterator[str]:
    """The lines of a Markdown table of KL divergences, each as soon as it is measured."""
    reference, linears = logits_of(model, ids), block_linears(model)
    yield f"{len(linears)} linears, {len(ids)} tokens, float32 perplexity {perplexity(reference, ids):.2f}\n"
    yield f"| KL divergence | {' | '.join(ROTATIONS)} |"
    yield "|---" * (1 + len(ROTATIONS)) + "|"
    for setting in settings:
        cells = [setting.title]
        for rotate in ROTATIONS.values():
            with quantized(linears, setting, rotate, seed, device):
                cells.append(f"{kl_divergence(reference, logits_of(model, ids)):#.3g}")
        yield f"| {' | '.join(cells)} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="KL divergence of a quantised SmolLM2 from the float32 model.")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder (%(default)s)")
    parser.add_argument("--tokens", type=int, default=1024, help="how many of the text's first tokens (%(default)s)")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seed", type=int, default=0, help="of the rotations' signs (%(default)s)")
    parser.add_argument("--device", default="cpu", help="where the quantised layers run (%(default)s)")
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids[: max(options.tokens, 0)]
    if len(ids) < 2:
        parser.error(f"at least 2 tokens are needed, and the text and --tokens leave {len(ids)}")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    for line in report(model, ids, [SETTINGS[name] for name in options.settings], options.seed, options.device):
        print(line, flush=True)


if __name__ == "__main__":
    main()

"""The size and the quality of a Hugging Face language model in linmat's packed layers, as a Markdown table.

pip install torch transformers
python examples/quantize_model.py TEXT_FILE... [--model NAME] [--calibration TEXT_FILE]

The method is llama-perplexity's: the text is cut into chunks, and the KL divergence from the float32 model is averaged
over the second half of each.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import linmat as lm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Setting(NamedTuple):
    title: str
    bits: int
    recipe: str
    calibrated: bool


SETTINGS = {
    "nearest": Setting('`bits=4, recipe="nearest"`', 4, "nearest", False),
    **{f"{n}-no-data": Setting(f"`bits={n}`, no calibration", n, "best", False) for n in (2, 3, 4, 5, 6, 8)},
    **{f"{n}": Setting(f"`bits={n}`, calibrated", n, "best", True) for n in (2, 3, 4, 5, 6, 8)},
}


class TextError(ValueError):
    """A text cannot be read, or is too short."""


def read_text(path: Path) -> str:
    """The same text with or without a byte-order mark, and whatever ends its lines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.") from None


def python_reference() -> str:
    """The language reference that comes with Python, without its repeats: some 90,000 tokens that need no download."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def chunks_of(tokenizer: Any, text: str, name: str, length: int, count: int, *, spread: bool = False) -> list[Any]:
    """Up to `count` tensors [1, length] of ids: the text's first, or with `spread`, from all over it."""
    import torch

    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    available = len(ids) // length
    if not available:
        raise TextError(f"{name} has {len(ids)} tokens, and a chunk needs {length}. Give more text, or less --length.")
    count = min(count, available)
    starts = [length * (index * available // count if spread else index) for index in range(count)]
    chunks = [torch.tensor([ids[start : start + length]]) for start in starts]
    # A model that was trained with a first token of its own needs it in every chunk.
    if tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        for chunk in chunks:
            chunk[0, 0] = tokenizer.bos_token_id
    return chunks


def load_model(name: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return with_linears(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval())


def with_linears(model: Any) -> Any:
    """GPT-2 and its kin hold their weights transposed, in a class of transformers' own. These become `nn.Linear`."""
    import torch

    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "Conv1D":
                linear = torch.nn.Linear(*child.weight.shape, device="meta")
                linear.weight, linear.bias = torch.nn.Parameter(child.weight.detach().T.contiguous()), child.bias
                setattr(parent, name, linear.train(child.training))
    return model


def predictions(model: Any, chunk: Any) -> Any:
    """Log probabilities [positions, vocabulary], where half a chunk is context and a next token exists."""
    import torch

    with torch.no_grad():
        return model(chunk, use_cache=False).logits[0, chunk.shape[1] // 2 : -1].float().log_softmax(1)


def kl_divergence(reference: Any, other: Any) -> float:
    """KL(reference ‖ other) in nats, averaged over positions. Both are log probabilities."""
    terms = reference.exp() * (reference - other)
    return float(terms.masked_fill_(reference.isneginf(), 0).sum(1).mean())


def nbytes(module: Any) -> int:
    """All that the module holds, with shared tensors once."""
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def bits_a_block_weight(model: Any) -> float:
    """Of the packed layers other than the embeddings and the head: codes, scales, gains and signs, but no bias."""
    tables = {module.table for module in model.modules() if isinstance(module, lm.torch.QuantizedEmbedding)}
    others = {*tables, model.get_output_embeddings()}
    layers = [each for each in model.modules() if isinstance(each, lm.torch.QuantizedLinear) and each not in others]
    size = sum(nbytes(layer) - (0 if layer.bias is None else 4 * layer.out_features) for layer in layers)
    weights = sum(layer.in_features * layer.out_features for layer in layers)
    return float(8 * size / weights) if weights else float("nan")


def quantize(model: Any, setting: Setting, calibration: Sequence[Any], seed: int) -> None:
    """The embedding and the output head get 8 bits, whether or not they are tied."""
    common: dict[str, Any] = {"embedding_bits": 8, "seed": seed, "progress": sys.stderr.isatty()}
    head = model.get_output_embeddings()
    is_tied = head.weight is model.get_input_embeddings().weight
    skip = [name for name, module in model.named_modules() if module is head and not is_tied]
    batches = calibration if setting.calibrated else None
    lm.torch.quantize(model, bits=setting.bits, recipe=setting.recipe, calibration=batches, skip=skip, **common)
    if skip:
        lm.torch.quantize(model, bits=8, recipe="best", **common)


def report(
    load: Callable[[], Any],
    texts: Mapping[str, Sequence[Any]],
    calibration: Sequence[Any],
    settings: Sequence[Setting],
    seed: int,
) -> Iterator[str]:
    """The lines of the table, each as soon as it is measured. `load` gives a new float32 model."""
    import torch

    model = load()
    counts = ", ".join(f"{len(chunks)} of {name}" for name, chunks in texts.items())
    yield f"{nbytes(model) / 1e6:.0f} MB in float32. Chunks: {counts}, {len(calibration)} for calibration.\n"
    titles = ["Setting", "Bits a block weight", "MB in all", *(f"KL, {name}" for name in texts), "Seconds (CPU)"]
    yield f"| {' | '.join(titles)} |"
    yield "|---" * len(titles) + "|"
    # The float model's predictions can be larger than the model, so they wait on disk.
    with tempfile.TemporaryDirectory() as folder:
        files = [
            {Path(folder, f"{i}-{j}"): chunk for j, chunk in enumerate(each)} for i, each in enumerate(texts.values())
        ]
        for text in files:
            for path, chunk in text.items():
                torch.save(predictions(model, chunk), path)
        for setting in settings:
            del model
            model = load()
            wall, cpu = time.perf_counter(), time.process_time()
            quantize(model, setting, calibration, seed)
            seconds = f"{time.perf_counter() - wall:.0f} ({time.process_time() - cpu:.0f})"
            cells = [setting.title, f"{bits_a_block_weight(model):.2f}", f"{nbytes(model) / 1e6:.1f}"]
            for text in files:
                each = [kl_divergence(torch.load(path), predictions(model, chunk)) for path, chunk in text.items()]
                cells.append(f"{sum(each) / len(each):#.3g}")
            yield f"| {' | '.join(cells)} | {seconds} |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Size and KL divergence of a language model in linmat's packed layers."
    )
    parser.add_argument("texts", nargs="+", type=Path, help="UTF-8 text files to score")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder (%(default)s)")
    parser.add_argument("--calibration", type=Path, help="another UTF-8 text file (Python's language reference)")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["nearest", "4-no-data", "4", "5", "3"])
    parser.add_argument("--length", type=int, default=512, help="tokens in a chunk (%(default)s)")
    parser.add_argument("--chunks", type=int, default=8, help="how many of each text's first are scored (%(default)s)")
    parser.add_argument("--calibration-chunks", type=int, default=32, help="how many are used (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of the rotations' signs (%(default)s)")
    options = parser.parse_args(arguments)
    if options.length < 4 or min(options.chunks, options.calibration_chunks) < 1:
        parser.error("--length must be at least 4, and --chunks and --calibration-chunks at least 1")
    try:
        for line in _lines(options):
            print(line, flush=True)
    except (TextError, lm.LinmatError, OSError) as error:
        parser.error(str(error))


def _lines(options: argparse.Namespace) -> Iterator[str]:
    texts = {str(path): read_text(path) for path in options.texts}
    other = python_reference() if options.calibration is None else read_text(options.calibration)
    if other in texts.values():
        raise TextError("the calibration text is also scored, which would flatter the result. Give another one.")

    from transformers import AutoConfig, AutoTokenizer

    limit = getattr(AutoConfig.from_pretrained(options.model), "max_position_embeddings", None) or options.length
    if limit < options.length:
        raise TextError(f"{options.model} reads at most {limit} tokens at a time. Pass --length {limit}.")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    scored = {name: chunks_of(tokenizer, text, name, options.length, options.chunks) for name, text in texts.items()}
    name = str(options.calibration or "the calibration text")
    calibration = chunks_of(tokenizer, other, name, options.length, options.calibration_chunks, spread=True)
    settings = [SETTINGS[name] for name in options.settings]
    return report(lambda: load_model(options.model), scored, calibration, settings, options.seed)


if __name__ == "__main__":
    main()

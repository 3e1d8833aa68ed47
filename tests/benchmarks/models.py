"""Tokens a second through `generate`, text included, against the memory's bandwidth and PyTorch's CUDA graph.

python -m tests.benchmarks.models --device cuda [--shape 8b] [--model NAME] [--profile]
python -m tests.benchmarks.in_browser --browser chromium "from tests.benchmarks import models; models.run('webgpu')"

Without --model the weights are random, in the layers and formats that `lm.models.load(..., bits=4)` makes.
"""

import argparse
import functools
import statistics
import time

import numpy as np

import linmat as lm
from linmat.core.packing import Packed
from linmat.models import config as configs
from linmat.models.decoder import Batch, Block, Decoder, new_cache
from linmat.models.parts import Norm
from linmat.models.text import Text

from ..conformance.small_models import byte_tokenizer, finished
from .timing import seconds_within

KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {"135m": (49152, 576, 1536, 30, 9, 3), "8b": (128256, 4096, 14336, 32, 32, 8)}
NEW_TOKENS, PROMPT_TOKENS = 128, 512


def random_model(shape, device, bits=4):
    settings = dict(zip(KEYS.split(), SHAPES[shape], strict=True))
    config = configs.from_json({"model_type": "llama", "tie_word_embeddings": shape == "135m", **settings})
    rng = np.random.default_rng(0)

    def layers(rows, width, pack):
        """A maker of layers, each in memory of its own on a GPU. A few packed rows repeat, to keep the set-up short."""
        sample, picks = (
            pack(rng.standard_normal((64, width), np.float32) / width**0.5)._contents(),
            rng.integers(0, 64, rows),
        )
        op = sample.op._replace(weight_shape=(rows, width))

        def repeated():
            packed = Packed(*(None if part is None else part[picks] for part in sample.packed))
            return sample._replace(op=op, packed=packed)

        # GPUs' layers share their copy on the host, which for the 8B shape would not fit in a browser.
        contents = repeated if device.kind == "cpu" else functools.cache(repeated)
        return lambda: lm.QuantizedLinear._on(device)._holding(contents())

    def by_recipe(bits):
        return lambda weight: lm.quantize(weight, bits=bits, device="cpu")

    def as_table(weight):
        return lm.Embedding.from_weights(weight, bits=8, device="cpu")._head

    shapes = {name: (sum(rows for rows, _ in each), each[0][1]) for name, each in config.layer_shapes().items()}
    makers = {name: layers(*size, by_recipe(bits)) for name, size in shapes.items()}
    makers |= dict.fromkeys(config.norm_widths(), lambda: Norm(np.ones(config.width), config.eps))
    blocks = [Block(**{name: make() for name, make in makers.items()}) for _ in range(config.blocks)]
    embedding = lm.Embedding.from_linear(layers(config.vocabulary, config.width, as_table)())
    head = None if config.tied else layers(config.vocabulary, config.width, by_recipe(8))()
    tokenizer = byte_tokenizer()
    tokenizer["model"]["vocab"] |= {f"word{id}": id for id in range(257, config.vocabulary)}
    return lm.models.Model(
        Decoder(config, embedding, blocks, makers["mlp_norm"](), head), Text(tokenizer, None, {}, [])
    )


def median_seconds(work, runs=3):
    work()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_bandwidth(device):
    """Bytes read and written a second."""
    source, target = (lm.zeros(1 << 26, "float32", device) for _ in range(2))

    def copy(_):
        target[...] = source

    return 2 * source.nbytes / seconds_within(0.1, copy, lambda: lm.synchronize(device))


def torch_graph_rate(config):
    """The same decoder in float16, with stacked layers, one CUDA graph a token, and no text or read-back."""
    import torch
    from torch.nn import functional

    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.float16) / shape[-1] ** 0.5

    sizes = [(sum(rows for rows, _ in each), each[0][1]) for each in config.layer_shapes().values()]
    heads, shared, size, capacity = config.heads, config.kv_heads, config.head_width, 256
    blocks = [[*(random(*each) for each in sizes), random(2, 1, shared, capacity, size)] for _ in range(config.blocks)]
    table, gain, turns = random(config.vocabulary, config.width), random(config.width), random(capacity, 2, size)
    token, position = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))
    places = torch.arange(capacity, device="cuda")[None]

    def step():
        x, (cos, sin), mask = table[token], turns[position][0], places <= position
        for qkv, output, gate_up, down, cache in blocks:
            rows = functional.linear(functional.rms_norm(x, gain.shape, gain), qkv).view(1, -1, 1, size)
            turned = rows[:, :-shared] * cos + rows[:, :-shared].roll(size // 2, -1) * sin
            cache[0].index_copy_(2, position, turned[:, heads:])
            cache[1].index_copy_(2, position, rows[:, -shared:])
            mixed = functional.scaled_dot_product_attention(turned[:, :heads], *cache, mask, enable_gqa=True)
            x = x + functional.linear(mixed.reshape(1, -1), output)
            gate, up = functional.linear(functional.rms_norm(x, gain.shape, gain), gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        token.copy_(functional.linear(functional.rms_norm(x, gain.shape, gain), table).argmax(-1))
        position.add_(1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def answer():
        position.zero_()
        for _ in range(NEW_TOKENS):
            graph.replay()
        torch.cuda.synchronize()

    return NEW_TOKENS / median_seconds(answer)


def show_profile(model):
    """Where a token's time goes. Each part of a step is replayed by itself, through all the blocks' weights."""
    decoder, config, device = model.decoder, model.config, model.device
    position, length = (lm.asarray([count], "int32", device) for count in (NEW_TOKENS - 1, NEW_TOKENS))
    batch, rng = Batch(config, position, length), np.random.default_rng(2)
    x, heads = lm.asarray(rng.standard_normal((1, config.width)), "float32", device), batch.qkv.transpose(1, 0, 2)
    caches = [new_cache(config, 1024, device) for _ in decoder.blocks]
    for block, cache in zip(decoder.blocks, caches, strict=True):
        block(x.copy(), cache, batch)
    gate, up, scores = batch.gate_up[:, : config.mlp_width], batch.gate_up[:, config.mlp_width :], decoder.logits(x)
    gathered, norm, rows = batch.gathered.reshape(1, -1), decoder.norm.on(device), x.copy()
    parts = {
        "qkv": lambda block, _: block.qkv(x, norm=norm, out=batch.qkv.reshape(1, -1)),
        "rope": lambda _, cache: lm.rope_and_cache(heads, position, cache),
        "attention": lambda _, cache: lm.attention(heads[: config.heads], cache[0], cache[1], length=length),
        "output": lambda block, _: block.output(gathered, residual=x, out=batch.midway),
        "gate_up": lambda block, _: block.gate_up(x, norm=norm, out=batch.gate_up),
        "down": lambda block, _: block.down(up, gate=gate, residual=x, out=batch.midway),
        "a block": lambda block, cache: block(rows, cache, batch),
        "head, once": lambda *_: decoder.logits(x, out=scores),
        "argmax, once": lambda *_: scores.argmax(),
    }
    for name, part in parts.items():
        with lm.profile() as profile:
            part(decoder.blocks[0], caches[0])
        steps = [*zip(decoder.blocks, caches, strict=True)] * (1 if "once" in name or "block" in name else 4)

        def through_blocks(_, part=part, steps=steps):
            for step in steps:
                part(*step)

        replay = lm.capture(through_blocks, x)
        seconds = seconds_within(0.04, lambda _, replay=replay: replay(x), lambda: lm.synchronize(device))
        print(f"  {name:12} {1e6 * seconds / len(steps):7.1f} µs  {profile.calls[-1].kernel}", flush=True)


def run(device, shape="135m", source=None, profile=False):
    device = lm.zeros(1, device=device).device
    model = lm.models.load(source, bits=4, device=device) if source else random_model(shape, device)
    print(f"{model}, {device.description}", flush=True)
    rng, answers = np.random.default_rng(1), []

    def answer(prompt_tokens, new_tokens, **options):
        # A new prompt each time, or the caches would hold it already.
        prompt = rng.integers(300, 30000, prompt_tokens).tolist()
        answers.append((prompt, finished(model.generate(prompt, max_new_tokens=new_tokens, stop_ids=[], **options))))

    rate = NEW_TOKENS / median_seconds(lambda: answer(16, NEW_TOKENS))
    prompt, ids = answers[-1]
    scores = model.logits(prompt + ids[:-1])[len(prompt) - 1 :].numpy()
    shortfall = (scores.max(1) - scores[range(NEW_TOKENS), ids]).max() / np.abs(scores).max()
    assert shortfall < 0.02, f"a generated token is {shortfall:.3f} short of the best score"
    decoder = model.decoder
    read_a_token = model.nbytes - (0 if decoder.head is None else decoder.embedding.nbytes)
    read, copied = rate * read_a_token, copy_bandwidth(device)
    print(f"Generating: {rate:.0f} tokens a second, {read / copied:.3f} of a copy's {copied / 1e9:.0f} GB/s")
    print(
        f"Reading {PROMPT_TOKENS}: {PROMPT_TOKENS / median_seconds(lambda: answer(PROMPT_TOKENS, 1)):.0f}", flush=True
    )
    if shape == "135m":
        for options in ({"top_k": 40}, {"top_p": 0.9}):
            seconds = median_seconds(lambda options=options: answer(16, NEW_TOKENS, temperature=0.8, **options), 1)
            print(f"Sampling with {options}: {NEW_TOKENS / seconds:.0f}", flush=True)
    if profile:
        show_profile(model)
    return model, rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--shape", choices=SHAPES, default="135m")
    parser.add_argument("--model", help="a real model, to be packed in 4 bits")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--torch", action="store_true", help="time PyTorch on CUDA too")
    options = parser.parse_args()
    model, rate = run(options.device, options.shape, options.model, options.profile)
    if options.torch:
        peer = torch_graph_rate(model.config)
        print(f"PyTorch, float16 under a CUDA graph: {peer:.0f}, so linmat is {rate / peer:.2f} ×")


if __name__ == "__main__":
    main()

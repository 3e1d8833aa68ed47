"""Tokens a second of llama.cpp and of wllama, its build for browsers, on random Q4_0 weights of SmolLM2-135M's shape.

python -m tests.benchmarks.model_peers --llama-bench "llama-bench -ngl 99"
python -m tests.benchmarks.model_peers --wllama FOLDER --browser chromium

FOLDER is `esm` in npm's @wllama/wllama. As in llama.cpp's own files, the embedding is in Q8_0.
"""

import argparse
import json
import queue
import shlex
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from ..conformance.small_models import byte_letters
from .in_browser import ROOT, visit
from .models import NEW_TOKENS, PROMPT_TOKENS, SHAPES

# Each letter of a prompt is one token.
PAGE = f"""<script type="module">
import {{ Wllama }} from "/wllama.js";
const post = (path, body) => fetch(path, {{ method: "POST", body }});
try {{
  const wllama = new Wllama({{ default: "/wllama.wasm" }});
  wllama.setCompat(null);  // Its fallback build would come from the network.
  await wllama.loadModel([await (await fetch("/model.gguf")).blob()], {{ n_ctx: 1024, n_gpu_layers: 99 }});
  const timings = async (letters, max_tokens) => {{
    const options = {{ max_tokens, temperature: 0, ignore_eos: true, cache_prompt: false }};
    return (await wllama.createCompletion({{ prompt: "x".repeat(letters), ...options }})).timings;
  }};
  await timings(16, 4);
  const generating = await timings(16, {NEW_TOKENS});
  await timings({PROMPT_TOKENS}, 1);
  const reading = await timings({PROMPT_TOKENS}, 1);
  await post("/done", `Generating ${{generating.predicted_n}}: ${{generating.predicted_per_second.toFixed(0)}}
Reading ${{reading.prompt_n}}: ${{reading.prompt_per_second.toFixed(0)}}`);
}} catch (error) {{
  await post("/done", String(error));
}}
</script>"""


def write_model(path):
    vocabulary, width, mlp_width, blocks, heads, kv_heads = SHAPES["135m"]
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(mlp_width)
    writer.add_block_count(blocks)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    # Only ASCII, since wllama raises on an answer that is not UTF-8.
    writer.add_token_list([*list(byte_letters())[:128], "ab", *(f"word{id}" for id in range(129, vocabulary))])
    writer.add_token_merges(["a b"])

    def add_matrix(name, rows, cols, kind=gguf.GGMLQuantizationType.Q4_0):
        sample = gguf.quantize(rng.standard_normal((64, cols), np.float32) / cols**0.5, kind)
        writer.add_tensor(f"{name}.weight", sample[rng.integers(0, 64, rows)], raw_dtype=kind)

    add_matrix("token_embd", vocabulary, width, gguf.GGMLQuantizationType.Q8_0)
    shared = width // heads * kv_heads
    rows = dict(attn_q=width, attn_k=shared, attn_v=shared, attn_output=width, ffn_gate=mlp_width, ffn_up=mlp_width)
    for block in range(blocks):
        for name, count in rows.items():
            add_matrix(f"blk.{block}.{name}", count, width)
        add_matrix(f"blk.{block}.ffn_down", width, mlp_width)
    for name in ["output_norm", *(f"blk.{block}.{half}_norm" for block in range(blocks) for half in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_bench(command, model):
    sizes = ["-p", str(PROMPT_TOKENS), "-n", str(NEW_TOKENS), "-r", "3"]
    output = subprocess.check_output([*shlex.split(command), "-m", model, *sizes, "-o", "json"])
    for row in json.loads(output):
        work = "Generating" if row["n_gen"] else "Reading"
        print(f"{command}. {work}: {np.median(row['samples_ts']):.0f}", flush=True)


def wllama(arguments, model):
    pages = {"/": ("text/html", PAGE.encode()), "/model.gguf": model}
    pages |= {"/wllama.js": arguments.wllama / "index.js", "/wllama.wasm": arguments.wllama / "wasm/wllama.wasm"}
    answers = queue.Queue()
    with visit(arguments, pages, lambda _, text: answers.put(text)):
        print(f"wllama. {answers.get(timeout=600)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-bench", action="append", default=[], help="a command, with any flags. It may repeat")
    parser.add_argument("--wllama", type=Path)
    parser.add_argument("--browser", default="chromium")
    parser.add_argument("--pyodide", default=ROOT / "lite/_output/static/pyodide")
    parser.set_defaults(source=False)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(model := Path(folder, "model.gguf"))
        for command in arguments.llama_bench:
            llama_bench(command, model)
        if arguments.wllama:
            wllama(arguments, model)


if __name__ == "__main__":
    main()

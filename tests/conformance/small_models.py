"""Small random language models in Hugging Face's form, and their logits in float64, with NumPy alone."""

import json

import numpy as np

import linmat as lm

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
END = 256
SIZES = {
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-5,
}


def byte_letters():
    hidden = iter(range(256, 512))
    return [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(hidden)) for b in range(256)]


def byte_tokenizer():
    """Each byte is the token of its own value."""
    plain = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "model": {"type": "BPE", "vocab": {letter: b for b, letter in enumerate(byte_letters())}, "merges": []},
        "added_tokens": [{"id": END, "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": plain,
        "decoder": plain,
    }


def write_text_files(folder):
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<end>"}))


def random_tensors(config):
    rng, width, mlp = np.random.default_rng(0), config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = config["vocab_size"], width
    block = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, rows in {"q": queries, "k": keys, "v": keys}.items():
        block[f"self_attn.{name}_proj.weight"] = rows, width
        if config["model_type"] == "qwen2":
            block[f"self_attn.{name}_proj.bias"] = (rows,)
        if config["model_type"] == "qwen3" and name != "v":
            block[f"self_attn.{name}_norm.weight"] = (config["head_dim"],)
    block |= {"self_attn.o_proj.weight": (width, queries), "mlp.down_proj.weight": (width, mlp)}
    block |= {"mlp.gate_proj.weight": (mlp, width), "mlp.up_proj.weight": (mlp, width)}
    shapes |= {
        f"model.layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in block.items()
    }
    return {
        name: (1.5 * rng.standard_normal(shape) / shape[-1] ** 0.5 + ("norm" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_model(folder, family="llama", **settings):
    """Returns the configuration and the tensors."""
    config = {"model_type": family, **SIZES, **settings}
    tensors = random_tensors(config)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    lm.save_safetensors(folder / "model.safetensors", tensors)
    write_text_files(folder)
    return config, tensors


def reference_logits(config, tensors, ids):
    tensors, count, size = {name: np.float64(t) for name, t in tensors.items()}, len(ids), config["head_dim"]
    turns = np.exp(1j * np.arange(count)[:, None] * 10000.0 ** (-np.arange(0, size, 2) / size))

    def norm(x, name):
        if f"{name}.weight" not in tensors:
            return x
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def heads(x, name):
        split = norm(linear(x, f"{name}_proj").reshape(count, -1, size), f"{name}_norm").swapaxes(0, 1)
        return split.repeat(config["num_attention_heads"] // len(split), 0)

    x = tensors["model.embed_tokens.weight"][ids]
    for block in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        q, k, v = (heads(norm(x, f"{block}.input_layernorm"), f"{block}.self_attn.{name}") for name in "qkv")
        q, k = ((each[..., : size // 2] + 1j * each[..., size // 2 :]) * turns for each in (q, k))
        weights = np.tril(np.exp((q @ k.conj().mT).real / size**0.5))
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{block}.self_attn.o_proj")
        normed = norm(x, f"{block}.post_attention_layernorm")
        gate, up = (linear(normed, f"{block}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{block}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens")


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()


def finished(stream):
    """The ids of a whole answer."""
    assert stream.text + "".join(stream) == stream.text
    return stream.ids

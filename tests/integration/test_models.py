"""Language models against transformers: a random one of each family, and the real SmolLM2."""

import numpy as np
import pytest

import linmat as lm

from ..conformance.small_models import SIZES, finished, relative_error, write_text_files
from ..conformance.targets import CPUS, SELECTED, open_target
from .pytorch import torch

transformers = pytest.importorskip("transformers")

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "smollm2": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "qwen2.5": ("qwen2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e6, "factor": 2.0}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
}
# The CPU's kernel sets, and WebGPU's limits, make no difference to the decoder.
TARGETS = [name for name in SELECTED if name == "cpu" or (name not in CPUS and "limits" not in name)] or SELECTED[:1]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_of_a_random_model(family, target, tmp_path):
    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    ids = torch.randint(0, 260, (1, 16))
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
        expected = reference(ids).logits[0].numpy()
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    write_text_files(tmp_path)
    assert relative_error(lm.models.load(tmp_path, device=open_target(target)).logits(ids[0]), expected) < 1e-4


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "Explain how a rainbow forms, in détail. 🌈"}]
    answer = lm.models.load(name, progress=False).chat(messages, max_new_tokens=64)
    ids = finished(answer)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert answer.prompt_ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # If each token is the best after those before it, then the whole is what greedy decoding gives.
    with torch.no_grad():
        scores = reference(torch.tensor([answer.prompt_ids + ids[:-1]]), logits_to_keep=64).logits[0]
    assert ids == np.argmax(scores.numpy(), 1).tolist()
    assert answer.text == tokenizer.decode(ids)

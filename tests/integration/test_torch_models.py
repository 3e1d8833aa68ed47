"""`quantize` on what transformers and accelerate do to a model."""

import copy
import importlib.util
import re
import warnings

import pytest

import linmat as lm

from .pytorch import needed, torch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:quantize. .* stay as floats")
nn, lt, close = torch.nn, lm.torch, torch.testing.assert_close

SMALL = dict(vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, pad_token_id=0, eos_token_id=1)
GATED = dict(intermediate_size=80, num_key_value_heads=2, head_dim=32)
ARCHITECTURES = {
    "llama": GATED,
    "qwen2": {**GATED, "tie_word_embeddings": True},
    "gpt2": {},
    "falcon": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "gpt_neox": {"intermediate_size": 128},
    "mixtral": {**GATED, "num_local_experts": 3},
    "gpt_oss": {**GATED, "num_local_experts": 3, "num_experts_per_tok": 2},
    "t5": {"d_ff": 128, "d_kv": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}
IDS = torch.tensor([[5, 9, 33, 70, 2]])


def auto(kind):
    return transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM


def tiny(kind):
    torch.manual_seed(0)
    return auto(kind).from_config(transformers.AutoConfig.for_model(kind, **SMALL, **ARCHITECTURES[kind])).eval()


@torch.no_grad()
def logits(model):
    return model(IDS, **({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})).logits


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_quantises_generates_saves_and_loads(kind, tmp_path, monkeypatch):
    model = tiny(kind)
    exact, size = logits(model), sum(each.nbytes for each in model.parameters())
    report = lt.report(lt.quantize(model, bits=8))
    assert report.bytes_before == size > report.bytes_after
    assert all(re.search("embedding|Router|a bias", reason) for reason in report.left.values()), str(report)
    monkeypatch.setattr("linmat.torch.quantized._dequantized", lambda _: pytest.fail("a weight was decoded"))
    assert 0 < (logits(model) - exact).norm() < 0.03 * exact.norm()
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    loaded, info = auto(kind).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert logits(loaded).equal(logits(model))
    assert loaded.generate(IDS, max_new_tokens=3).equal(model.generate(IDS, max_new_tokens=3))


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "t5"])
def test_calibrated_models_with_packed_embeddings_load(kind, tmp_path):
    model = tiny(kind)
    batch = {"input_ids": IDS, **({"decoder_input_ids": IDS} if kind == "t5" else {})}
    lt.quantize(model, bits=8, calibration=[batch], embedding_bits=8).save_pretrained(tmp_path / "first")
    auto(kind).from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert logits(auto(kind).from_pretrained(tmp_path / "second")).equal(logits(model))


@pytest.mark.parametrize("embedding_bits", [None, 8])
@pytest.mark.parametrize("part", ["model", "model.layers", "lm_head"])
def test_a_model_of_which_only_a_part_was_given_saves_and_loads(part, embedding_bits, tmp_path):
    model = tiny("qwen2")
    model.set_submodule(part, lt.quantize(model.get_submodule(part), embedding_bits=embedding_bits))
    model.save_pretrained(tmp_path)
    assert logits(auto("qwen2").from_pretrained(tmp_path)).equal(logits(model))


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_tying_again_keeps_a_packed_table(kind, tmp_path):
    model = lt.quantize(tiny(kind), embedding_bits=8)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    for each in (model, auto(kind).from_pretrained(tmp_path)):
        each.tie_weights()
        each.init_weights()
        assert logits(each).equal(expected)


def test_loading_leaves_markers_out_of_a_models_own_initialisation(tmp_path):
    config = transformers.RwkvConfig(vocab_size=96, hidden_size=64, num_hidden_layers=2, rescale_every=0)
    model = lt.quantize(transformers.RwkvForCausalLM(config).eval())
    model.save_pretrained(tmp_path)
    assert logits(auto("rwkv").from_pretrained(tmp_path)).equal(logits(model))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_layer_with_no_outputs_has_a_weight():
    assert lt.quantize(nn.Linear(64, 0)).weight.clone().shape == (0, 64)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_is_left_with_a_warning():
    with pytest.warns(UserWarning, match="ScriptModule is no linear layer"):
        lt.quantize(torch.jit.script(nn.Sequential(nn.Linear(64, 4))))


def test_quantization_config_and_loading_without_linmat(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path / "floats")
    model = auto("llama").from_pretrained(tmp_path / "floats", quantization_config=lt.LinmatConfig(bits=8))
    assert logits(model).equal(logits(lt.quantize(tiny("llama"), bits=8)))
    model.save_pretrained(tmp_path / "packed")
    base = transformers.AutoModel.from_pretrained(tmp_path / "packed")
    assert base(IDS).last_hidden_state.equal(model.model(IDS).last_hidden_state)
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "linmat")
    with pytest.raises(RuntimeError, match="mismatch"):
        auto("llama").from_pretrained(tmp_path / "packed")


def test_the_quantiser_registers_when_transformers_comes_second(monkeypatch):
    from linmat.torch import registration

    called = []
    monkeypatch.setattr(registration, "pretrained", lambda: called.append(True))
    spec = registration._AfterLoading().find_spec("transformers.quantizers.auto", transformers.quantizers.__path__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    assert called == [True]


def test_accelerates_hooks_before_and_after():
    accelerate = needed("accelerate")
    expected = logits(lt.quantize(tiny("llama")))
    assert logits(lt.quantize(accelerate.cpu_offload(tiny("llama"), "cpu"))).equal(expected)
    assert logits(accelerate.cpu_offload(lt.quantize(tiny("llama")), "cpu")).equal(expected)
    assert logits(accelerate.cpu_offload(lt.quantize(tiny("llama")), "cpu", offload_buffers=True)).equal(expected)


def test_resizing_says_what_to_do_and_changes_nothing():
    model = lt.quantize(tiny("llama"))
    with pytest.raises(lm.ArgumentError, match="Resize before"):
        model.resize_token_embeddings(100, None, False)
    assert model.resize_token_embeddings(96).weight.shape == (96, 64)
    assert lt.quantize(tiny("llama"), skip="lm_head").resize_token_embeddings(100).num_embeddings == 100


def test_what_is_left_is_named_with_its_reason():
    class Clamped(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(-1e9, 1e9)

    model = nn.ModuleDict({"plain": nn.Linear(64, 8), "clamped": Clamped(64, 64), "conv": nn.Conv1d(64, 64, 1)})
    with pytest.warns(UserWarning, match="clamped.weight: a Clamped computes"):
        lt.quantize(model, skip="conv")
    assert lt.report(model).quantized == ["plain"]
    with warnings.catch_warnings(action="error"):
        lt.quantize(model, skip=["conv", "clamped"])


@pytest.mark.parametrize("options", [{}, {"recipe": "best"}], ids=str)
def test_a_skeleton_loads_a_state(options, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 4, bias=False))

    model, x = lt.quantize(build(), **options), torch.randn(3, 64)
    with torch.device("meta"):
        skeleton = lt.quantize(build(), **options)
    with pytest.raises(RuntimeError, match="assign=True"):
        skeleton.load_state_dict(model.state_dict())
    assert skeleton.state_dict()["0.codes"].shape == (32, 32)
    lm.save_safetensors(tmp_path / "state", model.state_dict())
    for state in (model.state_dict(), lm.load_safetensors(tmp_path / "state", device="cpu")):
        loaded = copy.deepcopy(skeleton)
        loaded.load_state_dict(state, assign=True)
        assert loaded(x).equal(model(x))


@pytest.mark.parametrize("width", [4304, 70, 5])
def test_default_options_take_any_width(width):
    old, x = nn.Linear(width, 16), torch.randn(3, width)
    new = lt.quantize(old)
    assert (new.weight - old.weight).abs().max() <= old.weight.abs().max() / 13.9
    new.load_state_dict(new.state_dict())
    close(new(x), x @ new.weight.clone().T + old.bias)


def test_odd_arguments():
    layer, parts = lt.quantize(nn.Linear(64, 8)), [torch.randn(2, 64), torch.randn(3, 64)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged)
    close(list(layer(jagged).unbind()), [layer(part) for part in parts])
    for call in (lambda: lt.fwht(parts[0], 0.5), lambda: lt.fwht(jagged), lambda: lt.quantize(layer, skip=3)):
        with pytest.raises(lm.ArgumentError):
            call()


@pytest.mark.parametrize("order", [12, 20, 28, 40])
def test_transforms_of_other_orders(order):
    transform, matrix = getattr(lt, f"hadamard_transform_{order}N"), torch.from_numpy(lm.hadamard(4 * order))
    for width in (4 * order, 3 * order):
        x = torch.randn(2, width)
        close(transform(x, 0.5), 0.5 * x @ matrix[:width, :width].T)

"""Loading, bad input, streams and the commands, with small models on the CPU."""

import asyncio
import io
import json
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

import linmat as lm
from linmat import cli
from linmat.core import ram
from linmat.models import packing, session
from linmat.models.decoder import Decoder

from ..conformance import small_models
from ..conformance.small_models import END, finished, reference_logits, relative_error, write_model

PROMPT = list(b"Once upon a time")
TEXT = "The quick brown fox jumps over the lazy dog. " * 20


def load(source, **options):
    return lm.models.load(source, device="cpu", **options)


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model")
    return tmp_path / "model"


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder):
    tensors = lm.load_safetensors(folder / "model.safetensors", device="cpu")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        lm.save_safetensors(folder / file, {name: tensors[name] for name in places if places[name] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_shards_and_files_as_windows_saves_them(folder):
    expected = load(folder).logits(PROMPT).numpy()
    shard(folder)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert np.array_equal(load(folder).logits(PROMPT).numpy(), expected)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(lm.FormatError, match="lacks the shard part-1"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "3 key-value heads"),
        ({"num_hidden_layers": 3}, r"lacks the tensor 'model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"has the tensor 'model\.layers\.1"),
        ({"attention_bias": True}, r"q_proj\.bias"),
        ({"intermediate_size": 96}, r"gate_proj.*\(128, 64\).*\(96, 64\)"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(folder, changes, named):
    change_config(folder, **changes)
    with pytest.raises(lm.FormatError, match=named):
        load(folder)


def test_a_tied_model_may_hold_its_table_as_the_head(tmp_path):
    config, tensors = write_model(tmp_path, tie_word_embeddings=True)
    renamed = {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}
    lm.save_safetensors(tmp_path / "model.safetensors", renamed)
    model = load(tmp_path)
    assert model.config.tied and relative_error(model.logits(PROMPT), reference_logits(config, tensors, PROMPT)) < 1e-5


def test_weights_that_are_not_finite_are_refused_by_name(folder):
    tensors = lm.load_safetensors(folder / "model.safetensors", device="cpu")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    lm.save_safetensors(folder / "model.safetensors", tensors)
    with pytest.raises(lm.FormatError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        load(folder)


def test_bad_arguments_leave_a_model_that_works(folder):
    for options in ({"bits": 7}, {"calibration": TEXT}, {"bits": 4, "calibration": ""}, {"bits": 4, "calibration": 3}):
        with pytest.raises(lm.ArgumentError):
            load(folder, **options)
    for source in (folder / "nothing", ""):
        with pytest.raises(lm.ArgumentError, match="does not exist"):
            load(source)
    with pytest.raises(lm.FormatError, match="give its folder"):
        load(folder / "model.safetensors")
    model = load(folder)
    expected = finished(model.generate(PROMPT, max_new_tokens=5))
    hello = [{"role": "user", "content": "Hello"}]
    for prompt, message in [
        ("", "empty"),
        ("x" * 97, "97 tokens.* 96"),
        ("x" * 30_000_000, "30000000 characters.* 96"),
        ([260], "vocabulary"),
        (None, "integers"),
        (hello, "model.chat"),
    ]:
        with pytest.raises(lm.ArgumentError, match=message):
            model.generate(prompt)
    with pytest.raises(lm.ArgumentError, match="variables"):
        model.chat(hello, variables=[1])
    for options in ({"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"seed": 0.5}, {"max_new_tokens": -1}):
        with pytest.raises(lm.ArgumentError, match=next(iter(options))):
            model.generate(PROMPT, **options)
    assert finished(model.generate(PROMPT, max_new_tokens=5)) == expected


def test_an_answer_ends_for_a_stated_reason_with_whole_characters(folder):
    model = load(folder)
    whole = model.generate(PROMPT, stop_ids=[], temperature=5, seed=0)
    assert (len(finished(whole)), whole.finish_reason) == (97 - len(PROMPT), "context")
    assert whole.text == model.tokenizer.decode(whole.ids, skip_special_tokens=True)
    assert any("\x7f" < character != "\ufffd" for character in whole.text)
    stopped = model.generate(PROMPT, stop_ids=[whole.ids[6]], temperature=5, seed=0)
    assert (finished(stopped), stopped.finish_reason) == (whole.ids[: whole.ids.index(whole.ids[6])], "stop")
    none = model.generate(PROMPT, max_new_tokens=0)
    assert (finished(none), none.finish_reason) == ([], "length")


def test_seeded_streams_agree_in_bursts_in_turns_and_awaited(folder):
    model = load(folder)

    def stream(seed):
        return model.generate(PROMPT, max_new_tokens=20, temperature=1, top_k=50, top_p=0.9, seed=seed, stop_ids=[])

    async def awaited(answer):
        return "".join([piece async for piece in answer])

    expected = [finished(stream(seed)) for seed in (1, 2)]
    assert expected[0] != expected[1]
    pair = stream(1), stream(2)
    pair[0]._runs_ahead = True
    for _ in zip(*pair, strict=False):
        pass
    assert [finished(each) for each in pair] == expected
    assert asyncio.run(awaited(stream(1))) == model.tokenizer.decode(expected[0], skip_special_tokens=True)


def test_a_chat_reads_only_its_new_turn(folder, monkeypatch):
    model, read, original = load(folder), [], session.Session._read
    monkeypatch.setattr(session.Session, "_read", lambda self, x: (read.append(len(x) // 2), original(self, x)))
    messages = [{"role": "user", "content": "Hello"}]
    first = model.chat(messages, max_new_tokens=3)
    assert first.prompt_ids == [*b"<user>Hello", END, *b"<assistant>"]
    finished(first)
    messages += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "More"}]
    second = model.chat(messages, max_new_tokens=5)
    finished(second)
    assert sum(read) <= len(second.prompt_ids) - 2
    assert second.ids == finished(load(folder).chat(messages, max_new_tokens=5))


def test_an_interrupt_leaves_a_model_that_works(folder, monkeypatch):
    model = load(folder)
    expected = finished(model.generate(PROMPT, max_new_tokens=8))
    original = Decoder.read

    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "read", interrupted)
        next(model.generate("Once there was something else"))
    next(model.generate("Once"))
    assert finished(model.generate(PROMPT, max_new_tokens=8)) == expected


def test_calibration_brings_a_packed_model_closer(folder):
    reference, plain, calibrated = load(folder), load(folder, bits=3), load(folder, bits=3, calibration=TEXT)
    assert reference.nbytes == sum(t.nbytes for t in lm.load_safetensors(folder / "model.safetensors").values())
    text = "The lazy fox jumps over the quick brown dog."
    assert 0 < lm.models.divergence(reference, calibrated, text) < lm.models.divergence(reference, plain, text)
    ids = list(text.encode())
    p, q = (np.float64(lm.softmax(each.logits(ids)))[len(ids) // 2 :] for each in (reference, plain))
    assert lm.models.divergence(reference, plain, text) == pytest.approx((p * np.log(p / q)).sum(1).mean(), 1e-3)


def write_gguf(path, config, tensors, type_of, architecture=None):
    """As llama.cpp's converter does. Returns the tensors as they are after rounding."""
    family, size = config["model_type"], config["head_dim"]
    writer = gguf.GGUFWriter(path, architecture or family)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe" if family == "llama" else "qwen2")
    writer.add_token_list([*small_models.byte_letters(), "<end>", "<begin>", "ab", "[PAD]"])
    writer.add_token_types([1] * 256 + [3, 3, 1, 5])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(END)
    writer.add_bos_token_id(257)
    writer.add_chat_template(small_models.TEMPLATE)
    if family == "llama":
        writer.add_tensor("rope_freqs.weight", np.ones(size // 2, np.float32))
    names, rounded = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"]), {}
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[type_of(name) if values.ndim == 2 else "F32"]
        data = gguf.quantize(values, kind)
        rounded[name] = gguf.dequantize(data, kind)
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, size // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded


@pytest.mark.parametrize(
    ("family", "usual", "of_values"), [("llama", "Q4_0", "Q8_0"), ("qwen2", "Q5_1", "Q5_1"), ("qwen3", "F16", "F16")]
)
def test_gguf(tmp_path, family, usual, of_values):
    config, tensors = write_model(tmp_path, family, tie_word_embeddings=family != "llama")
    path = tmp_path / "model.gguf"
    rounded = write_gguf(path, config, tensors, lambda name: of_values if "v_proj" in name else usual)
    model = load(path)
    assert relative_error(model.logits(PROMPT), reference_logits(config, rounded, PROMPT)) < 1e-5
    assert hasattr(model.decoder.blocks[0].qkv, "layers") == (usual != of_values)
    assert model.tokenizer.encode("cab<end>") == [257] * (family == "llama") + [99, 258, END]
    model.save(tmp_path / "saved")
    hello = [{"role": "user", "content": "Hello"}]
    assert len({"".join(each.chat(hello, max_new_tokens=9)) for each in (model, load(tmp_path / "saved"))}) == 1
    if usual == "F16":
        assert load(path, bits=4).bits == 4
    else:
        with pytest.raises(lm.ArgumentError, match="packed already"):
            load(path, bits=4)
    write_gguf(path, config, tensors, lambda name: "F32", "phi3")
    with pytest.raises(lm.FormatError, match="phi3"):
        load(path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(lm.FormatError, match=r"give the file itself: .*model\.gguf"):
        load(tmp_path)


def test_a_part_of_a_split_gguf_file_says_how_to_join_them(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "part.gguf", "llama")
    writer.add_uint16("split.count", 3)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(lm.FormatError, match=r"split\.count = 3.*--merge"):
        load(tmp_path / "part.gguf")


@pytest.fixture
def asked(folder, tmp_path, monkeypatch):
    """The files that were asked of a stand-in for the Hub's client, which serves `folder`."""
    names, snapshot = [], tmp_path / "0123abc"
    snapshot.mkdir()

    def download(repository, name, revision):
        names.append(name)
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return shutil.copy(folder / name, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(tmp_path / "cache"))
    return names


def test_a_model_from_the_hub_is_packed_once(folder, asked, tmp_path, monkeypatch):
    shard(folder)
    expected = load("some/model", bits=4).logits(PROMPT).numpy()
    (kept,) = (tmp_path / "cache" / "models").iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert np.array_equal(load("some/model", bits=4).logits(PROMPT).numpy(), expected)
    asked.clear()
    monkeypatch.setattr(packing, "quantize", None)
    model = asyncio.run(lm.models.load_async("some/model", bits=4, device="cpu"))
    assert np.array_equal(model.logits(PROMPT).numpy(), expected)
    assert asked == ["config.json"]


def test_a_model_is_not_kept_if_the_hub_was_out_of_reach_for_a_file(asked, tmp_path, monkeypatch):
    served = huggingface_hub.hf_hub_download

    def download(repository, name, revision):
        if name == "tokenizer_config.json":
            raise LocalEntryNotFoundError("no connection")
        return served(repository, name, revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load("some/model", bits=4).bits == 4
    assert not (tmp_path / "cache" / "models").exists()


def test_a_model_that_is_too_large_is_refused_before_its_download(folder, asked, monkeypatch):
    change_config(folder, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
    monkeypatch.setattr(ram, "limit", lambda: (3_300_000_000, "a small machine"))
    with pytest.raises(lm.OutOfMemoryError, match=r"11\.3 GB.*3\.3 GB.*bits=4"):
        load("some/model")
    assert asked == ["config.json"]


def test_the_commands(folder, tmp_path, capsys, monkeypatch):
    out, samples, other = (str(tmp_path / name) for name in ("packed", "samples.txt", "other.txt"))
    (tmp_path / "samples.txt").write_text(TEXT)
    (tmp_path / "other.txt").write_text("Some other\ntext", encoding="utf-8-sig", newline="\r\n")
    command = ["quantize", str(folder), out, "--device", "cpu", "--calibration", samples, "--report"]
    assert cli.main([*command, other]) == 0
    model = load(out)
    assert (
        f"{lm.models.divergence(load(folder), model, 'Some other' + chr(10) + 'text'):.3g} nats"
        in capsys.readouterr().out
    )
    (tmp_path / "other.txt").write_text("Some other text", encoding="utf-16")
    for file, message in [(other, "UTF-8"), (samples, "flatter"), (f"{other}.gone", "missing")]:
        assert cli.main([*command, file]) == 1
        assert message in capsys.readouterr().err

    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nMore\n"))
    assert cli.main(["chat", out, "--device", "cpu", "--max-new-tokens", "4"]) == 0
    messages, expected = [], ""
    for question in ("Hello", "More"):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": "".join(model.chat(messages, max_new_tokens=4))})
        expected += messages[-1]["content"] + "\n"
    assert capsys.readouterr().out == expected

    terminal = io.StringIO(f"Hello\n{TEXT}\nMore\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    assert cli.main(["chat", out, "--device", "cpu", "--max-new-tokens", "4"]) == 0
    printed = capsys.readouterr()
    assert printed.out == expected and "context holds 96" in printed.err

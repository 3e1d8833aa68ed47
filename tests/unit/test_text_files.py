"""Each text file of a language model, as editors and other tools save it: the same result, or the cause."""

import json

import pytest

import linmat as lm
from linmat import cli

from ..conformance.small_models import END, write_model

INDEX, TEMPLATE = "model.safetensors.index.json", "chat_template.jinja"
JSON_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
JSON_FILES += ["special_tokens_map.json", INDEX]


@pytest.fixture
def folder(tmp_path):
    _, tensors = write_model(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "part.safetensors")
    added = {
        INDEX: {"weight_map": dict.fromkeys(tensors, "part.safetensors")},
        "generation_config.json": {"eos_token_id": [END, 7]},
        "special_tokens_map.json": {"bos_token": "«"},
    }
    for name in JSON_FILES:
        content = (added.get(name) or json.loads((tmp_path / name).read_text())) | {"note": "café"}
        (tmp_path / name).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8")
    (tmp_path / TEMPLATE).write_text("{{ bos_token }}é\n{{ messages[0].content }}\n{{ eos_token }}\n", "utf-8")
    return tmp_path


def behaviour(folder):
    model = lm.models.load(folder, device="cpu")
    answer = model.chat([{"role": "user", "content": "Ça va"}], max_new_tokens=6)
    return repr(model.config), "".join(answer), answer.ids, repr(model.tokenizer.encode("«é<end>"))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip("\n").encode(),
    ],
    ids=["byte-order mark", "CRLF", "no last line end"],
)
def test_line_ends_and_marks_change_nothing(folder, saved):
    expected = behaviour(folder)
    for name in [*JSON_FILES, TEMPLATE]:
        (folder / name).write_bytes(saved((folder / name).read_text("utf-8")))
    assert behaviour(folder) == expected


def test_json_with_spaces_blank_lines_and_points_in_its_counts(folder):
    expected = behaviour(folder)
    for name in JSON_FILES:
        text = json.dumps(json.loads((folder / name).read_bytes(), parse_int=float), indent="\t")
        (folder / name).write_text(text.replace("\n", "  \n") + "\n\n")
    assert behaviour(folder) == expected


@pytest.mark.parametrize("name", [*JSON_FILES, TEMPLATE])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named(folder, name, encoding):
    (folder / name).write_text((folder / name).read_text("utf-8"), encoding, "replace")
    with pytest.raises(lm.FormatError, match=f"{name}.*UTF-8"):
        behaviour(folder)


@pytest.mark.parametrize("name", JSON_FILES)
def test_what_is_not_json_is_named(folder, name):
    for text in ("", '{"a": 1,}', "// mine\n{}", "[" * 100 + "]" * 100, "9" * 5000):
        (folder / name).write_text(text)
        with pytest.raises(lm.FormatError, match=f"{name} is not valid JSON"):
            behaviour(folder)


@pytest.mark.parametrize("heads", [0, 6, 1.5])
def test_a_head_count_that_does_not_fit_is_named(folder, heads):
    config = json.loads((folder / "config.json").read_bytes()) | {"num_attention_heads": heads, "head_dim": None}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(lm.FormatError, match=f"num_attention_heads = {heads}"):
        behaviour(folder)


def test_an_empty_template_is_no_template(folder):
    (folder / TEMPLATE).write_text("\n")
    with pytest.raises(lm.ArgumentError, match="no chat template"):
        behaviour(folder)


def test_calibration_text(folder, capsys):
    text, samples, out = "The café is open.\nIt has twelve tables.\n" * 9, folder / "samples.txt", folder / "out"

    def packed(data):
        samples.write_bytes(data)
        status = cli.main(["quantize", str(folder), str(out), "--device", "cpu", "--calibration", str(samples)])
        return capsys.readouterr().err if status else lm.models.load(out, device="cpu").logits([1, 2]).tolist()

    assert packed(text.replace("\n", "\r\n").encode("utf-8-sig")) == packed(text.encode()) != packed(b"Other text")
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        assert "Save it as UTF-8" in packed(text.replace("é", "e" if encoding == "utf-16-le" else "é").encode(encoding))
    assert "holds no text" in packed(b"\r\n")

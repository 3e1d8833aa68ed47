"""examples/quantize_model.py, on small random models."""

import copy
import math
from types import SimpleNamespace

import pytest
from examples import quantize_model as example


class Letters:
    bos_token_id = 0

    def __init__(self, adds_first):
        self.first = [0] if adds_first else []

    def __call__(self, text, add_special_tokens=True, verbose=True):
        return SimpleNamespace(input_ids=self.first * add_special_tokens + list(text.encode()))


@pytest.fixture
def torch():
    from ..integration.pytorch import torch

    torch.manual_seed(0)
    return torch


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    (tmp_path / "windows.txt").write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    assert example.read_text(tmp_path / "windows.txt") == "café\nau lait\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "cannot read absent.txt"),
        (["wide.txt"], "wide.txt is not UTF-8"),
        (["plain.txt", "--calibration", "plain.txt"], "also scored"),
        (["plain.txt", "--chunks", "0"], "at least 1"),
    ],
)
def test_a_bad_text_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wide.txt").write_text("some words", "utf-16")
    (tmp_path / "plain.txt").write_text("some words", "utf-8")
    with pytest.raises(SystemExit):
        example.main(arguments)
    assert message in capsys.readouterr().err


def test_chunks(torch):
    def chunks(adds_first, count, **options):
        found = example.chunks_of(Letters(adds_first), "abcdefghi", "text", 2, count, **options)
        return [bytes(chunk[0].tolist()) for chunk in found]

    assert chunks(False, 9) == [b"ab", b"cd", b"ef", b"gh"]
    assert chunks(False, 2, spread=True) == [b"ab", b"ef"]
    assert chunks(True, 2) == [b"\0b", b"\0d"]
    with pytest.raises(example.TextError, match="short has 1 tokens"):
        example.chunks_of(Letters(False), "a", "short", 2, 1)


def test_kl_divergence_has_a_direction(torch):
    p, q = torch.tensor([[0.5, 0.5], [0, 1]]).log(), torch.tensor([[0.25, 0.75], [0, 1]]).log()
    assert example.kl_divergence(p, q) == pytest.approx(math.log(4 / 3) / 4)


@pytest.mark.parametrize("kind", ["Llama", "GPT2"])
def test_the_table_of_a_small_random_model(torch, kind):
    """The first has a head of its own. The second has a tied one, biases, and transposed weights."""
    transformers = pytest.importorskip("transformers")

    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, intermediate_size=192, max_position_embeddings=64)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    scored, calibration = [torch.randint(96, (1, 64))], [{"input_ids": torch.randint(96, (9, 64))}]
    before = example.predictions(model, scored[0])
    torch.testing.assert_close(example.predictions(example.with_linears(model), scored[0]), before)

    settings = [example.SETTINGS[name] for name in ("nearest", "4", "6-no-data")]
    _, _, _, *rows = example.report(lambda: copy.deepcopy(model), {"text": scored}, calibration, settings, 0)
    bits, _, divergences = zip(*(map(float, row.split(" | ")[1:4]) for row in rows), strict=True)
    assert bits[0] == 4.5
    assert 4.25 < bits[1] <= 4.4
    assert 6.25 < bits[2] <= 6.4
    assert 0 < 4 * divergences[2] < divergences[1] < divergences[0]

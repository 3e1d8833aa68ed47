"""The tokenizer against the tokenizers package, and chat templates."""

import copy
import json
import random
from pydoc_data.topics import topics

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

import linmat as lm
from linmat.models import Tokenizer, templates

from ..conformance.small_models import byte_tokenizer

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
PIECES = [*" \t\r\n\x0b\x1c\x85\xa0\u2003\u200d", "  ", "'s", "'LL", "'\u017f", "2026", "½", "e\u0301", " the", "ing"]
PIECES += ["<|im_end|>", "<|im_", "<think>", "👩‍👩‍👧", "日本語", "!?", "aaaaa"]


def random_texts(count):
    rng = random.Random(0)

    def piece():
        code = rng.randrange(rng.choice([0x80, 0x800, 0x10000, 0x32400, 0x110000]))
        return rng.choice(PIECES) if rng.random() < 0.5 or 0xD800 <= code < 0xE000 else chr(code)

    return ["".join(piece() for _ in range(rng.randrange(40))) for _ in range(count)]


def trained(family):
    """A small vocabulary, with the stages that the family's own tokenizer has."""
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=family == "llama3"))
    words = pre_tokenizers.Split(Regex(LLAMA3 if family == "llama3" else LLAMA3.replace("{1,3}", "")), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    reference.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    if family == "prefixed":
        reference.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.ByteLevel()])
    if family == "qwen":
        reference.normalizer = normalizers.NFC()
    reference.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    reference.train_from_iterator([topics["types"], *random_texts(300)], trainer)
    reference.add_special_tokens(["<|im_end|>", "<|begin_of_text|>"])
    reference.add_tokens(["<think>"])
    if family == "llama3":
        first = "<|begin_of_text|>", reference.token_to_id("<|begin_of_text|>")
        frame = processors.TemplateProcessing(single="<|begin_of_text|> $A", special_tokens=[first])
        reference.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    return reference


@pytest.mark.parametrize("family", ["smollm2", "llama3", "qwen", "prefixed"])
def test_random_unicode_gives_the_same_ids_and_text(family):
    if family == "smollm2":
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    reference = tokenizers.Tokenizer.from_file(path) if family == "smollm2" else trained(family)
    ours = Tokenizer(json.loads(reference.to_str()))
    assert len(ours) == reference.get_vocab_size()
    for text in [*random_texts(1000), topics["strings"], "a" * 20_000]:
        ids = reference.encode(text).ids
        assert ours.encode(text) == ids, ascii(text)
        for skip in (False, True):
            assert ours.decode(ids[1:], skip_special_tokens=skip) == reference.decode(ids[1:], skip_special_tokens=skip)


def split_by(pattern, behavior="Isolated"):
    split = {"type": "Split", "behavior": behavior, "pattern": {"Regex": pattern}}
    return {"type": "Sequence", "pretokenizers": [split, {"type": "ByteLevel"}]}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"type": "BPE", "byte_fallback": True}}, "byte_fallback"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}}, "damaged"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "Metaspace"),
        ({"pre_tokenizer": split_by(r"\p{Han}+")}, "Han"),
        ({"pre_tokenizer": split_by(r"\w+")}, r"\\w"),
        ({"pre_tokenizer": split_by(" ", "Removed")}, "Removed"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "Roberta"),
        ({"decoder": {"type": "WordPiece"}}, "WordPiece"),
        ({"added_tokens": [{"id": 256, "content": "<x>", "lstrip": True}]}, "lstrip"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(lm.FormatError, match=named):
        Tokenizer(byte_tokenizer() | change)


def test_bad_arguments():
    tokenizer = Tokenizer(byte_tokenizer())
    for text in (b"bytes", "\ud800"):
        with pytest.raises(lm.ArgumentError):
            tokenizer.encode(text)
    for ids in ([-1], [1.5], "ab", [[1]]):
        with pytest.raises(lm.ArgumentError):
            tokenizer.decode(ids)


def test_messages_stay_text_and_templates_stay_in_the_sandbox():
    messages = [{"role": "user", "content": "{{ 7 * 7 }} <é>"}]
    before = copy.deepcopy(messages)
    source = "{% generation %}{{ messages[0].content }}{% endgeneration %} {{ messages[0].content | tojson }}"
    assert templates.render(source, messages, {}) == '{{ 7 * 7 }} <é> "{{ 7 * 7 }} <é>"'
    for unsafe in ("{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}"):
        with pytest.raises(lm.FormatError, match="SecurityError"):
            templates.render(unsafe, messages, {})
    assert messages == before
    with pytest.raises(lm.ArgumentError, match="roles must alternate"):
        templates.render("{{ raise_exception('roles must alternate') }}", messages, {})
    for wrong in ("Hi", [], [{"role": "user"}], ["Hi"]):
        with pytest.raises(lm.ArgumentError, match="content"):
            templates.render(source, wrong, {})

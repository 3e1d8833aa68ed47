"""`linmat.torch.quantize` with the recipe of `linmat.quantize`."""

import copy
import io

import pytest

import linmat as lm

from .pytorch import torch

nn = torch.nn
close = torch.testing.assert_close
WIDTH = 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sizes", torch.randn(WIDTH).exp())
        self.gate, self.up = nn.Linear(WIDTH, 128, bias=False), nn.Linear(WIDTH, 128, bias=False)
        self.down, self.dropout = nn.Linear(128, WIDTH), nn.Dropout(0.5)

    def forward(self, x, shift):
        normed = nn.functional.rms_norm(x, (WIDTH,), self.sizes) + shift
        return x + self.dropout(self.down(self.gate(normed).sigmoid() * self.up(normed)))


class Model(nn.Module):
    """`style` says how the blocks are joined. Only "chain" can be run one block at a time."""

    def __init__(self, style="chain"):
        super().__init__()
        self.style = style
        self.embed, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head.weight = self.embed.weight

    def forward(self, ids, attention_mask=None):
        x = self.embed(ids)
        for index, block in enumerate(self.blocks):
            x = block(x, shift=x.tanh() if self.style == "side input" else index)
            if self.style == "step between":
                x = x.flip(-1)
            if self.style == "step in place":
                x += 1
        return self.head(x)


def ids(*shape):
    return torch.randint(50, shape)


def error(model, exact, x):
    with torch.no_grad():
        return float((model(x) - exact(x)).norm() / exact(x).norm())


def quantized(model, **options):
    return lm.torch.quantize(copy.deepcopy(model), **options)


def test_each_step_of_the_recipe_helps():
    model, x = Model().eval(), ids(200)
    options = [{"embedding_bits": 8}, {"recipe": "best"}, {"calibration": [ids(4, 50), ids(3, 60)]}]
    nearest, best, calibrated = (error(quantized(model, **each), model, x) for each in options)
    assert calibrated < 0.8 * best
    assert best < 0.9 * nearest


@pytest.mark.parametrize("style", ["chain", "side input", "step between", "step in place"])
def test_a_layer_is_calibrated_on_what_the_model_gives_it(style, monkeypatch):
    model, batches, seen = Model(style).eval(), [ids(70), ids(90)], []
    down = model.blocks[2].down
    with down.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach())):
        for batch in batches:
            model(batch)
    expected = lm.quantize(down.weight, down.bias, calibration=seen, device="cpu")
    # Dropout must be off while it calibrates.
    lm.torch.quantize(model.train(), calibration=iter(batches), extra_bits=0)
    close(model.blocks[2].down.weight, torch.tensor(expected.dequantize()))
    assert all(module.training for module in model.modules())


def test_a_chain_runs_block_by_block_and_each_batch_once(monkeypatch):
    model, order, forward = Model(), [], Block.forward
    monkeypatch.setattr(Block, "forward", lambda self, *a, **k: order.append(self) or forward(self, *a, **k))
    lm.torch.quantize(model, calibration=[ids(9) for _ in range(5)], extra_bits=0)
    trace_and_check = 2 * list(model.blocks)
    assert order == trace_and_check + [block for block in model.blocks for _ in range(5)]


def test_layers_that_share_an_input_share_gains_and_signs():
    block = quantized(Model(), calibration=[ids(100)]).blocks[0]
    assert torch.equal(block.gate.signs, block.up.signs)
    assert block.gate.signs.abs().std() > 0.1


def test_kinds_of_batch_agree_and_padding_is_left_out():
    model, batch = Model(), ids(4, 30)
    padded = torch.cat([ids(4, 7), batch], 1)
    mask = torch.arange(37).expand(4, 37) >= 7
    kinds = [batch, [(batch,)], [{"ids": batch}], {"ids": padded, "attention_mask": mask}]
    first, *others = (quantized(model, calibration=kind, extra_bits=0).blocks[0].up.weight for kind in kinds)
    for other in others:
        close(other, first)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_spare_bits_go_to_the_layer_that_matters(context):
    model = Model()
    model.blocks[1].down.weight.data *= 30
    model.blocks[1].sizes.fill_(1)
    model.blocks[1].scale = nn.Parameter(torch.ones(1))
    with context():
        lm.torch.quantize(model, calibration=[ids(300)], extra_bits=0.9)
    layers = [module for module in model.blocks.modules() if isinstance(module, lm.torch.QuantizedLinear)]
    assert model.blocks[1].down.bits > 4
    assert [model.blocks[index].gate.bits for index in (0, 2)] == [4, 4]
    weights = sum(layer.in_features * layer.out_features for layer in layers)
    assert 8 * sum(buffer.nbytes for layer in layers for buffer in layer.buffers()) <= 4.9 * weights
    assert model.blocks[1].scale.requires_grad
    assert model.blocks[1].scale.grad is None


def test_a_model_without_gradients_gets_even_bits_and_a_warning():
    class Classifier(nn.Sequential):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    model = Classifier(nn.Linear(64, 256), nn.Linear(256, 4))
    with pytest.warns(UserWarning, match="same bits"):
        lm.torch.quantize(model, calibration=[torch.randn(50, 64)], extra_bits=1.5)
    assert [layer.bits for layer in model] == [4, 4]


def test_a_layer_that_is_never_called_is_named():
    model = Model()
    model.spare = nn.Linear(64, 8)
    with pytest.warns(UserWarning, match="'spare'"):
        lm.torch.quantize(model, calibration=[ids(20)])
    assert model.spare.bits == 4


def test_pytorchs_own_encoder_in_bfloat16():
    layer = nn.TransformerEncoderLayer(64, 2, 100, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval().bfloat16(), torch.randn(6, 20, 64).bfloat16()
    new = quantized(model, bits=5, calibration=[x])
    assert new.layers[1].linear2.bits >= 5
    assert 0 < error(new, model, x) < 0.03


def test_the_embedding_and_the_head_are_one_packed_table():
    model = Model().eval()
    new, x = quantized(model, recipe="best"), ids(2, 9)
    assert not list(new.parameters())
    assert (new.head.bits, new.embed.table) == (8, new.head)
    close(new.embed(x), new.head.weight[x])
    close(new.embed(x), model.embed(x), atol=0.03, rtol=0)
    assert new.embed(x[:0]).shape == (0, 9, WIDTH)
    with pytest.raises(IndexError):
        new.embed(torch.tensor([-1]))
    assert not [key for key in new.state_dict() if key.startswith("embed")]
    assert copy.deepcopy(new.embed).half()(x).dtype is torch.float16


def test_a_calibrated_model_is_saved_and_loaded():
    new, x = quantized(Model().eval(), bits=3, calibration=[ids(100)], extra_bits=1), ids(9)
    loaded = quantized(Model().eval(), recipe="best")
    loaded.load_state_dict(new.state_dict())
    torch.save(new, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert unpickled.embed.table is unpickled.head
    for other in (loaded, unpickled):
        assert torch.equal(other(x), new(x))


@pytest.mark.parametrize(
    ("options", "tied", "untied"),
    [
        ({}, None, None),
        ({"recipe": "best"}, 8, None),
        ({"recipe": "best", "embedding_bits": None}, None, None),
        ({"embedding_bits": 5}, 5, 5),
        ({"embedding_bits": 5, "skip": "head"}, None, 5),
    ],
)
def test_which_embeddings_are_packed(options, tied, untied):
    model = Model()
    model.places = nn.Embedding(9, 40)
    new = quantized(model, **options)
    assert [getattr(getattr(each, "table", None), "bits", None) for each in (new.embed, new.places)] == [tied, untied]
    assert (type(new.head) is nn.Linear) == (tied is None)
    close(new.places(torch.arange(9)), model.places.weight, atol=0.3, rtol=0)


def test_given_options_override_the_recipe():
    old, x = nn.Linear(128, 8), torch.randn(40, 128)
    nn.init.normal_(old.weight)
    assert lm.torch.quantize(old, calibration=x).block == 64
    new = lm.torch.quantize(old, calibration=x, rotate=False, group_size=32, bits=6)
    assert (new.block, new.group_size, new.bits) == (None, 32, 6)


@pytest.mark.parametrize(
    ("calibration", "kind", "message"),
    [
        ([], lm.ArgumentError, "no rows"),
        ([torch.ones(0, 64)], lm.ArgumentError, "no rows"),
        ("text", lm.ArgumentError, "Tokenise"),
        ([torch.ones(3, 60)], lm.ShapeError, r"batch 0 reaches layer '0' with shape \(3, 60\).*64"),
        ([torch.ones(3, 64), torch.ones(3, 60)], lm.ShapeError, r"layer '0'.*\(3, 60\).*64"),
        ([torch.ones(3, 64), torch.full((3, 64), torch.nan)], lm.ArgumentError, "batch 1 holds NaN"),
        ([torch.full((3, 64), torch.inf)], lm.ArgumentError, "layer '0'.*inf"),
        ([{"wrong": torch.ones(3, 64)}], lm.ArgumentError, "fails on calibration batch 0.*wrong"),
    ],
)
def test_bad_batches_leave_the_model_as_it_was(calibration, kind, message):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    with pytest.raises(kind, match=message):
        lm.torch.quantize(model, calibration=calibration)
    assert [type(module) for module in model] == [nn.Linear, nn.ReLU, nn.Linear]
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module._forward_pre_hooks or module._forward_hooks or not module.training for module in model)


@pytest.mark.parametrize(
    "options",
    [{"recipe": "good"}, {"recipe": "nearest"}, {"extra_bits": -1}, {"embedding_bits": 7}, {"bits": 7}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(lm.ArgumentError, match=next(iter(options))):
        lm.torch.quantize(Model(), calibration=[ids(5)], **options)

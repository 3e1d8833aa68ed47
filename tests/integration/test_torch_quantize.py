"""`linmat.torch.quantize`, and the modules that it leaves in a model."""

import copy
import io

import numpy as np
import pytest

import linmat as lm

from ..conformance.formats import COVERING, random_layer, turned
from .pytorch import on_each_device, random, torch

pytestmark = on_each_device
nn = torch.nn
close = torch.testing.assert_close

OPTIONS = [
    {},
    {"bits": 8, "group_size": None, "activation_bits": 8, "rotate": True, "seed": 3},
    {"group_size": 32, "rotate": 64},
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(place):
    return nn.Sequential(nn.Linear(192, 64), nn.GELU(), nn.Sequential(nn.Linear(64, 10, bias=False))).to(place)


def inputs(*shape, place, grad=False):
    return random(*shape, place=place, dtype=torch.float32, grad=grad)


@pytest.mark.parametrize(("width", "options"), [*((192, each) for each in OPTIONS), (37, {"group_size": None})])
def test_is_linmats_layer_with_a_gradient_for_its_input(place, width, options):
    old = nn.Linear(width, 9).to(place)
    new = lm.torch.quantize(old, **options)
    plain = lm.QuantizedLinear.from_weights(old.weight.detach().cpu(), old.bias.detach().cpu(), **options, device=place)
    x, grad = inputs(2, 3, width, place=place, grad=True), inputs(2, 3, 9, place=place)
    y = new(x)
    close(y.cpu(), plain(x.detach().cpu()))
    assert (y - old(x)).norm() < 0.15 * y.norm()
    weight = torch.tensor(plain.dequantize(), device=place)
    close(new.weight, weight)
    close(new.bias, old.bias)
    close(torch.autograd.grad(y, x, grad)[0], grad @ weight)
    assert new(x[:0]).shape == (0, 3, 9)
    with torch.inference_mode():
        close(new(x.detach().transpose(0, 1)), y.transpose(0, 1))


def test_swaps_in_place_and_keeps_the_mode(place):
    model = mlp(place).eval()
    assert lm.torch.quantize(model) is model
    assert not list(model.parameters())
    assert not any(module.training for module in model.modules())
    assert "QuantizedLinear(in_features=64, out_features=10, bias=False, bits=4" in repr(model)


def test_shared_layers_stay_shared_and_tied_or_special_ones_stay(place):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.Linear(64, 64)
    model = nn.ModuleDict({"a": shared, "b": nn.Sequential(shared), "embed": nn.Embedding(5, 64)})
    model.update({"head": nn.Linear(64, 5), "sub": Doubling(64, 4), "hooked": nn.Linear(64, 4), "kept": mlp("cpu")})
    model["head"].weight = model["embed"].weight
    model["hooked"].register_forward_hook(lambda module, given, y: -y)
    lm.torch.quantize(model.to(place), skip=["k*t"])
    assert model["a"] is model["b"][0]
    assert [name for name, each in model.named_modules() if isinstance(each, lm.torch.QuantizedLinear)] == ["a"]


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_encoder_runs_the_quantised_kernels(place, training):
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(place).train(training)
    x, padding = inputs(2, 5, 64, place=place), torch.arange(5, device=place) >= torch.tensor([[5], [3]], device=place)
    exact = model(x, src_key_padding_mask=padding)[~padding]
    lm.torch.quantize(model, bits=8)
    with torch.no_grad(), lm.profile() as p:
        found = model(x, src_key_padding_mask=padding)[~padding]
    assert [call.op for call in p.calls] == ["quantized_linear"] * 4
    assert 0 < (found - exact).norm() < 0.01 * exact.norm()


def test_an_error_names_the_layer_and_changes_nothing(place):
    model = nn.Sequential(nn.Linear(64, 40), nn.Linear(40, 2)).to(place)
    with pytest.raises(lm.ShapeError, match=r"layer '1'.*40 inputs.*skip=\['1'\]"):
        lm.torch.quantize(model, rotate=64)
    with pytest.raises(lm.ShapeError, match=r"skip=\['0', '1'\]"):
        lm.torch.quantize(model, rotate=128)
    with pytest.raises(lm.ArgumentError, match="'lm_haed'"):
        lm.torch.quantize(model, skip="lm_haed")
    with pytest.raises(lm.DeviceError, match="meta"):
        lm.torch.quantize(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2, device="meta")))
    assert [type(module) for module in model] == [nn.Linear] * 2
    with pytest.raises(lm.ShapeError, match="63 features"):
        lm.torch.quantize(model[0])(inputs(63, place=place))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_the_model_leaves_codes_and_scales_whole(place, dtype):
    layer = lm.torch.quantize(nn.Linear(64, 8))
    x = inputs(3, 64, place="cpu").to(dtype)
    before, expected = layer.state_dict(), layer(x.float()).to(place)
    layer.to(place, dtype).type(dtype)
    close(layer.state_dict(), before, rtol=0, atol=0)
    assert (layer.weight.dtype, layer.bias.dtype, layer.weight.device.type) == (dtype, dtype, place)
    y = layer(x.to(place))
    assert y.dtype == dtype
    close(y.float(), expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-5)


def test_states_and_copies(place, tmp_path):
    from safetensors.torch import load_file, save_file

    model, x = lm.torch.quantize(mlp(place), **OPTIONS[1]), inputs(3, 192, place=place)
    expected = model(x)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    other = lm.torch.quantize(mlp(place))
    unloaded, before = copy.deepcopy(other), other(x)
    other.load_state_dict(load_file(tmp_path / "model.safetensors", device=place))
    assert other(x).equal(expected)
    assert unloaded(x).equal(before)

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert torch.load(file, weights_only=False)(x).equal(expected)
    close(lm.QuantizedLinear.from_state_dict(model[0].state_dict(), device=place)(x), model[0](x))

    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"0\.codes".*Unexpected.*"0\.weight"'):
        other.load_state_dict(mlp(place).state_dict())
    with pytest.raises(RuntimeError, match="this one 192 → 64"):
        other[0].load_state_dict(model[2][0].state_dict())
    assert other(x).equal(expected)


def test_a_bias_that_is_not_loaded_is_reported(place):
    biased, bare = (lm.torch.quantize(nn.Linear(64, 4, bias).to(place)) for bias in (True, False))
    bias, states = biased.bias.clone(), (biased.state_dict(), bare.state_dict())
    assert tuple(biased.load_state_dict(states[1], strict=False)) == (["bias"], [])
    assert tuple(bare.load_state_dict(states[0], strict=False)) == ([], ["bias"])
    assert biased.load_state_dict({"bias": -bias}, strict=False).unexpected_keys == ["bias"]
    assert biased.bias.equal(bias)
    assert bare.bias is None
    assert bare.state_dict()["codes"].equal(states[0]["codes"])


def test_compiles_to_one_graph_and_sees_loaded_weights(place):
    torch.compiler.reset()
    model, x = lm.torch.quantize(mlp(place), **OPTIONS[2]), inputs(3, 192, place=place, grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        close(compiled(x), model(x))
        close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (compiled, model)))
        model.load_state_dict(lm.torch.quantize(mlp(place), **OPTIONS[2]).state_dict())
    layer = model[0]
    given = (x, layer.codes, layer.scales, layer.shift, layer.signs, 192, 4, 32, None, 64)
    torch.library.opcheck(torch.ops.linmat.quantized_linear, given)


@pytest.mark.parametrize("format", COVERING, ids=str)
def test_the_module_carries_every_format(place, format):
    rng = np.random.default_rng(0)
    arguments, _ = turned(rng, 208, 16 if format.bits % 2 else None)
    layer, _ = random_layer(rng, format, 9, 208, place, bias=rng.standard_normal(9), **arguments)
    module, weight = lm.torch.QuantizedLinear(layer, device=place), torch.from_numpy(layer.dequantize()).to(place)
    x = random(3, 208, place=place, dtype=torch.float32, grad=True)
    y = module(x)
    close(y.detach(), layer(x.detach()), rtol=0, atol=0)
    close(module.weight, weight, rtol=1e-5, atol=1e-3)
    y.sum().backward()
    close(x.grad, weight.sum(0).expand(3, -1), rtol=1e-5, atol=1e-2)

    plain = lm.QuantizedLinear.from_weights(np.ones((9, 208)), np.ones(9), group_size=None, device="cpu")
    other = lm.torch.QuantizedLinear(plain, device=place)
    other.load_state_dict(module.state_dict())
    for twin in (other, copy.deepcopy(module), torch.export.export(module, (x.detach(),)).module()):
        close(twin(x.detach()), y.detach(), rtol=0, atol=0)

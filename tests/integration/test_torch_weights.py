"""A quantised layer's `weight` reads as the plain tensor that the first release gave, and no write to it is lost."""

import io

import pytest

import linmat as lm

from .pytorch import on_each_device, torch

nn, lt, close = torch.nn, lm.torch, torch.testing.assert_close
safetensors = pytest.importorskip("safetensors.torch")


def taken_by(taker, tensor):
    taker.data = tensor
    return taker.data.add_(1)


def gradient_of(tensor):
    tensor.requires_grad = True
    (tensor * tensor).sum().backward()
    return tensor.grad


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


USES = {
    "a parameter's data": lambda w: taken_by(nn.Parameter(w.new_zeros(1)), w),
    "a buffer's data": lambda w: taken_by(w.new_zeros(1), w.T),
    "data in inference mode": torch.inference_mode()(lambda w: taken_by(w.new_zeros(1), w)),
    "tensor": lambda w: torch.tensor(w).add_(1),
    "as_tensor": lambda w: torch.as_tensor(w, dtype=torch.float64),
    "a gradient": gradient_of,
    "a view's gradient": lambda w: gradient_of(w.detach()),
    "torch.func": lambda w: torch.func.grad(lambda x: nn.functional.linear(x, w).sum())(w.new_ones(64)),
    "torch.save": saved_and_loaded,
    "safetensors": lambda w: safetensors.load(safetensors.save({"w": w}))["w"],
    "linmat": lambda w: lm.linear(w * 2, w),
    "linmat.torch": lambda w: lt.linear(w * 2, w),
    "a product, whose input is not rounded": lambda w: (w.float().sin().to(w.dtype) @ w.T).float(),
}


@on_each_device
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", USES)
def test_a_weight_is_used_as_a_plain_tensor(use, place):
    layer = lt.quantize(nn.Linear(64, 4).to(place), activation_bits=8)
    plain = layer.weight.clone()
    close(USES[use](layer.weight), USES[use](plain.clone()))
    close(layer.weight, nn.Parameter(plain), rtol=0, atol=0)


def test_a_weight_is_decoded_once_and_only_for_its_values(monkeypatch):
    layer, calls, decode = lt.quantize(nn.Linear(64, 4)), [], lt.quantized._dequantized
    monkeypatch.setattr(lt.quantized, "_dequantized", lambda held: calls.append(1) or decode(held))
    weight = layer.weight
    assert (weight.dtype, weight.device.type, weight.T.shape, calls) == (torch.float32, "cpu", (64, 4), [])
    rows = [weight[i].clone() for i in range(4)]
    assert (weight.data_ptr(), calls) == (weight.data_ptr(), [1])
    with pytest.raises(lm.ArgumentError):
        weight.data += 1
    assert weight.equal(torch.stack(rows))


def test_other_tensors_on_the_meta_device_get_pytorchs_own_answer():
    with pytest.raises(RuntimeError, match="incompatible"):
        nn.Parameter(torch.zeros(2)).data = torch.zeros(2, device="meta")
    assert nn.Linear(2, 2, device="meta").half().weight.dtype is torch.float16


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_parameter_made_of_a_weight_is_an_ordinary_copy(name, trains):
    layer = lt.quantize(nn.Linear(64, 4).bfloat16())
    before, made = getattr(layer, name).clone(), nn.Parameter(getattr(layer, name), requires_grad=trains)
    assert (type(made), made.requires_grad, made.equal(before)) == (nn.Parameter, trains, True)
    made.data.zero_()
    assert not made.any()
    assert getattr(layer, name).equal(before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_no_write_is_lost(name, mode):
    layer = lt.quantize(nn.Linear(64, 8).bfloat16(), skip=None)
    writes = [
        lambda held: held.data.add_(1),
        lambda held: held.data.__iadd__(1),
        lambda held: held.detach().view(-1)[:2].zero_(),
        lambda held: held.__setitem__(0, 1),
        lambda held: setattr(held, "data", held + 1),
        lambda held: setattr(layer, name, nn.Parameter(held + 1)),
        lambda held: torch.add(held, 1, out=held),
        nn.init.zeros_,
    ]
    for write in writes:
        with mode(), pytest.raises(lm.ArgumentError, match="read-only"):
            write(getattr(layer, name))
    assert getattr(layer, name).clone().zero_().sum() == 0

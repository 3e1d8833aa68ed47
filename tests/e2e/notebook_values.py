"""What each notebook must compute, in a browser or natively. A check takes the variables that it names."""

import inspect

import numpy as np
from examples.minilm import MiniLM
from lite import NOTEBOOKS

from ..conformance.checks import sylvester, walsh
from .minilm import Reference, relative_error, rotate

RECORDED = np.load(NOTEBOOKS / "linmat_tour" / "activations.npy").astype(np.float64)

# An Array comes as its values, and so do the entries of a dictionary.
FETCH = """
async def _fetched(*values):
    plain = []
    for value in values:
        plain.append(await value.numpy_async() if hasattr(value, "numpy_async") else value)
    return plain
"""


def wanted(check):
    """A check's parameters are variables of the notebook, unless their default is an expression."""
    parameters = list(inspect.signature(check).parameters.values())[1:]
    return (
        f"await _fetched({', '.join(each.name if each.default is each.empty else each.default for each in parameters)})"
    )


def start_here(model, y, token, rotated, speeds, painted="[*shown.values()][0]"):
    assert y == [[0, 4, 3, 0], [0, 13, 9, 5]]
    np.testing.assert_array_equal(token, RECORDED[0])
    assert relative_error(rotated, rotate(token)) < 1e-6
    assert np.abs(rotated).max() < np.abs(token).max() / 5
    assert len(speeds) == 2
    assert all(0 < speed < np.inf for speed in speeds.values())
    np.testing.assert_array_equal(painted, sylvester(128))


def how_fast(model, rates, batches, found="results.to_dict()", where="device.name"):
    assert found["device"]["name"] == where
    assert {row["operation"] for row in found["measurements"]} == {"copy", "fwht", "linear"}
    assert all(row["error"] < 1e-3 and row["seconds"] > 0 for row in found["measurements"])
    assert len(rates) == len(batches) >= 3
    assert all(0 < rate < np.inf for rate in rates)


def walsh_functions(model, matrices, signal, rebuilt, versions):
    assert list(matrices) == ["natural", "sequency", "dyadic"]
    for order, matrix in matrices.items():
        np.testing.assert_array_equal(matrix, walsh(32, order))

    def least_error(coefficients, count):
        """An orthogonal transform keeps lengths, so the error is that of the dropped coefficients."""
        return np.linalg.norm(np.sort(np.abs(coefficients), axis=None)[:-count])

    best = least_error(sylvester(512) @ signal / np.sqrt(512), 32)
    np.testing.assert_allclose(np.linalg.norm(np.subtract(rebuilt, signal)), best, rtol=1e-4)
    original, *compressed = map(np.array, versions.values())
    tiles = rotate(rotate(original, 16).T, 16)
    for image, count in zip(compressed, (3277, 655), strict=True):
        np.testing.assert_allclose(np.linalg.norm(image - original), least_error(tiles, count), rtol=1e-4)


def why_rotate(
    model,
    tokens,
    y,
    x_rotated,
    y_rotated,
    errors,
    weight_errors,
    places="[layer.device == x.device == q.device == device]",
):
    assert places == [True]
    # This also shows that the recording is what the model computes.
    np.testing.assert_allclose(tokens, RECORDED, rtol=1e-3, atol=1e-4)
    reference = Reference.from_file(model / "model.safetensors")
    reference.check(tokens, y, x_rotated, y_rotated)

    eight, four = errors.values()
    exact = np.array(tokens) @ reference.weight.T
    simulated = _rounded(np.array(tokens), 127) @ _rounded(reference.weight, 127).T
    np.testing.assert_allclose(eight["not rotated"], 100 * relative_error(simulated, exact), rtol=0.01)
    # What the notebook's text claims.
    assert eight["rotated"] < eight["not rotated"] / 2
    assert four["rotated"] < four["not rotated"] * 0.8
    nearest, rotated, without_samples, calibrated = weight_errors.values()
    simulated = np.array(tokens) @ _rounded(reference.weight.reshape(-1, 64), 7).reshape(reference.weight.shape).T
    np.testing.assert_allclose(nearest, 100 * relative_error(simulated, exact), rtol=0.01)
    assert 0.9 < rotated / nearest < 1.1
    assert without_samples < 0.9 * nearest
    assert calibrated < 0.6 * nearest


def _rounded(rows, top):
    step = np.abs(rows).max(axis=1, keepdims=True) / top
    return np.rint(rows / step) * step


def semantic_search(model, sentences, question, embeddings, similarities, ranked, here="embeddings.device == device"):
    # test_minilm_example.py compares the model on the CPU with sentence-transformers.
    *expected, asked = MiniLM(model, "cpu").embed([*sentences, question]).numpy()
    assert here
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)
    np.testing.assert_allclose(similarities, np.inner(expected, expected), atol=1e-5)
    np.testing.assert_allclose([dict(ranked)[each] for each in sentences], np.inner(expected, asked), atol=1e-5)
    assert ranked[0][0] == "The train to Lyon is late."


def write_a_shader(model, left, right, result, speeds, kind="device.kind", images="globals().get('images')"):
    assert list(speeds) == ["lm.linear", "mine"][: 1 if kind == "cpu" else 2]
    np.testing.assert_array_equal(result, np.inner(left, right))
    if kind != "cpu":
        image = np.array(next(iter(images.values())))
        y, x = 3 * (np.mgrid[: len(image), : len(image)] / len(image) - 0.5)
        z, steps = x + 1j * y, np.zeros(image.shape)
        for _ in range(150):
            inside = abs(z) < 2
            z[inside], steps = z[inside] ** 2 + (-0.8 + 0.156j), steps + inside
        # Near the set's edge, float32 takes another path.
        assert np.mean(np.rint(image**2) == steps) > 0.97


def check_this_device(model, outcomes="quick.outcomes", counts="report.counts", failures="report.failures"):
    assert len(outcomes) >= 6
    assert all(passed for passed, _ in outcomes.values()), outcomes
    assert failures == {}
    assert counts["cpu"]["passed"] > 0


CHECKS = {
    "01-start-here.ipynb": start_here,
    "02-how-fast.ipynb": how_fast,
    "03-walsh-functions.ipynb": walsh_functions,
    "04-why-rotate.ipynb": why_rotate,
    "05-semantic-search.ipynb": semantic_search,
    "06-write-a-shader.ipynb": write_a_shader,
    "07-check-this-device.ipynb": check_this_device,
}

"""Whole programs that never leave the device, against the same lines in NumPy."""

import numpy as np

import linmat as lm


def k_means(xp, points, centres, labels_of_centres):
    for _ in range(5):
        distances = (centres * centres).sum(1) - 2 * (points @ centres.T)
        labels = distances.argmin(1)
        members = xp.equal(labels[:, None], labels_of_centres).astype("float32")
        centres = members.T @ points / xp.maximum(members.sum(0), 1)[:, None]
    return centres, labels


def test_k_means(device, rng):
    true = np.float32([[0, 0, 4], [4, 0, 0], [0, 4, 0]])
    points = (true[np.arange(90) % 3] + rng.standard_normal((90, 3)) / 2).astype(np.float32)
    resident = lm.asarray(points, device=device)
    with lm.no_downloads():
        centres, labels = k_means(lm, resident, resident[[0, 1, 2]], lm.arange(3, dtype="int32", device=device))
    expected = k_means(np, points, points[:3], np.arange(3))
    np.testing.assert_allclose(centres, expected[0], atol=1e-5)
    assert labels.tolist() == expected[1].tolist() == [0, 1, 2] * 30


def test_logistic_regression_by_gradient_descent(device, rng):
    x = rng.standard_normal((64, 4)).astype(np.float32)
    y = (x @ [2, -1, 0, 1] > 0).astype(np.float32)
    features, targets, w = lm.asarray(x, device=device), lm.asarray(y, device=device), lm.zeros(4, device=device)
    errors = lm.fuse(lambda scores, targets: lm.sigmoid(scores) - targets)
    expected = np.zeros(4)
    with lm.no_downloads():
        for step in range(30):
            rate = 2 / (1 + step / 10)
            w -= rate * (errors(features @ w, targets) @ features) / len(x)
            expected -= rate * ((1 / (1 + np.exp(-x @ expected)) - y) @ x) / len(x)
        accuracy = lm.equal(features @ w > 0, targets > 0).mean()
    np.testing.assert_allclose(w, expected, rtol=1e-4)
    assert accuracy.item() == np.mean((x @ expected > 0) == (y > 0)) > 0.9


def test_a_captured_loop_feeds_its_own_argmax_back_in(device, rng):
    table, head = (rng.standard_normal((50, 16)).astype(np.float32) for _ in range(2))
    embedding, layer = lm.asarray(table, device=device), lm.Linear.from_weights(head, device=device)
    tokens, state = lm.zeros(13, "int32", device), lm.zeros(16, device=device)

    def step(position):
        state[...] = state / 2 + embedding[tokens[position]]
        position += 1
        tokens[position] = layer(state).argmax()

    position = lm.zeros((), "int32", device)
    replay = lm.capture(step, position)
    with lm.no_downloads():
        for _ in range(12):
            replay(position)
    expected, hidden = [0], np.zeros(16)
    for _ in range(12):
        hidden = hidden / 2 + table[expected[-1]]
        expected.append(int((head @ hidden).argmax()))
    assert (tokens.tolist(), position.item()) == (expected, 12)
    assert len(set(expected)) > 2

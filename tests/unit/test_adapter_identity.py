"""Telling GPUs apart in browsers that do not name them."""

import pytest

from linmat.backends.webgpu import tuning
from linmat.backends.webgpu.identity import Identity

BC, ASTC, ETC2 = (f"texture-compression-{name}" for name in ("bc", "astc", "etc2"))


def adapter(system, features, name="", kibibytes=32, subgroups=(4, 128), fallback=False):
    limits = {"maxComputeWorkgroupStorageSize": kibibytes << 10}
    return Identity(name, fallback, features, limits, subgroups, f"Mozilla/5.0 ({system})")


ANONYMOUS = [
    (adapter("X11; Linux", [BC], fallback=True), "software"),
    (adapter("X11; Linux", [BC], kibibytes=48), "nvidia"),
    (adapter("X11; Linux", [BC], kibibytes=64), "amd"),
    (adapter("X11; Linux", [BC, ETC2], kibibytes=64), "intel"),
    (adapter("Windows NT 10.0", [BC], subgroups=(32, 32)), "nvidia"),
    (adapter("Windows NT 10.0", [BC]), "portable"),
    (adapter("Android 16", [ASTC, ETC2]), "mobile"),
    (adapter("Macintosh", [BC, ASTC, ETC2]), "apple"),
    (adapter("Macintosh", [BC, ASTC, ETC2, "shader-f16"], "apple apple apple"), "apple"),
    (adapter("Macintosh", [BC, "shader-f16"], "apple apple apple"), "portable"),
    (adapter("iPhone", [BC, ASTC, ETC2], "apple apple apple"), "mobile"),
]


@pytest.mark.parametrize(("identity", "family"), ANONYMOUS)
def test_features_and_limits_choose_the_table(identity, family):
    assert identity.family == family
    assert family in tuning.FAMILIES


def test_unlike_gpus_keep_their_tuning_apart_and_a_new_feature_does_not_lose_it():
    assert len({identity.key for identity, _ in ANONYMOUS}) == len(ANONYMOUS)
    assert adapter("X11", [BC]).key == adapter("X11", [BC, "primitive-index"]).key


def test_a_named_adapter_keeps_its_released_key():
    named = adapter("X11", [BC], "nvidia hopper", kibibytes=64)
    assert (named.key, named.family, named.description) == ("nvidia hopper", None, "nvidia hopper (browser)")

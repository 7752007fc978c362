"""A new length takes a shortcut, which must give what the whole path gives, and refuse what that refuses."""

import random

import pytest
import torch
from recorder import Recorder, empty

import cutekit
from cutekit.runtime import use_target

OPTIONS = {
    "causal": {"causal": True},
    "window": {"window_size": (100, 0), "sinks": empty(8), "k_descale": empty(2, 2, dtype=torch.float32).T},
    "padded": {"seqused_k": empty(4, dtype=torch.int32)[::2], "leftpad_k": empty(2, dtype=torch.int32)},
}


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("name", [*OPTIONS, "packed"])
def test_a_new_length_launches_what_the_whole_path_would(arch, name):
    rng, short, starts = random.Random(0), Recorder(arch, out=slice(-2, -1)), empty(3, dtype=torch.int32)
    options = OPTIONS.get(name, {"cu_seqlens_q": starts, "cu_seqlens_k": starts})
    for _ in range(30):
        queries, keys = (round(2 ** rng.uniform(0, 12)) for _ in range(2))
        k = empty(2, 2, keys, 64).transpose(1, 2) if rng.random() < 0.5 else empty(2, keys + 5, 2, 64)[:, :keys]
        tensors = empty(2, queries, 8, 64), k, empty(2, keys, 2, 64)
        for target in (short, whole := Recorder(arch, out=slice(-2, -1))):
            with use_target(target):
                cutekit.attention(*(x[0] if name == "packed" else x for x in tensors), **options)
        assert short.take() == whole.take(), (queries, keys)
    assert short.prepared == 1


@pytest.mark.parametrize("name", [*OPTIONS, "bounded"])
@pytest.mark.parametrize("queries", [1, 5, 64])
def test_a_cache_that_grows_launches_what_the_whole_path_would(name, queries):
    short, q = Recorder("sm_90a", out=slice(-2, -1)), empty(2, queries, 8, 64)
    for keys in (*range(1, 9), *range(60, 300, 7), *range(2040, 2056, 2)):
        k, v = (empty(2, 2, keys, 64).transpose(1, 2) for _ in range(2))
        for target in (short, whole := Recorder("sm_90a", out=slice(-2, -1))):
            with use_target(target):
                cutekit.attention(q, k, v, **OPTIONS.get(name, {"max_seqlen_k": 64}))
        assert short.take() == whole.take(), keys


def test_what_differs_in_more_than_lengths_takes_the_whole_path():
    q, k = empty(2, 5, 4, 64), empty(2, 9, 2, 64)
    with use_target(Recorder("sm_90a", out=slice(-2, -1))) as target:
        cutekit.attention(q, k, k)
        for count, given in enumerate([(q[:1], k[:1]), (q[:, :, :2], k), (q[:, :0], k), (q, k[:, :0])], 2):
            assert cutekit.attention(*given, given[1]).shape == given[0].shape and target.prepared == count
        for given, message in [
            ((q, k, k[:, :8]), "the same shape"),
            ((q[:1], k, k), "the same batch"),
            ((q[:, :, :3], k, k), "a multiple of"),
        ]:
            with pytest.raises(ValueError, match=message):
                cutekit.attention(*given)
        freed = empty(2, 7, 2, 64)
        freed.untyped_storage().resize_(256)
        with pytest.raises(ValueError, match="bytes of storage"):
            cutekit.attention(q, k[:, :7], freed)
        assert cutekit.attention(q[:, :3].clone().requires_grad_(), k, k).grad_fn is not None

"""KV caches, padding, windows, softcap, sinks and head sizes."""

import math

import pytest
import torch
from attention_reference import FP8, assert_right, error, ints, paged, random_qkv, reference, starts

import cutekit

pytestmark = pytest.mark.slow_on("sm100")
BF16 = torch.bfloat16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(q, k, v, **options):
    results = cutekit.attention(q, k, v, return_lse=True, **options)
    assert_right(results, q, k, v, **options)
    return results


def test_a_padded_cache_in_the_layout_of_transformers_is_read_in_place(device, monkeypatch):
    monkeypatch.setattr("cutekit.ops.attention._views.copy", None)
    q, k, v = random_qkv(device, BF16, 4, 3, 420, 2, 2, 128)
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    pads, ends = [0, 131, 5, 9], [420, 300, 7, 9]
    for i, (pad, end) in enumerate(zip(pads, ends, strict=True)):
        k[i, :pad] = v[i, :pad] = k[i, end:] = v[i, end:] = math.nan
    check(q, k, v, causal=True, leftpad_k=ints(pads, device), seqused_k=ints(ends, device))
    check(q[:2], k[:2], v[:2], leftpad_k=ints([140], device).expand(2), seqused_k=ints([300], device).expand(2))


def test_rows_outside_packed_queries_never_load_left_padding(device):
    q, (_, k, v) = random_qkv(device, BF16, None, 6, 1, 1, 1, 128)[0], random_qkv(device, BF16, 1, 1, 30, 1, 1, 128)
    k[:, :9] = v[:, :9] = math.nan
    check(q, k, v, cu_seqlens_q=starts([1], device, 3), leftpad_k=ints([9], device))


def test_right_padded_queries_give_zeros(device):
    q, k, v = random_qkv(device, BF16, 2, 150, 150, 1, 1, 128)
    q[0, 70:] = k[0, 70:] = v[0, 70:] = math.nan
    lengths, sinks = ints([70, 150], device), torch.ones(1, device=device)
    out, lse = check(q, k, v, causal=True, seqused_q=lengths, seqused_k=lengths, sinks=sinks)
    assert not out[0, 70:].any() and lse[0, :, 70:].isneginf().all()


def test_lengths_outside_the_cache_are_clamped(device):
    q, k, v = random_qkv(device, BF16, 3, 1, 40, 1, 1, 128)
    wrong = {"seqused_k": ints([2**31 - 1, -5, 30], device), "leftpad_k": ints([-7, 0, 99], device)}
    results = cutekit.attention(q, k, v, return_lse=True, **wrong)
    assert_right(results, q, k, v, seqused_k=ints([40, 0, 0], device))


@pytest.mark.parametrize("page_size", [16, 48, slow(256), slow(1)])
@pytest.mark.sample(2)
def test_shuffled_pages(device, page_size):
    lengths = [150, 0, 17] if page_size == 1 else [530, 0, 17]
    q, k, v = random_qkv(device, BF16, 3, 2, lengths[0], 2, 2, 64)
    k, v, table = paged(k, v, page_size, lengths)
    check(q, k, v, causal=True, page_table=table, seqused_k=ints(lengths, device))
    if page_size == 16:
        check(q, k, v, page_table=table, seqused_k=ints(lengths, device), leftpad_k=ints([403, 0, 2], device))


def test_a_bad_page_reads_as_zeros(device):
    q, k, v = random_qkv(device, BF16, 1, 1, 64, 1, 1, 64)
    pools = [x.view(4, 16, 1, 64) for x in (k, v)]
    out = cutekit.attention(q, *pools, page_table=ints([[0, 4, -1, 2**31 - 1]], device))
    k[:, 16:] = v[:, 16:] = 0
    assert error(out, reference(q, k, v)[0]) < 5e-3


def test_prefill_and_decoding_in_one_batch(device):
    lengths = [100, 1200, 33, 0]
    q, (_, k, v) = random_qkv(device, BF16, None, 80, 1, 1, 1, 64)[0], random_qkv(device, BF16, 4, 1, 1200, 1, 1, 64)
    options = {"causal": True, "cu_seqlens_q": starts([75, 1, 1, 1], device), "seqused_k": ints(lengths, device)}
    check(q, k, v, max_seqlen_q=75, **options)
    k, v, table = paged(k, v, 16, lengths)
    check(q, k, v, page_table=table, **options)


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 128), slow(torch.float16, 40)], ids=str)
def test_an_fp8_cache_under_16_bit_queries(device, dtype, size):
    q, k, v = random_qkv(device, dtype, 2, 1, 300, 1, 1, size)
    k, v, table = paged(k.to(FP8), v.to(FP8), 16, [300, 21])
    descale = torch.tensor([[0.5], [2.0]], device=device)
    check(q, k, v, page_table=table, seqused_k=ints([300, 21], device), k_descale=descale, v_descale=0.25)


def test_fp8_without_fast_accum_is_right_beside_a_large_shared_channel(device):
    q, k, v = random_qkv(device, BF16, 1, 40, 200, 1, 1, 128)
    q[..., 0], k[..., 0] = 32, 128
    qkv = q.to(FP8), k.to(FP8), v.to(FP8)
    assert error(cutekit.attention(*qkv, fast_accum=False), reference(*qkv)[0]) < 5e-3


@pytest.mark.parametrize("lengths", [(70, 400), slow((200, 130))], ids=str)
@pytest.mark.parametrize("window", [(0, 0), slow((200, None)), (130, 7), (-1, 20), slow((2**40, 2**40))], ids=str)
def test_windows(device, window, lengths):
    check(*random_qkv(device, BF16, 1, *lengths, 1, 1, 64), window_size=window)


def test_blocks_outside_the_window_are_never_loaded(device):
    q, k, v = random_qkv(device, BF16, 1, 9, 600, 1, 1, 64)
    expected = reference(q, k, v, causal=True, window_size=(100, 5))[0]
    k[:, :491] = v[:, :491] = math.nan
    assert error(cutekit.attention(q, k, v, causal=True, window_size=(100, 5)), expected) < 5e-3


@pytest.mark.parametrize("scale", [0.5, -0.5])
def test_softcap(device, scale):
    check(*random_qkv(device, BF16, 1, 40, 300, 1, 1, 64), causal=True, softcap=3.0, softmax_scale=scale)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16], ids=str)
def test_sinks(device, dtype):
    sinks = torch.tensor([3.0, -math.inf, 60.0, -2.0], device=device).to(dtype)
    check(*random_qkv(device, BF16, 1, 30, 20, 4, 4, 128), causal=True, sinks=sinks)
    check(*random_qkv(device, BF16, 1, 3, 0, 4, 4, 128), sinks=sinks)


@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [(BF16, 8, 8), (BF16, 80, 72), slow(BF16, 192, 128), (BF16, 64, 136), (FP8, 72, 72)],
)
@pytest.mark.sample(4)
def test_head_sizes(device, dtype, size, value_size):
    check(*random_qkv(device, dtype, 1, 2, 900, 1, 1, size, value_size), causal=True)


@pytest.mark.parametrize("keys", [30, 1500])
def test_out_is_written_in_its_own_strides_and_nothing_else_is(device, keys):
    q, k, v = random_qkv(device, BF16, 1, 5, keys, 2, 2, 128, 104)
    whole = torch.full((1, 3, 6, 128), 7.0, dtype=BF16, device=device)
    out = whole[:, :2, :5, :104].transpose(1, 2)
    assert check(q, k, v, out=out)[0] is out
    out.fill_(7)
    lengths = {"cu_seqlens_q": starts([2, 3], device), "cu_seqlens_k": starts([9, keys - 9], device)}
    check(q[0], k[0], v[0], out=out[0], **lengths)
    assert (out.fill_(7) == 7).all() and (whole == 7).all()
    with pytest.raises(ValueError, match="out overlaps q"):
        cutekit.attention(q, k, k, out=q)


@pytest.mark.parametrize(("dtype", "entry"), [slow(torch.float16, 12000.0), (BF16, 25000.0), (FP8, 448.0)], ids=str)
def test_large_logits(device, dtype, entry):
    q, k = (torch.full((1, n, 1, 64), entry, device=device).to(dtype) for n in (1, 3))
    v = torch.tensor([1.0, 2.0, 6.0], device=device).view(1, 3, 1, 1).repeat(1, 1, 1, 64).to(dtype)
    assert (cutekit.attention(q, k, v) == 3).all() and (cutekit.attention(q, k, v, softmax_scale=1e9) == 3).all()


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("values", ["ones", "normal", "positive, and none for the strong key"])
@pytest.mark.parametrize("strong", [0, 70000, -1])
@pytest.mark.parametrize(("queries", "heads"), [(1, 132), (1, 1), (384, 132)])
def test_fp8_over_131072_keys_behind_a_strong_one(queries, heads, strong, values):
    torch.manual_seed(0)
    q, k, v = random_qkv("cuda", BF16, 1, queries, 131072, heads, 1, 128)
    q[..., 0], k[..., 0], k[:, strong] = 6, 0, 0
    k[:, strong, :, 0] = 22  # 11.7 logits
    v = {"ones": torch.ones_like(v), "normal": v}.get(values, v.abs().index_fill(1, ints([strong], "cuda").long(), 0))
    q, k, v = q.to(FP8), k.to(FP8).expand(-1, -1, heads, -1), v.to(FP8).expand(-1, -1, heads, -1)
    assert error(cutekit.attention(q, k, v)[:, :, :1], reference(*(x[:, :, :1] for x in (q, k, v)))[0]) <= 4e-2


@pytest.mark.sm90
@pytest.mark.sm100
def test_one_graph_serves_a_whole_generation():
    torch.manual_seed(0)
    q, k, v = random_qkv("cuda", BF16, 3, 1, 9000, 8, 2, 128)
    k, v, table = paged(k, v, 16, [9000] * 3)
    options = {"page_table": table, "seqused_k": ints([1, 1, 1], "cuda")}
    check(q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = cutekit.attention(q, k, v, return_lse=True, **options)
    for lengths in ([2, 521, 0], [9000, 3, 4000], [8999, 9000, 8191], [5, 5, 5]):
        options["seqused_k"].copy_(ints(lengths, "cuda"))
        graph.replay()
        assert_right(results, q, k, v, **options)

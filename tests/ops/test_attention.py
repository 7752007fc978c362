import itertools
import math

import pytest
import torch
from attention_reference import FP8, assert_right, error, random_qkv, reference, starts

import cutekit
from cutekit.runtime import DeviceError

pytestmark = pytest.mark.slow_on("sm100")
BF16 = torch.bfloat16


def check(q, k, v, **options):
    results = cutekit.attention(q, k, v, return_lse=True, **options)
    assert_right(results, q, k, v, **options)
    return results


def varlen(device, query_lengths, key_lengths, first=0):
    return {"cu_seqlens_q": starts(query_lengths, device, first), "cu_seqlens_k": starts(key_lengths, device, first)}


@pytest.mark.parametrize(
    ("dtype", "sizes", "causal"),
    [
        (BF16, (2, 113, 113, 2, 2, 128), True),
        (BF16, (1, 60, 200, 1, 1, 128), False),
        (FP8, (1, 113, 203, 2, 2, 128), True),
        (torch.float16, (2, 1, 150, 10, 2, 64), True),
    ],
    ids=str,
)
def test_matches_float64(device, dtype, sizes, causal):
    check(*random_qkv(device, dtype, *sizes), causal=causal)


def test_queries_before_the_first_key_give_zeros(device):
    out, lse = check(*random_qkv(device, BF16, 1, 190, 40, 1, 1, 128), causal=True)
    assert not out[:, :150].any() and lse[..., :150].isneginf().all()


@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_variable_lengths_with_empty_sequences_and_nan_padding(device, dtype):
    q, k, v = random_qkv(device, BF16, None, 190, 260, 1, 1, 128)
    q[:3] = k[:3] = v[:3] = q[179:] = k[252:] = v[252:] = math.nan
    lengths = varlen(device, [70, 0, 5, 1, 100], [140, 9, 0, 33, 67], first=3)
    check(q.to(dtype), k.to(dtype), v.to(dtype), causal=True, max_seqlen_q=100, max_seqlen_k=140, **lengths)


@pytest.mark.parametrize(("total", "heads", "kv_heads"), [(21, 6, 2), (1, 6, 2), (1, 1, 1)])
def test_variable_lengths_with_groups_of_heads_that_do_not_fill_a_tile(device, total, heads, kv_heads):
    q, k, v = random_qkv(device, BF16, None, total, total, heads, kv_heads, 64)
    lengths = [total // 3, total - total // 3]
    check(q, k, v, causal=True, **varlen(device, lengths, lengths))


def test_one_sequence_cannot_spoil_another(device):
    q, k, v = random_qkv(device, BF16, None, 100, 100, 1, 1, 128)
    k[50:] = v[50:] = math.inf
    out = cutekit.attention(q, k, v, **varlen(device, [50, 50], [50, 50]))
    assert error(out[:50], reference(q[None, :50], k[None, :50], v[None, :50])[0][0]) < 5e-3


def test_wrong_bounds_on_the_lengths_change_nothing(device):
    qkv = random_qkv(device, BF16, None, 120, 120, 1, 1, 128)
    check(*qkv, max_seqlen_q=1, max_seqlen_k=1, **varlen(device, [100, 20], [100, 20]))


@pytest.mark.parametrize("wrong", [[0, 500, 90], [90, 40, 0], [-(2**31), 2**31 - 1, -7], [5, 5, 2**31 - 1]], ids=str)
def test_wrong_cu_seqlens_stay_inside_the_tensors(wrong):
    """The simulator reports any access outside a tensor. Sequences that overlap do race for their rows."""
    tensors = [x.requires_grad_() for x in random_qkv("cpu", BF16, None, 90, 90, 1, 1, 128)]
    wrong = torch.tensor(wrong, dtype=torch.int32)
    with cutekit.sim.device("sm_90a", check_races=False) as gpu:
        cutekit.attention(*tensors, cu_seqlens_q=wrong, cu_seqlens_k=wrong).sum().backward()
    assert any("backward" in launch.name for launch in gpu.launches)


def test_descales_in_every_form(device):
    q, k, v = random_qkv(device, FP8, 2, 60, 60, 2, 2, 128)
    table = torch.tensor([[0.5, 2.0], [1.25, 0.1]], device=device)
    check(q, k, v, q_descale=table, k_descale=table.T, v_descale=table[:, :1])
    check(q, k, v, q_descale=0.5, k_descale=table[1, 0], v_descale=-3, softmax_scale=0.1)
    check(q[0], k[0], v[0], v_descale=table, k_descale=table[:1], **varlen(device, [25, 35], [40, 20]))


@pytest.mark.parametrize("scale", [0.0, -0.3, 4.0])
def test_any_softmax_scale(device, scale):
    check(*random_qkv(device, BF16, 1, 60, 140, 1, 1, 128), softmax_scale=scale, causal=True)


def test_a_tiny_scale_of_huge_scores(device):
    q, k, v = random_qkv(device, BF16, 1, 24, 140, 1, 1, 128)
    check(q * 1e17, k * 1e17, v, q_descale=0.3e-17, k_descale=1e-17)


def test_views_of_a_packed_qkv_are_not_copied(device, monkeypatch):
    monkeypatch.setattr("cutekit.ops.attention._views.copy", None)
    packed = torch.randn(2, 60, 3, 2, 128, device=device).to(BF16)
    check(*packed.unbind(2))
    check(*packed[0].unbind(1), **varlen(device, [25, 35], [25, 35]))
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in packed.unbind(2))
    check(q, k[:1].expand_as(k), v)


def test_views_that_tma_cannot_load(device):
    q, k, v = torch.randn(3, 40, 1, 129, device=device).to(BF16)[..., 1:]
    every_other = torch.tensor([0, 99, 15, 99, 40], dtype=torch.int32, device=device)[::2]
    check(q, k, v, cu_seqlens_q=every_other, cu_seqlens_k=every_other)


@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_tensors(device, sizes):
    q, k, v = random_qkv(device, FP8, *sizes, 4, 2, 64)
    out, lse = cutekit.attention(q, k, v, return_lse=True)
    assert (out.shape, out.dtype, lse.shape) == (q.shape, BF16, (sizes[0], 4, sizes[1]))
    assert not out.any() and lse.isneginf().all()


def test_torch_compile(device):
    def layer(q, k, v, lengths):
        out, lse = cutekit.attention(
            q, k, v, causal=True, v_descale=2.0, cu_seqlens_q=lengths, cu_seqlens_k=lengths, max_seqlen_k=len(k),
            return_lse=True,
        )  # fmt: skip
        return out + 1, lse, cutekit.attention(q[None], k[None], v[None], softmax_scale=0.2)

    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for total in (40, 50):
        arguments = *random_qkv(device, BF16, None, total, total, 1, 1, 128), starts([9, total - 9], device)
        assert all(map(torch.equal, compiled(*arguments), layer(*arguments)))


def tensors(q=(1, 8, 4, 64), k=(1, 8, 2, 64), v=None, dtype=BF16, **others):
    shapes = {"q": q, "k": k, "v": v or k}
    return {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()} | others


PACKED = {"q": (8, 4, 64), "k": (8, 2, 64)}
LEAF = {"q": tensors()["q"].requires_grad_()}
STARTS = torch.tensor([0, 8], dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (tensors(q=(1, 8, 4, 100), k=(1, 8, 2, 100)), ValueError, "head size is 100.*multiples of 8 up to 256"),
        (tensors(v=(1, 8, 2, 264)), ValueError, "head size of v is 264"),
        (tensors(k=(1, 8, 2, 72)), ValueError, "same head size"),
        (tensors(dtype=FP8) | {"k": tensors()["k"], "v": tensors()["v"]}, TypeError, "Under 16-bit queries"),
        (tensors(window_size=128), TypeError, r"Pass \(left, right\)"),
        (tensors(window_size=(-2, 0)), ValueError, "None or -1"),
        (tensors(window_size=(1.5, 0)), TypeError, "window_size is a float"),
        (tensors(softcap=-1.0), ValueError, "positive"),
        (tensors(sinks=torch.zeros(2)), ValueError, r"each query head, here \(4,\)"),
        (tensors(sinks=torch.zeros(4).double()), TypeError, "sinks is float64"),
        (tensors(seqused_k=STARTS), ValueError, r"seqused_k is \(2,\).*here \(1,\)"),
        (tensors(leftpad_k=STARTS[:1].long()), TypeError, "leftpad_k is int64"),
        (tensors(seqused_q=3), TypeError, "seqused_q is a int"),
        (tensors(page_table=STARTS), ValueError, r"Pass \(batch, pages\)"),
        (tensors(page_table=STARTS[:, None]), ValueError, "q has 1 sequences and page_table has 2"),
        (tensors(**PACKED, cu_seqlens_q=STARTS, cu_seqlens_k=STARTS, page_table=STARTS[None]), ValueError, "pool"),
        (tensors(out=torch.zeros(1, 8, 4, 64)), ValueError, "out is float32.*the result is bfloat16"),
        (tensors(out=torch.zeros(1, 8, 4, 65, dtype=BF16)[..., 1:]), ValueError, "TMA cannot store"),
        (tensors(k=(1, 8, 3, 64)), ValueError, "4 query heads must be a multiple of the 3"),
        (tensors(k=(2, 8, 2, 64)), ValueError, "same batch"),
        (tensors(v=(1, 9, 2, 64)), ValueError, "k and v the same shape"),
        (tensors(**PACKED), ValueError, "together with cu_seqlens"),
        (tensors(dtype=torch.float32), TypeError, "bfloat16, float16 or float8_e4m3fn"),
        (tensors(dtype=torch.float8_e5m2), TypeError, "float8_e5m2"),
        (tensors() | {"v": torch.zeros(1, 8, 2, 64).half()}, TypeError, "one type"),
        (tensors() | {"k": None}, TypeError, "k is a NoneType. Pass a dense"),
        (tensors() | {"v": tensors()["v"].to("meta")}, ValueError, "one device"),
        (tensors(page_table=STARTS[None, :1]) | LEAF, NotImplementedError, "no gradient.*page_table"),
        (tensors(k_descale=torch.ones(1)) | LEAF, NotImplementedError, "no gradient.*k_descale"),
        (tensors(dtype=FP8) | LEAF, NotImplementedError, "no gradient.*FP8"),
        (tensors(out=tensors()["q"]) | LEAF, ValueError, "cannot record gradients"),
        (tensors(**PACKED, cu_seqlens_q=STARTS), ValueError, "Pass both"),
        (tensors(**PACKED, cu_seqlens_q=STARTS.long(), cu_seqlens_k=STARTS), TypeError, "int64"),
        (tensors(**PACKED, cu_seqlens_q=STARTS, cu_seqlens_k=STARTS[:1]), ValueError, r"\(batch \+ 1,\)"),
        (tensors(q_descale=torch.ones(1, 4)), ValueError, r"here \(1, 2\)"),
        (tensors(v_descale=torch.ones(1).half()), TypeError, "v_descale is float16"),
        (tensors(softmax_scale=math.nan), ValueError, "finite"),
        (tensors(softmax_scale="1"), TypeError, "softmax_scale is a str"),
        (tensors(max_seqlen_k=8.0), TypeError, "max_seqlen_k is a float"),
        (tensors() | {"q": tensors()["q"][:, :1].expand(1, 2**28, 4, 64)}, ValueError, r"2\^30"),
    ],
)
def test_refusals(arguments, kind, message):
    with cutekit.sim.device("sm_90a") as gpu, pytest.raises(kind, match=message):
        cutekit.attention(**arguments)
    assert not gpu.launches


def test_other_devices_are_refused():
    with pytest.raises(DeviceError, match="CUDA GPU"):
        cutekit.attention(**tensors())


def test_no_grad_allows_inputs_that_require_gradients(device):
    with torch.no_grad():
        check(*(x.requires_grad_() for x in random_qkv(device, BF16, 1, 60, 60, 1, 1, 128)))


LENGTHS = [
    (113, 203), (128, 217), (113, 211), (108, 256), (256, 512), (512, 256), (1024, 1024), (1023, 1024), (1024, 1023),
    (2048, 2048), (4096, 4096),
]  # fmt: skip


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 5), (8, 1), (32, 32), (40, 5)])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [FP8, BF16], ids=str)
def test_the_large_grid(dtype, causal, batch, heads, kv_heads, lengths):
    torch.manual_seed(0)
    descales = {f"{x}_descale": torch.rand((), device="cuda") + 0.5 for x in "qkv"} if dtype == FP8 else {}
    check(*random_qkv("cuda", dtype, batch, *lengths, heads, kv_heads, 128), causal=causal, **descales)


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("dtype", [FP8, BF16, torch.float16], ids=str)
def test_each_type_and_size_from_decode_to_prefill(dtype, size):
    torch.manual_seed(0)
    for sizes, causal in itertools.product([(2, 1, 9001, 12, 2), (3, 2500, 2700, 12, 2)], [False, True]):
        check(*random_qkv("cuda", dtype, *sizes, size), causal=causal)
    queries, keys = (torch.randint(900, (40,)) * (torch.rand(40) < 0.9) for _ in range(2))
    qkv = random_qkv("cuda", dtype, None, int(queries.sum()), int(keys.sum()), 4, 4, size)
    check(*qkv, causal=True, **varlen("cuda", queries.tolist(), keys.tolist()))


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("queries", [1, 20000])
def test_fp8_over_65536_keys_with_positive_values(size, queries):
    torch.manual_seed(0)
    q, k, v = random_qkv("cuda", BF16, 1, queries, 65536, 5, 1, size)
    q, k, v = q.to(FP8), k.to(FP8), v.abs().to(FP8)
    assert error(cutekit.attention(q, k, v)[:, :64], reference(q[:, :64], k, v)[0]) <= 1e-2


@pytest.mark.sm90
@pytest.mark.sm100
def test_a_graph_follows_new_inputs_and_lengths():
    torch.manual_seed(0)
    qkv, lengths = random_qkv("cuda", BF16, None, 6000, 6000, 16, 16, 128), starts([2000] * 3, "cuda")
    options = {"causal": True, "cu_seqlens_q": lengths, "cu_seqlens_k": lengths}
    check(*qkv, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = cutekit.attention(*qkv, return_lse=True, **options)
    for new in ([10, 4000, 1990], [3000, 0, 77]):
        lengths.copy_(starts(new, "cuda"))
        qkv[0].normal_()
        graph.replay()
        assert_right(results, *qkv, **options)


@pytest.mark.sm90
@pytest.mark.sm100
def test_chained_calls_repeat_exactly_and_take_no_more_memory_than_their_output():
    q, k, v = random_qkv("cuda", BF16, 1, 16384, 16384, 4, 4, 128)
    first = cutekit.attention(cutekit.attention(q, k, v, causal=True), k, v)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(20):
        assert torch.equal(cutekit.attention(cutekit.attention(q, k, v, causal=True), k, v), first)
    assert torch.cuda.max_memory_allocated() - before < 3 * q.nbytes


@pytest.mark.sm90
@pytest.mark.sm100
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_packed_sequences_with_no_memory_before_them(dtype):
    """Freeing each tensor's neighbours unmaps them, so a descriptor that started early would fault."""
    torch.cuda.empty_cache()
    spaced = [torch.empty(12000, 40, 128, dtype=dtype, device="cuda") for _ in range(13)]
    q, k, v = (x.copy_(torch.randn(x.shape, device="cuda")) for x in spaced[3::3][:3])
    del spaced
    torch.cuda.empty_cache()
    starts = torch.tensor([0, 12000], dtype=torch.int32, device="cuda")
    packed = cutekit.attention(q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts).float()
    fixed = cutekit.attention(q[None], k[None], v[None])[0].float()
    assert (packed - fixed).norm() < 1e-2 * fixed.norm()

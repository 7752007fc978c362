"""Attention in float64, and the comparisons that the attention tests share."""

import math

import torch

import cutekit
from cutekit._kernels.attention.mask import UNLIMITED
from cutekit._kernels.attention.operands import Operands
from cutekit.ops.attention._call import ATTENTION, Options
from cutekit.ops.attention._choice import Hints

FP8 = torch.float8_e4m3fn
TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 7e-4, FP8: 4e-2}
GRADIENT_TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1.2e-3}


def random_qkv(device, dtype, batch, queries, keys, heads, kv_heads, size, value_size=None):
    """With `batch=None`, the three-dimensional tensors of a variable-length call."""
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size or size)
    return [torch.randn(shape if batch is None else (batch, *shape), device=device).to(dtype) for shape in shapes]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(lengths, device, first=0):
    return torch.tensor([first, *lengths], device=device).cumsum(0).int()


def paged(k, v, page_size, lengths):
    """A cache in shuffled pages, with NaN in every unused slot and -1 for every unused page, and its table."""
    batch, pages = len(k), -(-k.shape[1] // page_size)
    table = torch.randperm(batch * pages + 3, device=k.device)[: batch * pages].view(batch, pages)
    pools = [torch.full((batch * pages + 3, page_size, *x.shape[2:]), math.nan, device=k.device) for x in (k, v)]
    for i, length in enumerate(lengths):
        keys = torch.arange(length, device=k.device)
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table[i, keys // page_size], keys % page_size] = x[i, :length].float()
        table[i, -(-length // page_size) :] = -1
    return pools[0].to(k.dtype), pools[1].to(v.dtype), table.int()


def attend(choice, q, k, v, causal=False, window_size=(UNLIMITED, UNLIMITED), softcap=0.0, **tensors):
    """The output and the log-sum-exp, from the kernel and the splits of `choice`."""
    hints = Hints(window_size[0], 0 if causal else window_size[1], softcap > 0)
    options = Options(hints, return_lse=True, choice=choice)
    return tuple(ATTENTION.run(Operands(q, k, v, **tensors), (q.shape[-1] ** -0.5, 1.0, softcap), options)[-2:])


def kernel_name(config):
    kind = "-pretransposed" * config.pretranspose + "-widens" * config.widens
    return f"{config.dtype}-{config.head_size}-{config.rows}x{config.block}{kind}"


def sequence_reference(q, k, v, causal=False, softmax_scale=None, window_size=(None, None), softcap=0, sinks=None, **_):
    group, (left, right) = q.shape[1] // k.shape[1], (math.inf if x in (None, -1) else x for x in window_size)
    ahead = torch.arange(len(k), device=q.device) - torch.arange(len(k) - len(q), len(k), device=q.device)[:, None]
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    scale, outs, lses = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale, [], []
    step = group if len(q) * len(k) * group < 2**25 else 1
    for head in range(0, q.shape[1], step):
        scores = scale * q[:, head : head + step].transpose(0, 1) @ k[:, head // group].T
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(hidden, -math.inf)
        sink = q.new_full((step,), -math.inf) if sinks is None else sinks[head : head + step].double()
        scores = torch.cat([scores, sink.view(step, 1, 1).expand(-1, len(q), 1)], 2)
        is_empty = scores.isneginf().all(2, keepdim=True)
        scores = scores.masked_fill(is_empty, 0)
        lses.append(scores.logsumexp(2).masked_fill(is_empty[..., 0], -math.inf))
        outs.append(scores.softmax(2).masked_fill(is_empty, 0)[..., :-1] @ v[:, head // group])
    return torch.cat(outs).transpose(0, 1), torch.cat(lses)


def reference(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, page_table=None, **options):
    """The output and the log-sum-exp, for the arguments of `cutekit.attention`. Autograd can follow it."""
    batch, kv_heads = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1, k.shape[-2]
    q, k, v = (x.double() for x in (q, k, v))

    def length(name, index):
        return None if options.get(name) is None else int(options[name][index])

    def dequantized(x, name, index):
        descale = torch.as_tensor(options.get(f"{name}_descale", 1.0), device=x.device).double().expand(batch, kv_heads)
        return x * descale[index].repeat_interleave(x.shape[1] // kv_heads)[:, None]

    def owned(offsets, index):
        return index if offsets is None else slice(*offsets[index : index + 2].tolist())

    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], -math.inf)
    for i in range(batch):
        rows, used = owned(cu_seqlens_q, i), slice(length("seqused_q", i))
        keys = slice(length("leftpad_k", i), length("seqused_k", i))
        cache = (
            x[owned(cu_seqlens_k, i)] if page_table is None else x[page_table[i].long()].flatten(0, 1) for x in (k, v)
        )
        parts = map(dequantized, (q[rows][used], *(x[keys] for x in cache)), "qkv", [i] * 3)
        out[rows][used], lse[rows][used].mT[:] = sequence_reference(*parts, **options)
    return out, lse.mT


def error(result, expected):
    return float((result.double() - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_right(results, q, k, v, **options):
    """Checks the whole, and each row too, since a few wrong rows would hardly move the norm."""
    with torch.no_grad():
        (out, lse), (expected, expected_lse) = results, reference(q, k, v, **options)
        tolerance, sizes = TOLERANCES[q.dtype], expected.norm(dim=-1)
        assert (out.shape, out.dtype) == (expected.shape, torch.bfloat16 if q.dtype == FP8 else q.dtype)
        assert error(out, expected) <= tolerance, error(out, expected)
        if v.shape[-1] < 64:  # A short row may be small by chance.
            sizes = torch.maximum(sizes, sizes.mean() * (sizes > 0))
        assert ((out.double() - expected).norm(dim=-1) <= 3 * tolerance * sizes).all()
        assert lse.dtype == torch.float32
        slack = 2e-3 if q.dtype == FP8 else 1e-4 if options.get("softcap") else 2e-5
        torch.testing.assert_close(lse.double(), expected_lse, atol=5 * slack, rtol=slack)


def assert_gradients(q, k, v, through_lse=False, **options):
    """Checks the results, and the gradients of a random linear loss. Unused rows may hold NaN."""
    given = {"q": q, "k": k, "v": v} | ({} if options.get("sinks") is None else {"sinks": options["sinks"]})
    ours = {name: x.detach().requires_grad_() for name, x in given.items()}
    exact = {name: x.detach().double().requires_grad_() for name, x in given.items()}
    results = cutekit.attention(**options | ours, return_lse=True)
    assert_right(results, q, k, v, **options)
    weights = [torch.randn_like(x) for x in results[: 1 + through_lse]]
    grads = torch.autograd.grad(results[: len(weights)], list(ours.values()), weights)
    references = reference(**options | exact)[: len(weights)]
    expected = torch.autograd.grad(references, list(exact.values()), [x.double() for x in weights])
    tolerance = GRADIENT_TOLERANCES[q.dtype]
    # With few keys, dS is small only because two terms cancel, and one of them comes from the rounded output.
    out, scale = references[0].detach(), abs(options.get("softmax_scale") or q.shape[-1] ** -0.5)
    terms = (weights[0] * out).norm(dim=-1)
    floor = 0.5 * scale * q.shape[-1] ** 0.5 * float((terms * out.square().mean(-1).sqrt()).norm())
    floors = {"q": floor, "k": floor, "v": 0, "sinks": float(terms.norm())}
    for name, grad, wanted in zip(given, grads, expected, strict=True):
        assert (grad.shape, grad.dtype) == (given[name].shape, given[name].dtype)
        wrong = grad.double() - wanted
        assert wrong.norm() <= tolerance * max(wanted.norm(), floors[name]), (name, error(grad, wanted))
        if name != "sinks" and wanted.any():
            sizes = wanted.norm(dim=-1)
            assert (wrong.norm(dim=-1) <= 6 * tolerance * sizes.clamp(min=max(sizes.max(), floors[name]) / 4)).all(), (
                name
            )

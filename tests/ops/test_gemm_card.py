"""What only a real GPU can show: streams, graphs, threads, memory and size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from products import check, error, normal, operands, reference

import cutekit

pytestmark = [pytest.mark.sm90, pytest.mark.sm100]
DEEP = (256, 256, 32768)


@pytest.mark.parametrize(
    "shape", [(4096, 4096, 1024), (3000, 3000, 3000), (1001, 4097, 515), (40, 4096, 4096), DEEP], ids=str
)
@pytest.mark.parametrize("majors", ["kk", "mn"])
def test_full_size_products(shape, majors):
    check(*operands(*shape, "cuda", majors=majors))


@pytest.mark.parametrize("shape", [(1024, 1024, 512), (65, 105, 107), DEEP], ids=str)
def test_a_graph_replays_on_new_data(shape):
    m, n, k = shape
    a, b = normal(m, k, device="cuda"), normal(n, k, device="cuda").T
    cutekit.gemm(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = cutekit.gemm(a, b)
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert error(result, reference(a, b)) < 3e-3


@pytest.mark.parametrize("rows", [8, 2048])
def test_each_product_of_a_chain_sees_the_one_before(rows):
    x, weights = normal(rows, 2048, device="cuda"), [normal(2048, 2048, device="cuda").T / 45 for _ in range(20)]

    def chain(between):
        y = x
        for weight in weights:
            y = cutekit.gemm(y, weight)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(lambda: None)
    for _ in range(10):
        graph.replay()
        assert torch.equal(result, expected)


def test_threads_on_their_own_streams_share_no_workspace():
    jobs = [operands(*DEEP, "cuda") for _ in range(4)]
    assert cutekit.explain_gemm(*jobs[0]).workspace_bytes
    expected = [cutekit.gemm(*job) for job in jobs]
    torch.cuda.synchronize()

    def repeat(job):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [cutekit.gemm(*job) for _ in range(30)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results, right in zip(pool.map(repeat, jobs), expected, strict=True):
            assert all(torch.equal(result, right) for result in results)


def test_a_new_threads_first_cuda_call():
    a, b = operands(1024, 1024, 512, "cuda")
    out = torch.empty(1024, 1024, dtype=a.dtype, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cutekit.gemm, a, b, out=out).result()
    assert error(out, reference(a, b)) < 3e-3


def test_a_call_follows_the_current_stream():
    a, b = operands(1024, 1024, 512, "cuda")
    cutekit.gemm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        a.normal_()
        assert error(cutekit.gemm(a, b), reference(a, b)) < 3e-3


@pytest.mark.parametrize("shape", [(4096, 4096, 1024), DEEP], ids=str)
def test_no_memory_beyond_the_stated_workspace(shape):
    a, b = operands(*shape, "cuda")
    out = cutekit.gemm(a, b)
    torch.cuda.reset_peak_memory_stats()
    cutekit.gemm(a, b, out=out)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert 0 <= extra - cutekit.explain_gemm(a, b).workspace_bytes < 2**21  # torch rounds blocks up


@pytest.mark.parametrize("shape", [(2**16 + 8, 2**15, 64), (2**16 + 8, 2**15 + 1, 64), (2**21 + 8, 64, 1024)], ids=str)
def test_more_than_two_to_the_31_elements(shape):
    m, n, k = shape
    a, b = torch.randn(m, k, dtype=torch.bfloat16, device="cuda"), normal(n, k, device="cuda").T
    result = cutekit.gemm(a, b)
    for rows in (slice(200), slice(m // 2 - 100, m // 2 + 100), slice(-200, None)):
        assert error(result[rows], reference(a[rows], b)) < 3e-3


def test_autotuning_is_right_and_is_remembered(monkeypatch):
    from cutekit.ops.gemm._choice import GEMM
    from cutekit.runtime import _tune

    a, b = operands(512, 1024, 2048, "cuda")
    first = check(a, b, config="autotune")
    GEMM.forget()
    monkeypatch.setattr(_tune, "race", lambda *_: pytest.fail("timed a second time"))
    assert torch.equal(check(a, b, config="autotune"), first)

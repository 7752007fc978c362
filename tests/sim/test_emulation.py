"""Programs that were written for a GPU, inside `sim.emulate`."""

import copy
import dataclasses
import io
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

import cutekit
from cutekit import sim
from cutekit.runtime import DeviceError

cutlass = pytest.importorskip("cutlass")
cute = pytest.importorskip("cutlass.cute")
driver = pytest.importorskip("cuda.bindings.driver")
runtime = pytest.importorskip("cuda.bindings.runtime")
from_dlpack = cute.runtime.from_dlpack
GPU, DEFAULT_STREAM = torch.device("cuda", 0), driver.CUstream(0)


@cute.kernel
def scale_kernel(x, factor):
    index = cute.arch.thread_idx()[0]
    x[index] = x[index] * factor


@cute.jit
def scale(x, factor: cutlass.Float32 = 2.0, stream: driver.CUstream = DEFAULT_STREAM):
    scale_kernel(x, factor).launch(grid=(1, 1, 1), block=(4, 1, 1), stream=stream)


@pytest.fixture
def gpu():
    with sim.emulate() as gpu:
        yield gpu


@pytest.fixture(scope="module")
def through_ffi():
    """Compiled in one block and called in others, as libraries' caches have it."""
    with sim.emulate():
        x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (cute.sym_int(),))
        stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
        return cute.compile(scale, x, 1.0, stream, options="--enable-tvm-ffi")


@pytest.fixture
def ffi_and_gpu(through_ffi, gpu):
    return through_ffi, gpu


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def test_tensors_know_where_they_are(gpu):
    host, x = torch.arange(4.0), ones(4)
    on_gpu = [x, host.cuda(), host.to(0), host.to(x), host.type_as(x), host.to(device=GPU, dtype=torch.half), x[1:]]
    on_gpu += [x.sum(), x.new_zeros(2), torch.zeros_like(host, device="cuda"), torch.cat([x, x]), *x.max(0), x.double()]
    on_gpu += [torch.tensor([1], device="cuda"), torch.as_tensor(host, device="cuda"), copy.deepcopy(x), ones(0)]
    assert {(t.device, t.is_cuda, t.is_cpu, t.get_device()) for t in on_gpu} == {(GPU, True, False, 0)}
    on_host = [host, x.cpu(), x.to("cpu"), x.to(host), torch.ones_like(x, device="cpu"), host.copy_(x), host.view_as(x)]
    assert {(t.device.type, t.is_cuda) for t in on_host} == {("cpu", False)}
    assert repr(x) == "tensor([1., 1., 1., 1.], device='cuda:0')"
    assert repr(x.sum().half()) == "tensor(4., device='cuda:0', dtype=torch.float16)"


def test_a_move_copies_and_staying_does_not(gpu):
    host, array = torch.zeros(4), np.zeros(4)
    x = host.cuda()
    assert x.cuda() is x and x.to("cuda") is x and host.cpu() is host
    x += 1
    x.cpu().add_(1)
    torch.as_tensor(array, device="cuda").add_(1)
    assert (host.sum(), x.sum(), array.sum()) == (0, 4, 0)
    with pytest.raises(TypeError, match=r"Tensor.cpu\(\)"):
        x.numpy()
    with pytest.raises(RuntimeError, match="one GPU"):
        host.to("cuda:1")


def test_allocations_are_aligned_and_start_as_nan(gpu):
    made = [ones(n) + 1 for n in (1, 3, 100, 2**18)] + [ones(3).resize_(99), torch.add(ones(9), 1, out=ones(0))]
    assert [(t.data_ptr() % 512, t.is_cuda) for t in made] == [(0, True)] * 6
    assert made[-2][:3].tolist() == [1] * 3 and made[-1].tolist() == [2] * 9
    assert torch.empty(3, device="cuda").isnan().all() and torch.empty_like(made[0]).isnan().all()


def test_defaults_generators_pinning_and_loading(gpu):
    with torch.device("cuda"):
        assert torch.nn.Linear(1, 1).weight.is_cuda and not torch.ones(1, device="cpu").is_cuda
    draws = [torch.randn(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
    assert torch.equal(*draws)
    assert torch.ones(2).pin_memory().is_pinned() and not torch.empty(2, pin_memory=True).is_cuda
    torch.save(draws[0], file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")
    assert loaded.is_cuda and torch.equal(loaded, draws[0])


def test_a_model_trains_as_on_the_cpu(gpu):
    def train(device):
        torch.manual_seed(0)
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        x = torch.randn(2, 3, 8, requires_grad=True)
        with torch.autocast(device, dtype=torch.bfloat16):
            assert model.linear1(x.to(device)).dtype == torch.bfloat16
        torch.utils.checkpoint.checkpoint(model, x.to(device), use_reentrant=False).square().sum().backward()
        optimizer.step()
        assert {p.grad.device.type for p in model.parameters()} == {device} and not x.grad.is_cuda
        return model.linear1.weight.cpu(), x.grad

    torch.testing.assert_close(train("cuda"), train("cpu"))


def test_function_transforms_keep_the_device(gpu):
    def loss(w, sample):
        product = sample.cuda() @ w
        assert product.is_cuda
        return product.square().sum()

    gradients = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(ones(2, 2), torch.ones(3, 1, 2))
    assert gradients.is_cuda and gradients.eq(4).all()


def test_cutekits_own_calls(gpu):
    a = torch.randn(64, 64, device="cuda").bfloat16().requires_grad_()
    out, want = torch.compile(cutekit.gemm)(a, a), a.double() @ a.double()
    assert out.is_cuda and out.requires_grad and (out - want).norm() < 5e-3 * want.norm()
    assert len(gpu.launches) == 1


def test_what_cutekit_compiles_for_a_gpu_is_as_elsewhere(gpu):
    @dataclasses.dataclass(frozen=True)
    class Launcher:
        def arguments(self):
            return (cute.runtime.make_fake_compact_tensor(cutlass.Float32, (4,)),)

        @cute.jit
        def __call__(self, x, stream):
            scale(x, 2.0, stream)

    artifact = cutekit.runtime.compile_kernel(Launcher(), "sm_90a")
    assert ".loc" not in artifact.ptx and b"cutekit1" not in artifact.object_code


def test_a_custom_operator_for_cuda_alone(ffi_and_gpu):
    @torch.library.custom_op("emulation_test::triple", mutates_args=(), device_types="cuda")
    def triple(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(4, device=x.device).copy_(x)
        ffi_and_gpu[0](out, 3.0)
        return out

    triple.register_autograd(lambda _, gradient: triple(gradient))
    x = ones(4, requires_grad=True)
    triple(x).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_every_way_to_call_a_function(gpu):
    x = ones(4)
    scale(x)
    compiled = cute.compile(scale, from_dlpack(x, assumed_align=256), stream=cute.runtime.make_fake_stream())
    compiled(from_dlpack(x), factor=3.0, stream=driver.CUstream(torch.cuda.Stream().cuda_stream))
    compiled(x, 5.0, cute.runtime.make_fake_stream())
    assert x.tolist() == [30] * 4
    with pytest.raises(ValueError, match="`x` was compiled for Float32, and is called with Float16"):
        compiled(from_dlpack(x.half()))
    with pytest.raises(ValueError, match=r"compiled for \(4,\):\(1,\), and is called with \(4,\):\(2,\)"):
        compiled(from_dlpack(ones(8)[::2]))
    with pytest.raises(sim.OutOfBounds, match='move that to "cuda"'):
        compiled(from_dlpack(torch.ones(4)))


def test_tvm_ffi_exports_threads_and_faults(ffi_and_gpu, tmp_path):
    compiled, gpu = ffi_and_gpu
    x = ones(4)
    compiled.export_to_c(str(tmp_path / "scale.o"), "scale")
    cute.runtime.load_module(str(tmp_path / "scale.o"), enable_tvm_ffi=True).scale(x, 3.0)
    thread = threading.Thread(target=lambda: compiled(x.add_(ones(4)), factor=2.0))
    thread.start()
    thread.join()
    assert x.tolist() == [8] * 4
    with pytest.raises(sim.OutOfBounds, match=rf"8 bytes past .* shape \(2,\)(?s:.*){__file__}:29"):
        compiled(ones(2), 2.0)
    with pytest.raises(ValueError, match="device_type"):
        compiled(torch.ones(4), 2.0)


def test_memory_behind_a_pointer_may_have_been_freed(gpu):
    @cute.jit
    def by_pointer(pointer):
        x = cute.make_tensor(pointer, cute.make_layout(4))
        scale_kernel(x, cutlass.Float32(2)).launch(grid=(1, 1, 1), block=(4, 1, 1))

    x = ones(4)
    pointer = cute.runtime.make_ptr(cutlass.Float32, x.data_ptr(), cute.AddressSpace.gmem)
    by_pointer(pointer)
    assert x.tolist() == [2] * 4
    del x
    with pytest.warns(sim.SimulationWarning, match=r"shape \(4,\) .* has been freed"):
        by_pointer(pointer)


def test_products_that_torch_has_only_for_cuda(gpu):
    a, b = (torch.randint(-4, 5, (rows, 128), device="cuda").double() for rows in (256, 128))
    narrow = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T
    powers = [2.0 ** torch.randint(-2, 3, (len(x), 4), device="cuda") for x in (a, b)]
    tiles = [p.reshape(-1, 4, 32, 4).transpose(1, 2).flatten().to(torch.float8_e8m0fnu) for p in powers]
    want = (a * powers[0].repeat_interleave(32, 1)) @ (b * powers[1].repeat_interleave(32, 1)).T
    assert torch.equal(torch._scaled_mm(*narrow, *tiles, out_dtype=torch.float32), want.float())
    by_32, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    got = F.scaled_mm(*narrow, tiles[0], by_32, tiles[1], by_32, swizzle, swizzle, output_dtype=torch.float32)
    assert got.is_cuda and torch.equal(got, want.float())
    rows, columns = powers[0][:, :1], powers[1][:, :1].T
    assert torch.equal(torch._scaled_mm(*narrow, rows, columns, out_dtype=torch.float64), a @ b.T * rows * columns)
    ends, twice = torch.tensor([64, 256], dtype=torch.int32, device="cuda"), torch.stack([columns[0], 2 * columns[0]])
    got = torch._scaled_grouped_mm(narrow[0], narrow[1].expand(2, -1, -1), rows[:, 0], twice, ends)
    assert torch.equal(got, (a @ b.T * rows * twice.repeat_interleave(torch.tensor([64, 192]), 0)).bfloat16())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        assert F.scaled_dot_product_attention(*[ones(1, 1, 2, 8)] * 3).eq(1).all()
    assert torch.equal(torch.mm(a.bfloat16(), b.T.bfloat16(), out_dtype=torch.float32), (a @ b.T).float())


def test_a_graph_runs_only_when_replayed(ffi_and_gpu):
    x, steps, host, graph = ones(4), ones(1), torch.zeros(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = torch.nn.functional.linear(x[None, None], torch.eye(4, device="cuda"), x).flatten()
        ffi_and_gpu[0](y, 10.0)
        z = y - steps.add_(1)
        host += 1
    assert steps.item() == 1 and z.isnan().all()
    for value, want in ((1, 18), (3, 57)):
        x.fill_(value)
        graph.replay()
        assert z.tolist() == [want] * 4
    assert host.item() == 1
    with pytest.raises(RuntimeError, match="while a CUDA graph is captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()


def test_a_graphed_module_has_the_right_gradients(gpu):
    layer = torch.nn.Linear(2, 3).cuda()
    graphed, x = torch.cuda.make_graphed_callables(layer, (ones(2),)), torch.tensor([2.0, 5.0], device="cuda")
    out = graphed(x)
    out.sum().backward()
    torch.testing.assert_close(out, layer.weight @ x + layer.bias)
    assert torch.equal(layer.weight.grad, x.expand(3, 2))


def test_a_function_runs_only_on_its_own_architecture(through_ffi):
    with sim.emulate("sm_100a"), pytest.raises(ValueError, match="compiled for sm_90a, and the device is sm_100a"):
        through_ffi(ones(4), 2.0)


def test_streams_events_and_queries():
    with sim.emulate("sm_100a", sm_count=6):
        start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(), torch.cuda.Stream()
        start.record()
        with torch.cuda.stream(stream):
            assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        assert start.elapsed_time(stream.record_event(end)) > 0
        assert torch.cuda.get_device_capability() == (10, 0)
        assert torch.cuda.get_device_properties(0).multi_processor_count == 6
        hardware = cutlass.utils.HardwareInfo()
        assert (hardware.get_device_multiprocessor_count(), hardware.get_max_active_clusters(2)) == (6, 3)


def test_the_driver_and_runtime_calls(gpu):
    (status, address), host = driver.cuMemAlloc(16), np.zeros(4, np.int32)
    _, stream = runtime.cudaStreamCreate()
    driver.cuMemcpyHtoD(address, np.arange(4, dtype=np.int32), 16)
    runtime.cudaStreamBeginCapture(stream, runtime.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal)
    driver.cuMemsetD32Async(address, 7, 2, stream)
    _, graph = runtime.cudaStreamEndCapture(stream)
    for want in ([0, 1, 2, 3], [7, 7, 2, 3]):
        runtime.cudaMemcpy(host, int(address), 16, runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost)
        assert (status, host.tolist()) == (driver.CUresult.CUDA_SUCCESS, want)
        runtime.cudaGraphLaunch(runtime.cudaGraphInstantiate(graph, 0)[1], stream)
    with pytest.raises(sim.OutOfBounds, match="20 bytes"):
        runtime.cudaMemset(int(address), 0, 20)
    with pytest.raises(sim.Unsupported, match="cuMemAddressReserve"):
        driver.cuMemAddressReserve(1, 1, 0, 0)


def test_leaving_puts_everything_back(through_ffi):
    from cutlass.base_dsl import compiler, env_manager, jit_executor

    owners = [torch, torch._C, torch.cuda, torch.accelerator, torch.version, torch.autograd, threading.Thread]
    owners += [driver, runtime, compiler.Compiler, env_manager.EnvironmentVarManager, jit_executor.JitExecutor]
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), sim.emulate():
        x = ones(8, 8).half()
        torch.cuda.CUDAGraph().capture_begin()
        raise KeyError
    for owner, attributes in zip(owners, before, strict=True):
        assert [name for name, value in vars(owner).items() if attributes.get(name, owner) is not value] == []
    assert not torch._C._len_torch_function_stack() and not torch._C._len_torch_dispatch_stack()
    assert x.device.type == "cpu"
    with pytest.raises(DeviceError):
        cutekit.gemm(x, x)


def test_blocks_nest(ffi_and_gpu):
    compiled, outer = ffi_and_gpu
    x = ones(4)
    with sim.emulate("sm_100a") as inner:
        scale(x.cpu().cuda())
        scale(x)
        assert torch.cuda.get_device_capability() == (10, 0)
        sim.install()
    compiled(x, 3.0)
    assert (len(inner.launches), len(outer.launches), x.tolist()) == (2, 1, [6] * 4)
    assert torch.cuda.get_device_capability() == (9, 0) and x.is_cuda


def test_a_notebook_installs_it_again_and_again():
    available = torch.cuda.is_available()
    try:
        sim.install()
        assert sim.install("sm_100a").arch == "sm_100a" and torch.cuda.get_device_capability() == (10, 0)
        with sim.emulate(), pytest.raises(RuntimeError, match="Leave that block"):
            sim.uninstall()
    finally:
        sim.uninstall()
    assert torch.cuda.is_available() == available

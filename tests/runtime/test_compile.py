import dataclasses
import multiprocessing
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass.cute import _tvm_ffi_args_spec_converter as converter

import cutekit
from cutekit import sim
from cutekit._kernels.gemm.base import GemmSpec, OperandSpec
from cutekit.device.epilogue import Epilogue
from cutekit.gemm_sm90 import Config
from cutekit.runtime import _compile, compile_kernel, target_for

HALF = OperandSpec("float16")


def small_gemm(activation=None):
    return Config((64, 8), warpgroups=1)._kernel(
        GemmSpec(HALF, HALF, Epilogue("float16", "scatter", activation=activation))
    )


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts real builds, in an empty cache. Each `fresh` call acts as a new process's first."""
    monkeypatch.setenv("CUTEKIT_CACHE_DIR", str(tmp_path))
    built, build = [], _compile._build
    monkeypatch.setattr(_compile, "_build", lambda *args: built.append(args) or build(*args))
    yield built
    _compile.toolchain.cache_clear()


def fresh(kernel):
    _compile.toolchain.cache_clear()
    return compile_kernel.__wrapped__(kernel, "sm_90a")


def test_the_cache_serves_a_kernel_until_something_that_it_depends_on_changes(builds, monkeypatch, tmp_path):
    first = fresh(small_gemm())
    assert "wgmma.mma_async" in first.ptx and first.stack_bytes == 0 and 0 < first.registers < 256
    assert fresh(small_gemm()) == first and len(builds) == 1
    monkeypatch.setattr("cutlass.__version__", "99")
    fresh(small_gemm())
    assert len(builds) == 2
    (tmp_path / "package").mkdir()
    (tmp_path / "package/kernel.py").write_text("changed")
    monkeypatch.setattr(_compile, "_PACKAGE", tmp_path / "package")
    fresh(small_gemm())
    assert len(builds) == 3


def test_users_code_stays_off_the_disk_and_compiles_from_any_thread(builds, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        double, square = pool.map(fresh, [small_gemm(lambda x: x + x), small_gemm(lambda x: x * x)])
    assert double.ptx != square.ptx
    assert not list(tmp_path.iterdir())


def test_the_temporary_folder_may_have_any_name(tmp_path, monkeypatch):
    (folder := tmp_path / 'o\'brien "x" {y}').mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert "wgmma" in fresh(small_gemm(lambda x: x + x)).ptx


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_compilation_can_compile():
    is_tracing = threading.Event()

    def announce(x):
        is_tracing.set()
        return x

    child = multiprocessing.get_context("fork").Process(target=fresh, args=[small_gemm(lambda x: -x)], daemon=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fresh, small_gemm(announce))
        assert is_tracing.wait(120)
        child.start()
    child.join(120)
    assert child.exitcode == 0


@dataclasses.dataclass(frozen=True)
class IndexesRegistersAtRunTime:
    def arguments(self):
        return (Int32(0),)

    @cute.jit
    def __call__(self, index: Int32, stream: CUstream):
        self.kernel(index).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)

    @cute.kernel
    def kernel(self, index: Int32):
        values = cute.make_rmem_tensor(100, Float32)
        values.fill(1.0)
        values[index] = 2.0
        cute.printf(values[index // 2])


def test_local_memory_shows_as_stack_bytes():
    assert compile_kernel(IndexesRegistersAtRunTime(), "sm_90a").stack_bytes >= 400


def test_kernels_compile_when_the_dsl_follows_their_arguments_annotations(monkeypatch):
    """Importing QuACK or FlashAttention-4 makes it do so. These kernels put other tuples in the GEMM's fields."""
    convert = converter._convert_single_arg
    with sim.device():
        x = torch.ones(1, 64, 64, dtype=torch.bfloat16)
        cutekit.grouped_gemm(x[0], x, torch.tensor([64], dtype=torch.int32))
        cutekit.conv(x, x.view(32, 64, 2))
        kinds = {type(kernel): kernel for kernel in target_for(x.device)._functions}

    def by_annotation(value, name, kind, context):
        return convert(value, name, type(value) if hasattr(value, "_fields") else kind, context)

    monkeypatch.setattr(converter, "_convert_single_arg", by_annotation)
    assert len(kinds) >= 3
    for kernel in kinds.values():
        assert _compile._build(kernel, "sm_90a").ptx

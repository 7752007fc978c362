"""Users' own DSL kernels, through their real host code."""

import collections
import xml.etree.ElementTree

import pytest
import torch

import cutekit
from cutekit import sim
from cutekit.runtime import DeviceError
from cutekit.tma import TmaError

cutlass = pytest.importorskip("cutlass")
cute = pytest.importorskip("cutlass.cute")
tensor_map = pytest.importorskip("cutlass.experimental.cuda.tensor_map")


@cute.kernel
def scale_kernel(x, out, factor, count):
    index = cute.arch.block_idx()[0] * 32 + cute.arch.thread_idx()[0]
    if index < count:
        out[index] = x[index] * factor  # the line that overruns
    if index == 1:
        cute.printf("{} items, times %.1f", count, factor)


@cute.jit
def scale(x, out, passes: cutlass.Constexpr, factor: cutlass.Float32, count: cutlass.Int32):
    for k in cutlass.range_constexpr(passes):
        scale_kernel(out if k else x, out, factor, count).launch(
            grid=(cute.ceil_div(count, 32), 1, 1), block=(32, 1, 1)
        )


@pytest.fixture(scope="module")
def scale_twice():
    with sim.device() as gpu:
        return gpu.compile(scale, torch.ones(8), torch.ones(8), 2, 1.0, 8)


def test_the_host_code_decides_the_launches(scale_twice, capsys):
    x = torch.arange(70.0)
    with sim.device() as gpu:
        out = torch.empty(70)
        gpu.run(scale_twice, x, out, 2, 3.0, 69)
    assert torch.equal(out[:69], 9 * x[:69])
    assert out[69].isnan()
    assert [(launch.grid, launch.block) for launch in gpu.launches] == [((3, 1, 1), (32, 1, 1))] * 2
    assert capsys.readouterr().out == "69 items, times 3.0\n" * 2


def test_a_report_names_the_line_of_python(scale_twice):
    with sim.device() as gpu, pytest.raises(sim.OutOfBounds, match=r"4 bytes past .* shape \(40,\)") as caught:
        gpu.run(scale_twice, torch.ones(64), torch.ones(64)[:40], 2, 3.0, 41)
    with open(__file__) as source:
        line = next(number for number, text in enumerate(source, 1) if text.endswith("that overruns\n"))
    assert f"warp 0 of CTA (1, 0, 0)\n    {__file__}:{line}, PTX line" in str(caught.value)


def test_a_launch_that_the_driver_would_refuse(scale_twice):
    with sim.device() as gpu, pytest.raises(sim.SimulationError, match=r"grid of \(0, 1, 1\).*at least 1"):
        gpu.run(scale_twice, torch.ones(8), torch.ones(8), 2, 3.0, 0)


def test_a_function_runs_only_on_its_own_architecture(scale_twice):
    with sim.device("sm_100a") as gpu, pytest.raises(ValueError, match="compiled for sm_90a"):
        gpu.run(scale_twice, torch.ones(8), torch.ones(8), 2, 3.0, 8)


def test_memory_behind_a_pointer_must_be_named():
    @cute.jit
    def by_pointer(pointer):
        x = cute.make_tensor(pointer, cute.make_layout(1))
        scale_kernel(x, x, cutlass.Float32(2), cutlass.Int32(1)).launch(grid=(1, 1, 1), block=(1, 1, 1))

    x = torch.ones(1)
    pointer = cute.runtime.make_ptr(cutlass.Float32, x.data_ptr(), cute.AddressSpace.gmem)
    with sim.device() as gpu:
        with pytest.raises(sim.OutOfBounds, match="tensors="):
            gpu.run(by_pointer, pointer)
        gpu.run(by_pointer, pointer, tensors=[x])
    assert x.item() == 2


def test_tensors_from_dlpack_work_too():
    x, out = torch.ones(4), torch.zeros(4)
    with sim.device() as gpu:
        gpu.run(scale, cute.runtime.from_dlpack(x), cute.runtime.from_dlpack(out), 1, 5.0, 4)
    assert out.tolist() == [5] * 4


def test_keywords_defaults_and_fake_streams():
    from cuda.bindings import driver

    default = driver.CUstream(0)

    @cute.jit
    def on_stream(x, factor: cutlass.Float32 = 2.0, stream: driver.CUstream = default):
        scale_kernel(x, x, factor, cutlass.Int32(1)).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)

    x = torch.ones(1)
    with sim.device() as gpu:
        gpu.run(on_stream, x)
        gpu.run(on_stream, x=x, factor=3.0, stream=cute.runtime.make_fake_stream())
    assert x.item() == 6


def test_a_tensor_of_another_type_is_refused(scale_twice):
    with sim.device() as gpu, pytest.raises(ValueError, match="`out` was compiled for Float32, .* with Float16"):
        gpu.run(scale_twice, torch.ones(8), torch.ones(8).half(), 2, 3.0, 8)
    assert not gpu.launches


def test_plain_numbers_in_tuples_are_refused_only_where_the_dsl_would_misread_them():
    @cute.jit
    def by_pair(x, pair):
        scale_kernel(x, x, pair[0], cutlass.Int32(pair[1])).launch(grid=(1, 1, 1), block=(1, 1, 1))

    x, named = torch.ones(1), collections.namedtuple("Pair", "factor count")
    with sim.device() as gpu:
        narrow = gpu.compile(by_pair, x, (cutlass.Float32(0), cutlass.Int32(0)))
        wide = gpu.compile(by_pair, x, (cutlass.Float32(0), cutlass.Int64(0)))
        gpu.run(narrow, x, (3.0, 1))
        with pytest.raises(ValueError, match=r"`pair\[0\]` .* Pass Float32\(3.0\)"):
            gpu.run(narrow, x, named(3.0, 1))
        with pytest.raises(ValueError, match=r"`pair\[1\]` .* Pass Int64\(1\)"):
            gpu.run(wide, x, (3.0, 1))
    assert x.item() == 3


def test_a_tensor_map_that_the_driver_would_refuse():
    @cute.jit
    def encode(rows: cutlass.Int32):
        tensor_map.create_tensor_map_tiled(1024, cutlass.Float16, [64, rows], [8], [64, 8])

    with sim.device() as gpu, pytest.raises(TmaError, match="global_dim"):
        gpu.run(encode, 0)


def test_host_calls_that_it_does_not_provide():
    from cutlass._mlir.dialects import cuda

    @cute.jit
    def make_stream(unused: cutlass.Int32):
        cuda.stream_create()

    with sim.device() as gpu, pytest.raises(sim.Unsupported, match="cudaStreamCreate"):
        gpu.run(make_stream, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"arch": "sm_80"}, "sm_90a, sm_100a"), ({"sm_count": 0}, "from 1 to 256"), ({"seed": "x"}, "integer")],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message), sim.device(**arguments):
        pass


ENTRY = ".entry k(.param .u32 n) { ret; }"


@pytest.mark.parametrize(
    ("ptx", "args", "launch", "error", "message"),
    [
        ("", (), {}, ValueError, "one .entry, and this has 0"),
        (ENTRY, (), {}, ValueError, "takes 1 arguments, not 0"),
        (ENTRY, (torch.ones(1),), {}, ValueError, "not a value of 4 bytes"),
        (".target sm_100a " + ENTRY, (1,), {}, ValueError, "for sm_100a"),
        (ENTRY[:-1], (1,), {}, sim.Unsupported, "does not end"),
        (ENTRY.replace("ret", "bra NOWHERE"), (1,), {}, sim.Unsupported, "no label NOWHERE"),
        (ENTRY.replace("ret", "setmaxnreg.inc.sync.aligned.u32 many"), (1,), {}, sim.Unsupported, "this form"),
        (ENTRY.replace("ret", "trap"), (1,), {}, sim.SimulationError, "trapped"),
        (ENTRY, (1,), {"block": 0}, sim.SimulationError, "at least 1"),
        (ENTRY, (1,), {"block": 1025}, sim.SimulationError, "at most 1024 threads"),
        (ENTRY, (1,), {"grid": 3, "cluster": 2}, sim.SimulationError, "must divide the grid"),
        (ENTRY, (1,), {"grid": 2**31 - 1}, sim.SimulationError, "more threads than max_instructions"),
        (ENTRY, (1,), {"shared_bytes": 232449}, sim.SimulationError, "can have 232448"),
    ],
)
def test_bad_ptx_and_bad_launches(ptx, args, launch, error, message):
    with sim.device() as gpu, pytest.raises(error, match=message):
        gpu.run_ptx(ptx, *args, **launch)


def test_leaving_the_block_puts_everything_back():
    mode, a = torch.get_deterministic_debug_mode(), torch.ones(8, 8).half()
    with pytest.raises(KeyError), sim.device():
        raise KeyError
    assert torch.get_deterministic_debug_mode() == mode
    with pytest.raises(DeviceError):
        cutekit.gemm(a, a)


def test_the_timeline_shows_the_pipeline():
    a = torch.ones(128, 256).bfloat16()
    with sim.device(timeline=True) as gpu:
        assert cutekit.gemm(a, a.T).eq(256).all()
    timeline = gpu.launches[0].timeline()
    first = {row: min(s.start for s in timeline.spans if s.row == row) for row in ("TMA loads", "tensor cores")}
    assert 0 < first["TMA loads"] < first["tensor cores"]
    assert any(span.kind == "wait" and span.label.startswith("mbarrier") for span in timeline.spans)
    rows = [f"warp {k}" for k in range(gpu.launches[0].block[0] // 32)] + ["TMA loads", "TMA stores", "tensor cores"]
    assert [line[:13].strip() for line in str(timeline).splitlines()[:-1]] == rows
    picture = xml.etree.ElementTree.fromstring(timeline._repr_svg_())
    assert set(rows) <= {node.text for node in picture}
    with pytest.raises(ValueError, match="never ran"):
        gpu.launches[0].timeline((99, 0, 0))


def test_a_timeline_has_to_be_asked_for(scale_twice):
    with sim.device() as gpu:
        gpu.run(scale_twice, torch.ones(8), torch.ones(8), 2, 3.0, 8)
    with pytest.raises(ValueError, match="timeline=True"):
        gpu.launches[0].timeline()

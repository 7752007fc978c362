import json
from pathlib import Path

import instruction_cases
import numpy as np
import pytest
import torch
from instruction_cases import ELEMENTWISE, SAMPLES, digest, elementwise, patterns
from ptx_kernels import kernel, run

from cutekit import sim

CPU = torch.device("cpu")
RECORDED = json.loads((Path(__file__).parents[1] / "data" / "instructions.json").read_text())["answers"]


@pytest.mark.only("sm90")
def test_every_instruction_gives_the_bits_that_a_card_gave(device):
    assert {name: digest(case.answer(device)) for name, case in instruction_cases.cases().items()} == RECORDED


def test_lanes_that_agree_give_the_same_bits_as_lanes_that_differ():
    with sim.device():
        for form in ELEMENTWISE:
            together, apart = (elementwise(form, uniform).answer(CPU).reshape(SAMPLES, -1) for uniform in (True, False))
            assert (together[:32] == apart[:32]).all(), form


@pytest.mark.only("sm90")
@pytest.mark.parametrize(
    ("opcode", "function"),
    [
        ("ex2.approx.ftz", np.exp2),
        ("lg2.approx", np.log2),
        ("rcp.approx.ftz", np.reciprocal),
        ("rsqrt.approx", lambda x: x**-0.5),
        ("tanh.approx", np.tanh),
        ("sin.approx", np.sin),
        ("cos.approx", np.cos),
    ],
)
def test_approximate_functions(device, opcode, function):
    x = np.linspace(0.1, 3, 32, dtype=np.float32)
    body = f"""mad.wide.u32 %d0, %t, 4, %in; ld.global.f32 %r0, [%d0]; {opcode}.f32 %r0, %r0;
mad.wide.u32 %d0, %t, 4, %out; st.global.f32 [%d0], %r0;"""
    np.testing.assert_allclose(run(device, kernel(body), x, x), function(x.astype(float)), rtol=1e-3, atol=1e-6)


def test_a_minimum_can_stop_at_zero():
    body = "min.relu.s32 %r0, -4, 9; min.relu.s32 %r1, 4, 9; st.global.v2.b32 [%out], {%r0, %r1};"
    with sim.device():
        assert run(CPU, kernel(body), torch.ones(1), torch.ones(2).int()).tolist() == [0, 4]


def test_carries_chain_through_wide_numbers():
    a, b = (int.from_bytes(instruction_cases.noise(name, 2).tobytes(), "little") for name in "ab")
    body = """ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%in]; mad.lo.cc.u32 %r4, %r0, %r2, -1;
madc.hi.u32 %r5, %r0, %r2, 0;
sub.cc.u32 %r6, 0, %r0; subc.cc.u32 %r7, 0, %r1; subc.u32 %r8, 0, 0; add.cc.u32 %r9, %r0, -1; addc.u32 %r10, 0, 0;
st.global.v4.u32 [%out], {%r4, %r5, %r6, %r7}; st.global.v2.u32 [%out+16], {%r8, %r10};"""
    with sim.device():
        out = run(CPU, kernel(body), np.array([a, b], np.uint64), np.zeros(3, np.uint64))
    assert out.tolist() == [a % 2**32 * (b % 2**32) + 2**32 - 1, 2**64 - a, 2**33 - 1]


def test_the_dsls_math_library():
    cutlass, cute = pytest.importorskip("cutlass"), pytest.importorskip("cutlass.cute")

    names = ["sin", "cos", "tan", "asin", "atan", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "erf"]

    @cute.kernel
    def apply_kernel(x, out):
        thread = cute.arch.thread_idx()[0]
        for row in cutlass.range_constexpr(len(names)):
            out[row, thread] = getattr(cute.math, names[row])(x[thread])

    @cute.jit
    def apply(x, out):
        apply_kernel(x, out).launch(grid=(1, 1, 1), block=(32, 1, 1))

    x = torch.cat([torch.linspace(-1, 1, 24), torch.logspace(0.5, 30, 8)])
    out = torch.zeros(len(names), 32)
    with sim.device() as gpu:
        gpu.run(apply, x, out)
    want = torch.stack([getattr(torch, name)(x.double()).float() for name in names])
    torch.testing.assert_close(out, want, rtol=1e-6, atol=0, equal_nan=True)


def test_blackwell_mixes_precisions_and_packs_float32():
    body = """ld.global.b16 %h0, [%in]; mov.f32 %r0, 0.25; add.rn.f32.bf16 %r1, %h0, %r0;
fma.rn.f32.bf16 %r2, %h0, %h0, %r0; mov.b64 %d0, {%r1, %r2}; mul.rn.f32x2 %d0, %d0, %d0; max.f32 %r3, %r0, %r2, %r1;
st.global.b64 [%out], %d0; st.global.b32 [%out+8], %r3;"""
    with sim.device("sm_100a"):
        out = run(CPU, kernel(body, "sm_100a"), patterns([3], "bf16"), torch.zeros(3))
    assert out.tolist() == [3.25**2, 9.25**2, 9.25]


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("vadd4.u32.u32.u32 %r0, %r1, %r2, %r3;", "the instruction vadd4.u32.u32.u32"),
        ("add.sat.s32 %r0, %r1, %r2;", "the qualifier .sat"),
        ("prmt.b32.f4e %r0, %r1, %r2, %r3;", "the qualifier .f4e"),
        ("mov.u32 %r0, %pm0;", "%pm0"),
        ("call.uni helper;", "calls to functions"),
        ("wgmma.mma_async.sp.sync.aligned.m64n8k32.f32.f16.f16 {%r0,%r1,%r2,%r3}, %d0, %d1, %r4, 0, 1, 1, 1;", ".sp"),
    ],
)
def test_what_it_does_not_know_is_an_error_before_anything_runs(statement, named):
    out = torch.zeros(1, dtype=torch.int32)
    with sim.device() as gpu, pytest.raises(sim.Unsupported, match=named):
        gpu.run_ptx(kernel(f"st.global.u32 [%out], 1; {statement}"), out, out)
    assert out.item() == 0

"""Descriptors that a kernel changes before it uses them."""

import dataclasses

import pytest
import torch
from ptx_kernels import kernel, run, wait, when

from cutekit import sim
from cutekit.sim import _tensormap
from cutekit.tma import TensorMap

START = TensorMap("float32", (64, 8, 2), (256, 2048), (8, 2, 1))


@pytest.mark.parametrize(
    ("field", "mode", "value", "changes"),
    [
        ("global_dim", 2, 70000, {"global_dim": (64, 8, 70000)}),
        ("global_stride", 1, 2**38 + 32, {"global_strides": (256, 2**38 + 32)}),
        ("box_dim", 0, 16, {"box_dim": (16, 2, 1)}),
        ("box_dim", 2, 256, {"box_dim": (8, 2, 256)}),
        ("element_stride", 1, 2, {"element_strides": (1, 2, 1)}),
        ("elemtype", 0, 10, {"dtype": "bfloat16"}),
        ("elemtype", 0, 11, {"dtype": "tfloat32"}),
        ("swizzle_mode", 0, 2, {"swizzle_bytes": 64}),
        ("fill_mode", 0, 1, {"oob_fill": "nan"}),
    ],
)
def test_a_replaced_field_equals_one_that_was_encoded(field, mode, value, changes):
    replaced = _tensormap.replace(_tensormap.encode(START, 4096, "sm_90a"), field, mode, value)
    assert replaced == _tensormap.encode(dataclasses.replace(START, **changes), 4096, "sm_90a")


def load_rows(stride):
    """Edits a copy of the descriptor in shared memory, publishes it behind the output, and loads through it."""
    edit = f"""add.u64 %d1, %in, 16; tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%s+128], %d1;
tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%s+128], 0, {stride}; mbarrier.init.shared.b64 [%s], 1;"""
    load = """fence.proxy.tensormap::generic.acquire.gpu [%d2], 128; mbarrier.arrive.expect_tx.shared.b64 _, [%s], 64;
cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%s+256], [%d2, {0, 0, 0}], [%s];"""
    body = f"""mad.wide.u32 %d0, %t, 4, %map; ld.b32 %r0, [%d0]; mad.lo.u32 %r1, %t, 4, %s;
st.shared.b32 [%r1+128], %r0; bar.sync 0; {when("eq %t, 0", edit)} bar.sync 0; add.u64 %d2, %out, 128;
tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%d2], [%s+128], 128;
{when("eq %t, 0", load)} {wait("%s", 0)}
{when("lt %t, 16", "ld.shared.b32 %r0, [%r1+256]; mad.wide.u32 %d0, %t, 4, %out; st.global.b32 [%d0], %r0;")}"""
    with sim.device():
        return run(torch.device("cpu"), kernel(body, maps=["map"]), torch.arange(1024.0), torch.zeros(64), (START, 0))


def test_a_load_follows_the_new_address_and_stride():
    assert load_rows(400)[:16].tolist() == [*range(4, 12), *range(104, 112)]


def test_a_stride_that_the_descriptor_cannot_hold():
    with pytest.raises(sim.SimulationError, match="stride of 404 bytes"):
        load_rows(404)

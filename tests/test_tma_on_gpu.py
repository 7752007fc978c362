"""The planner, the transfer model and the rules against a real GPU and its driver."""

import ctypes
import random
from dataclasses import dataclass

import cuda.bindings.driver as cuda
import numpy as np
import pytest
import torch
from cutlass import Boolean, Int16, Int32, Int64, cute
from tma_oracle import can_store, gmem_bytes, loaded, nest, random_plans, stored, tile_counts

from cutekit import tma
from cutekit.device import Barrier, Registers, lane_index, loop, shared_address, wait_for_stores, when
from cutekit.device.ptx import load_words, operands, ptx, store_words
from cutekit.device.sync import cluster_arrive, cluster_wait, elect_one, fence_proxy_async
from cutekit.runtime import compile_kernel, target_for
from cutekit.tensormap._encode import ask_driver
from cutekit.tensormap._formats import FORMAT_NAMES, FORMATS, INTERLEAVES, OOB_FILLS, SWIZZLES

SMEM = 2**16
POLLS = 200_000


@dataclass(frozen=True)
class Interpreter:
    """Runs a list of instructions with any descriptor, so that one kernel serves hundreds of plans.

    `program` holds the descriptor, then (rank, store, count, barrier bytes) and 16 spare bytes, then for each
    instruction (smem offset, cta, 5 coordinates, 0). Each CTA's shared memory starts and ends as its row of `buffers`.
    """

    ctas: int

    def arguments(self):
        return Int64(0), Int64(0)

    @cute.jit
    def __call__(self, program: Int64, buffers: Int64, stream: cuda.CUstream):
        size = (self.ctas, 1, 1)
        self.kernel(program, buffers).launch(grid=size, block=(32, 1, 1), cluster=size, smem=SMEM + 8, stream=stream)

    @cute.kernel
    def kernel(self, program: Int64, buffers: Int64):
        self.interpret(program, buffers + cute.arch.block_idx()[0] * SMEM)

    def interpret(self, program, buffer):
        barrier = Barrier(shared_address(SMEM))
        rank, store, count, expected = load_words("global", program + 128, 4, Int32)
        barrier.initialize()
        for offset in loop(16 * lane_index(), SMEM, 512):
            store_words("shared", shared_address(offset), load_words("global", buffer + offset, 4))
        fence_proxy_async()
        cluster_arrive(), cluster_wait()
        with elect_one():
            ptx("fence.proxy.tensormap::generic.acquire.sys [$0], 128;", program)
            ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier.address, expected)
            for i in loop(0, count):
                words = [w for half in (160, 176) for w in load_words("global", program + half + 32 * i, 4, Int32)]
                for r in range(1, 6):
                    with when((rank == r) & (words[1] == cute.arch.block_idx()[0])):
                        self.issue(store, shared_address(words[0]), program, barrier.address, words[2 : 2 + r])
            ptx("cp.async.bulk.commit_group;")
        wait_for_stores()
        # A wrong byte count must fail the test rather than hang it.
        done = Registers(1, Int32, fill=0)
        for _ in loop(0, POLLS):
            with when(done[0] == 0):
                text = "mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], 0;"
                done[0] = Int32(ptx(text, barrier.address, returns=[Boolean])[0])
        with when(done[0] == 0):
            store_words("global", program + 144, [Int32(1)])
        cluster_arrive(), cluster_wait()
        for offset in loop(16 * lane_index(), SMEM, 512):
            store_words("global", buffer + offset, load_words("shared", shared_address(offset), 4))

    def issue(self, store, address, descriptor, barrier, coords):
        name, box = f"cp.async.bulk.tensor.{len(coords)}d", f"[$1, {operands(4, len(coords))}]"
        multicast, mask = (".multicast::cluster", ", $3") if self.ctas > 1 else ("", "")
        values = address, descriptor, barrier, Int16(2**self.ctas - 1), *coords
        with when(store == 0):
            ptx(
                f"{name}.shared::cluster.global.mbarrier::complete_tx::bytes{multicast} [$0], {box}, [$2]{mask};",
                *values,
            )
        with when(store != 0):
            ptx(f"{name}.global.shared::cta.bulk_group {box}, [$0];", *values)


def interpret(descriptor, instructions, memory, buffer, expected, ctas=1):
    """Global memory and each CTA's shared memory afterwards, and whether all barriers ended. No bytes means a store."""
    gmem, buffers = torch.tensor(memory, device="cuda"), torch.tensor(buffer, device="cuda").repeat(ctas, 1)
    encoded = descriptor.encode(gmem.data_ptr())
    words = [*np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), np.int32)]
    words += [descriptor.rank, not expected, len(instructions), expected, 0, 0, 0, 0]
    for coords, offset, cta in instructions:
        words += [offset, cta, *coords, *[0] * (6 - len(coords))]
    program = torch.tensor(np.array(words, np.int32), device="cuda")
    target = target_for(gmem.device)
    target.launch(target.load(Interpreter(ctas)), (gmem, buffers, program), program.data_ptr(), buffers.data_ptr())
    return gmem.cpu().numpy(), buffers.cpu().numpy(), not program[36].item()


def noise(rng, size):
    return np.frombuffer(rng.bytes(size), np.uint8)


def test_the_interpreter_compiles():
    assert compile_kernel(Interpreter(2), "sm_90a").ptx.count("multicast::cluster") == 5


@pytest.mark.sm90
@pytest.mark.parametrize("seed", range(4))
def test_random_plans_move_their_tiles(seed):
    rng, wrong = np.random.default_rng(seed), []
    for plan in random_plans(150, 100 + seed):
        memory, buffer = noise(rng, gmem_bytes(plan) + 256), noise(rng, SMEM)
        counts = np.array(tile_counts(plan.gmem, plan.tile))
        for index in (counts - 1, rng.integers(counts)):
            arguments = plan.descriptor, plan.instructions(nest(index, plan.gmem, plan.tile)), memory, buffer
            _, buffers, ended = interpret(*arguments, plan.bytes_per_tile, plan.multicast)
            if not ended or (buffers != loaded(plan, index, memory, buffer)).any():
                wrong.append(("load", ended, plan, index))
            if can_store(plan) and (interpret(*arguments, 0)[0] != stored(plan, index, memory, buffer)).any():
                wrong.append(("store", ended, plan, index))
    assert not wrong, "\n".join(map(str, [len(wrong), *wrong[:12]]))


def random_descriptor(rng, dtypes):
    dtype, rank = rng.choice(dtypes), rng.randint(1, 5)
    size, swizzle = FORMATS[dtype].bits // 8, rng.choice([0, 32, 64, 128])
    extents = [rng.randint(1, 200 // size), *(rng.randint(1, 6) for _ in range(rank - 1))]
    strides = [-(-extents[0] * size // 16) * 16 + rng.choice([0, 16])]
    for extent in extents[1:]:
        strides.append(strides[-1] * extent)
    box = [rng.randrange(16, (swizzle or 128) + 1, 16) // size, *(rng.randint(1, 4) for _ in range(rank - 1))]
    steps = [rng.choice([1, 1, 2, 3]) for _ in range(rank)]
    fill = rng.choice(OOB_FILLS[: 1 + FORMATS[dtype].is_float])
    options = {"element_strides": steps, "swizzle_bytes": swizzle, "oob_fill": fill}
    return tma.TensorMap(dtype, extents, strides[:-1], box, **options), strides[-1]


@pytest.mark.sm90
def test_the_transfer_model_equals_the_hardware_anywhere_in_shared_memory():
    rng, bytes_rng, wrong = random.Random(0), np.random.default_rng(0), []
    for _ in range(400):
        d, size = random_descriptor(rng, FORMAT_NAMES[:13])
        store, offset = rng.random() < 0.4, 128 * rng.randrange(32)
        coords = [rng.randint(0 if store else -2, extent) for extent in d.global_dim]
        coords[0] -= coords[0] % (128 // FORMATS[d.dtype].bits)
        memory, buffer = noise(bytes_rng, size + 64).copy(), noise(bytes_rng, SMEM).copy()
        gmem, buffers, ended = interpret(d, [(coords, offset, 0)], memory, buffer, 0 if store else d.box_bytes)
        (tma.simulate_store if store else tma.simulate_load)(d, memory, buffer, coords, offset)
        if not ended or (gmem != memory).any() or (buffers != buffer).any():
            wrong.append((store, ended, coords, offset, d))
    assert not wrong, "\n".join(map(str, [len(wrong), *wrong[:12]]))


def random_fields(rng, rank):
    """Fields that are each legal most of the time."""

    def mostly(usual, *rare):
        return rng.choice(usual if rng.random() < 0.93 else rare)

    swizzle_bytes, swizzle_atom = mostly(list(SWIZZLES)[:4], *SWIZZLES)
    fields = {
        "dtype": mostly(FORMAT_NAMES[:13], *FORMAT_NAMES),
        "global_dim": [mostly([1, 2, 16, 28, 128], 0, 2**32, 2**32 + 1) for _ in range(rank)],
        "global_strides": [mostly([0, 32, 4096, 2**20], 8, 48, 2**40) for _ in range(rank - 1)],
        "element_strides": [mostly([1, 1, 2], 0, 8, 9) for _ in range(rank)],
        "swizzle_bytes": swizzle_bytes,
        "swizzle_atom": swizzle_atom,
        "interleave_bytes": rng.choice([0, 0, 16, 32]),
        "oob_fill": mostly(["zero"], "nan"),
    }
    return fields, mostly


def ask_driver_im2col(d, address):
    return cuda.cuTensorMapEncodeIm2col(
        cuda.CUtensorMapDataType(FORMATS[d.dtype].code),
        d.rank,
        address,
        *([cuda.cuuint64_t(n) for n in values] for values in (d.global_dim, d.global_strides)),
        list(d.lower_corner),
        list(d.upper_corner),
        d.channels_per_pixel,
        d.pixels_per_column,
        [cuda.cuuint32_t(n) for n in d.element_strides],
        cuda.CUtensorMapInterleave(INTERLEAVES.index(d.interleave_bytes)),
        cuda.CUtensorMapSwizzle(list(SWIZZLES).index((d.swizzle_bytes, d.swizzle_atom))),
        cuda.CUtensorMapL2promotion(2),
        cuda.CUtensorMapFloatOOBfill(OOB_FILLS.index(d.oob_fill)),
    )


def random_verdicts(count):
    """Tiled and im2col descriptors, interleaved or not, each with an address offset and whether the driver took it."""
    rng, base = random.Random(0), torch.empty(1024, device="cuda").data_ptr()
    for _ in range(count):
        rank = rng.randint(1, 5)
        fields, mostly = random_fields(rng, rank)
        inner, offset = mostly([4, 8, 16, 32, 64, 128], 0, 1, 2, 256, 272), mostly([0], 8, 16)
        if rank < 3 or rng.random() < 0.5:
            box = [inner, *(mostly([1, 2, 7, 19, 64], 0, 256, 257) for _ in range(rank - 1))]
            d, ask = tma.TensorMap(box_dim=box, **fields), ask_driver
        else:
            corners = [[mostly([0, 0, -1, 1], -17, -16, 15, 16, -129, 127, 128) for _ in range(rank - 2)] for _ in "lu"]
            pixels = mostly([1, 64, 256, 1024], 0, 1025)
            d = tma.Im2colMap(
                **fields,
                lower_corner=corners[0],
                upper_corner=corners[1],
                channels_per_pixel=inner,
                pixels_per_column=pixels,
            )
            ask = ask_driver_im2col
        yield d, offset, ask(d, base + offset)[0] == cuda.CUresult.CUDA_SUCCESS


@pytest.mark.sm90
def test_violations_agree_with_the_driver():
    for d, offset, accepted in random_verdicts(20000):
        # cuda.h has this rule, but driver 580 does not check it.
        broken = {v.rule for v in d.violations(offset, arch="sm_90")} - {"interleave-swizzle"}
        assert (not broken) == accepted, (d, offset)

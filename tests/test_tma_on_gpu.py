"""The planner, the transfer model and the rules against a real GPU and its driver."""

import ctypes
import dataclasses
import random
from dataclasses import dataclass

import convolutions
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
from cutekit.sim import _tensormap
from cutekit.tensormap._encode import LARGE_TENSOR_BIT, ask_driver
from cutekit.tensormap._formats import FORMAT_NAMES, FORMATS, OOB_FILLS, SWIZZLES
from cutekit.tensormap._rules import CORNER_BITS

SMEM = 2**16
POLLS = 200_000


@dataclass(frozen=True)
class Interpreter:
    """Runs a list of instructions with any descriptor, so that one kernel serves hundreds of plans.

    `program` holds the descriptor, then (rank, store, count, barrier bytes) and 16 spare bytes, then for each
    instruction (smem offset, cta, 5 coordinates, im2col offsets). Those are packed as corners are, plus 2^16; in tiled
    mode the word is 0. Each CTA's shared memory starts and ends as its row of `buffers`.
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
                    places = store, shared_address(words[0]), program, barrier.address, words[2 : 2 + r]
                    with when((rank == r) & (words[1] == cute.arch.block_idx()[0])):
                        with when(words[7] == 0):
                            self.issue(*places, [])
                        if r >= 3:
                            bits = CORNER_BITS[r - 2]
                            with when(words[7] != 0):
                                self.issue(*places, [Int16(words[7] >> bits * k & 2**bits - 1) for k in range(r - 2)])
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

    def issue(self, store, address, descriptor, barrier, coords, offsets):
        name, box = f"cp.async.bulk.tensor.{len(coords)}d", f"[$1, {operands(4, len(coords))}]"
        multicast, mask = (".multicast::cluster", ", $3") if self.ctas > 1 else ("", "")
        values = address, descriptor, barrier, Int16(2**self.ctas - 1), *coords, *offsets
        load, no_offsets = (".im2col", ".im2col_no_offs") if offsets else ("", "")
        mask = f", {operands(4 + len(coords), len(offsets))}" * bool(offsets) + mask
        with when(store == 0):
            ptx(
                f"{name}.shared::cluster.global{load}.mbarrier::complete_tx::bytes{multicast} [$0], {box}, [$2]{mask};",
                *values,
            )
        with when(store != 0):
            ptx(f"{name}.global.shared::cta{no_offsets}.bulk_group {box}, [$0];", *values)


def interpret(descriptor, instructions, memory, buffer, expected, ctas=1):
    """Global memory and each CTA's shared memory afterwards, and whether all barriers ended. No bytes means a store."""
    gmem, buffers = torch.tensor(memory, device="cuda"), torch.tensor(buffer, device="cuda").repeat(ctas, 1)
    encoded = descriptor.encode(gmem.data_ptr())
    words = [*np.frombuffer(ctypes.string_at(encoded.getPtr(), 128), np.int32)]
    words += [descriptor.rank, not expected, len(instructions), expected, 0, 0, 0, 0]
    for coords, offset, cta, *tap in instructions:
        packed = sum(n << CORNER_BITS[len(tap[0])] * k for k, n in enumerate(tap[0])) + 2**16 if tap else 0
        words += [offset, cta, *coords, *[0] * (5 - len(coords)), packed]
    program = torch.tensor(np.array(words, np.int32), device="cuda")
    target = target_for(gmem.device)
    target.launch(target.load(Interpreter(ctas)), (gmem, buffers, program), program.data_ptr(), buffers.data_ptr())
    return gmem.cpu().numpy(), buffers.cpu().numpy(), not program[36].item()


def noise(rng, size):
    return np.frombuffer(rng.bytes(size), np.uint8)


def test_the_interpreter_compiles():
    assert compile_kernel(Interpreter(2), "sm_90a").ptx.count("multicast::cluster") == 8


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


def random_verdicts(count):
    """Tiled and im2col descriptors, interleaved or not, each with an address offset and whether the driver took it."""
    rng, base = random.Random(0), torch.empty(1024, device="cuda").data_ptr()
    for _ in range(count):
        rank = rng.randint(1, 5)
        fields, mostly = random_fields(rng, rank)
        inner, offset = mostly([4, 8, 16, 32, 64, 128], 0, 1, 2, 256, 272), mostly([0], 8, 16)
        if rank < 3 or rng.random() < 0.5:
            box = [inner, *(mostly([1, 2, 7, 19, 64], 0, 256, 257) for _ in range(rank - 1))]
            d = tma.TensorMap(box_dim=box, **fields)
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
        yield d, offset, ask_driver(d, base + offset)[0] == cuda.CUresult.CUDA_SUCCESS


@pytest.mark.sm90
def test_violations_agree_with_the_driver():
    for d, offset, accepted in random_verdicts(20000):
        # cuda.h has this rule, but driver 580 does not check it.
        broken = {v.rule for v in d.violations(offset, arch="sm_90")} - {"interleave-swizzle"}
        assert (not broken) == accepted, (d, offset)


@pytest.mark.sm90
def test_200_random_convolution_plans_gather_what_unfold_does():
    rng, buffer, wrong = random.Random(0), noise(np.random.default_rng(0), SMEM), []
    for plan, x, memory in convolutions.random_plans(200, 100):
        for tile, tap in convolutions.tiles_and_taps(plan, rng):
            arguments = plan.descriptor, plan.instructions(tile, tap), memory, buffer
            _, buffers, ended = interpret(*arguments, plan.bytes_per_tile, plan.multicast)
            if not ended or (buffers != convolutions.loaded(plan, x, tile, tap, buffer)).any():
                wrong.append((ended, plan, tile, tap))
    assert not wrong, "\n".join(map(str, [len(wrong), *wrong]))


@pytest.mark.sm90
def test_the_limits_of_a_convolution_are_the_drivers():
    rng, address, wrong = random.Random(0), torch.empty(1024, device="cuda").data_ptr(), []
    for _ in range(3000):
        rank = rng.randint(1, 3)
        limit = 2 ** (CORNER_BITS[rank] - 1)
        usual, edges = [1] * 4 + [2], [limit - 1, limit, limit + 1]
        filter, stride, padding, dilation = (
            [rng.choice(usual + rare) for _ in range(rank)] for rare in ([3], [8, 9], edges, edges)
        )
        c, image = tma.Convolution(filter, stride, padding, dilation), [rng.choice([1, 7, 70000]) for _ in range(rank)]
        tensor = "float16", (64, *image[::-1], 2), (128,) * (rank + 1)
        d = tma.Im2colMap(*tensor, c.lower_corner, c.upper_corner, 64, 64, element_strides=(1, *stride[::-1], 1))
        # The driver never sees the offsets.
        broken = {violation.rule for violation in c.violations()} - {"im2col-offset"}
        try:
            c.output_shape(image)
        except tma.TmaError as error:
            broken.add(error.rule)
        if (not broken) != (ask_driver(d, address)[0] == cuda.CUresult.CUDA_SUCCESS):
            wrong.append((broken, c, image))
    assert not wrong, "\n".join(map(str, [len(wrong), *wrong[:40]]))


@pytest.mark.sm90
def test_im2col_fields_lie_where_the_driver_puts_them():
    # The simulator writes flag 2 as the DSL does. The driver leaves it clear, and the hardware takes either.
    ignored = np.array([0, 0, LARGE_TENSOR_BIT | 2, *[0] * 13], np.uint32)
    address, wrong = torch.empty(1024, device="cuda").data_ptr(), []
    for plan, _, _ in convolutions.random_plans(100, 300):
        driver = plan.descriptor.encode(address)
        theirs, ours = (
            np.frombuffer(data[:64], np.uint32) | ignored
            for data in (ctypes.string_at(driver.getPtr(), 64), _tensormap.encode(plan.descriptor, address, "sm_90a"))
        )
        if (theirs != ours).any():
            wrong.append([(k, hex(theirs[k]), hex(ours[k])) for k in np.flatnonzero(theirs != ours).tolist()])
    assert not wrong, "\n".join(map(str, [len(wrong), *wrong[:20]]))


def random_im2col_instructions(count):
    """What no convolution asks for: any start in the bounding box, steps along the batch, NaN fill, and stores."""
    rng = random.Random(0)
    for plan, _, memory in convolutions.random_plans(count, 200):
        d, store = plan.descriptor, rng.random() < 0.3
        change = {"element_strides": (*d.element_strides[:-1], rng.choice([1, 1, 2]))}
        if store:
            lower = tuple(rng.randrange(min(2, extent)) for extent in d.global_dim[1:-1])
            upper = tuple(-rng.randrange(min(2, n - low)) for n, low in zip(d.global_dim[1:], lower, strict=False))
            change |= {"lower_corner": lower, "upper_corner": upper}
        elif d.dtype == "int16":
            change |= {"dtype": "float16", "oob_fill": "nan"}
        d = dataclasses.replace(d, **change)
        sides = zip(d.global_dim[1:], d.lower_corner, d.upper_corner, strict=False)
        start = [rng.randrange(low, extent + up) for extent, low, up in sides]
        offsets = [0 if store else rng.randrange(4) for _ in start]
        yield d, store, (0, *start, rng.randrange(d.global_dim[-1])), offsets, memory


@pytest.mark.sm90
def test_the_im2col_model_equals_the_hardware_from_any_start():
    wrong = []
    for d, store, coords, offsets, memory in random_im2col_instructions(200):
        buffer = noise(np.random.default_rng(0), SMEM).copy()
        gmem, buffers, ended = interpret(d, [(coords, 0, 0, offsets)], memory, buffer, 0 if store else d.box_bytes)
        tma.simulate_store(d, memory, buffer, coords) if store else tma.simulate_load(
            d, memory, buffer, coords, 0, offsets
        )
        if not ended or (gmem != memory).any() or (buffers != buffer).any():
            wrong.append((store, ended, coords, offsets, d))
    assert not wrong, "\n".join(map(str, [len(wrong), *wrong]))

"""Attention's backward pass on Hopper: a persistent grid over tiles of keys, between two small kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.attention.backward import records as _records
from cutekit._kernels.attention.backward.config import DQ_WARPS, MATH_WARPS, BackwardConfig, Item
from cutekit._kernels.attention.backward.grad_q import Cursor, sum_grad_q
from cutekit._kernels.attention.backward.mainloop import BackwardMainloop, Rings, Scales
from cutekit._kernels.attention.backward.operands import BackwardOperands
from cutekit._kernels.attention.backward.records import Block, Forward, Records, Strided
from cutekit._kernels.attention.backward.scheduler import BackwardSchedule, BackwardScheduler
from cutekit._kernels.attention.config import WARP_ROWS
from cutekit._kernels.attention.epilogue import store_strip
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.sequences import LengthTensors, Sequences
from cutekit._kernels.attention.sinks import Sinks
from cutekit._kernels.attention.sm90.mainloop import PingPong
from cutekit._kernels.attention.work import Work, ask_for_work, each_work
from cutekit.device.ptx import Value, loop, maximum, store_words, when
from cutekit.device.sync import (
    WARP,
    WARPGROUP,
    Cluster,
    decrease_registers,
    increase_registers,
    lane_index,
    pdl_launch_dependents,
    pdl_wait,
    sync_warp,
    thread_index,
    warp_index,
)
from cutekit.device.tiles import RegisterTile
from cutekit.device.tma import EVICT_FIRST, MapExtents, TmaTensor, wait_for_stores

COUNTER_BYTES = 128  # The workspace begins with the scheduler's counter, and the records follow.
_STEPS_AHEAD = 3  # how long before its last load the load warp asks for more work


class Mapped(NamedTuple):
    """One value for each operand that TMA moves."""

    q: Any
    k: Any
    v: Any
    grad_out: Any
    grad_k: Any
    grad_v: Any
    grad_q: Any


class BackwardParams(NamedTuple):
    """The arguments that stay the same from call to call on tensors of one geometry."""

    extents: Sequence[MapExtents]  # These two are in the order of `Mapped`.
    addressings: Sequence[Addressing]
    schedule: BackwardSchedule
    ctas: Value
    records: Value
    value_size: Value
    sink_kind: Value
    out_strides: Sequence[Value]  # in bytes
    grad_out_strides: Sequence[Value]
    lse_strides: Sequence[Value]


@dataclass(frozen=True)
class BackwardKernel:
    """The kernels for a `BackwardConfig`. Its numbers are those of the forward kernel."""

    config: BackwardConfig

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        extents = tuple(MapExtents.example(self.config.plans[name]) for name in Mapped._fields)
        rest = *[Int32(0)] * 4, *[(Int64(0),) * 3] * 3
        params = BackwardParams._make(
            [extents, (Addressing.example(),) * len(extents), BackwardSchedule.example(), *rest]
        )
        return example_arguments(BackwardOperands, (Float32(0),) * 3, params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        at, numbers, params, workspace, stream = Arguments.of(BackwardOperands, arguments)
        config, schedule, lengths = self.config, params.schedule, LengthTensors.of(at)
        tensors, addressings = self.bind(at, params), Mapped(*params.addressings)
        forward = Forward(
            Strided(at.out, params.out_strides), Strided(at.grad_out, params.grad_out_strides),
            Strided(at.lse, params.lse_strides), at.grad_lse, at.grad_sinks, Sinks(at.sinks, params.sink_kind),
            params.value_size,
        )  # fmt: skip
        options = {"use_pdl": True, "stream": stream}
        each_record = {"grid": (params.records, 1, 1), "block": (WARPGROUP, 1, 1), **options}
        self.preprocess(schedule, lengths, workspace, forward).launch(**each_record)
        self.kernel(schedule, lengths, workspace, tensors, addressings, Scales.of(config, *numbers)).launch(
            grid=(params.ctas, 1, 1),
            block=(4 * WARPGROUP, 1, 1),
            smem=config.memory.bytes,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            **options,
        )
        self.postprocess(schedule, lengths, workspace, tensors.grad_q, addressings.grad_q, numbers[0]).launch(
            smem=config.query_tile.bytes, **each_record
        )

    def bind(self, at: BackwardOperands, params: BackwardParams) -> Mapped:
        """Encodes the descriptors."""
        return Mapped._make(
            TmaTensor.bind(self.config.plans[name], getattr(at, name), extents, sparse=addressing.clips != 0)
            for name, extents, addressing in zip(Mapped._fields, params.extents, params.addressings, strict=True)
        )

    @cute.kernel
    def preprocess(self, schedule: Any, lengths: Any, workspace: Int64, forward: Any) -> None:
        """It goes backwards, so that L2 still holds the records that the main kernel needs first."""
        pdl_launch_dependents()
        record = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        _records.preprocess(self.records(workspace), self.block(schedule, lengths, record), forward)
        store_words("global", workspace, [Int32(0)], only_if=(record == 0) & (thread_index() == 0))

    @cute.kernel
    def postprocess(self, schedule: Any, lengths: Any, workspace: Int64, grad_q: Any, at: Any, scale: Float32) -> None:
        pdl_launch_dependents()
        block = self.block(schedule, lengths, cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0])
        _records.postprocess(self.records(workspace), block, (grad_q, at), scale)

    @cute.kernel
    def kernel(self, schedule: Any, lengths: Any, workspace: Int64, tensors: Any, at: Any, scales: Any) -> None:
        config, warp = self.config, warp_index()
        self.set_up(warp, tensors)
        if warp < MATH_WARPS:
            increase_registers(config.registers[0])
            self.differentiate(tensors, at, scales)
        elif warp < MATH_WARPS + DQ_WARPS:
            decrease_registers(config.registers[1])
            sum_grad_q(self.records(workspace), schedule.heads)
        else:
            decrease_registers(config.registers[2])
            if warp == MATH_WARPS + DQ_WARPS:
                BackwardScheduler(config, schedule, Sequences(schedule.lengths, lengths)).run(workspace)
            elif warp == MATH_WARPS + DQ_WARPS + 1:
                self.load(tensors, at, self.records(workspace), schedule.heads)

    preprocess.set_name_prefix("cutekit_attention_preprocess", remove_cutlass_symbol=True, keep_mangled_name=False)
    postprocess.set_name_prefix("cutekit_attention_postprocess", remove_cutlass_symbol=True, keep_mangled_name=False)
    kernel.set_name_prefix("cutekit_attention_backward_sm90", remove_cutlass_symbol=True, keep_mangled_name=False)

    def records(self, workspace: Value) -> Records:
        return Records(self.config, workspace + COUNTER_BYTES)

    def block(self, schedule: BackwardSchedule, lengths: LengthTensors, record: Value) -> Block:
        return Block.of(record, Sequences(schedule.lengths, lengths), schedule.heads, self.config.block)

    def set_up(self, warp: Value, tensors: Mapped) -> None:
        """Every warp calls this first."""
        with when(warp == 0):
            for pipeline in self.config.memory[:6]:
                pipeline.initialize()
        with when(warp == 1):
            for tensor in tensors[:-1]:
                tensor.prefetch_descriptor()
        Cluster().sync()
        pdl_launch_dependents()

    def load(self, tensors: Mapped, at: Mapped, records: Records, all_heads: Value) -> None:
        """The load warp. A tile's first queries go before its V and K, whose stages are the last to become free."""
        config = self.config
        keys, values, queries, grad_outs = (ring.producer() for ring in config.memory[1:5])
        pdl_wait()
        for work, steps in each_work(config.memory.work.consumer(), Item):
            cursor = Cursor(*work.uniform("heads"))
            for step in loop(0, steps):
                with when(step == maximum(steps - _STEPS_AHEAD, 0)):
                    ask_for_work()
                head, block = cursor.next()
                query, end, first_head, batch, record = work.uniform("query", "query_end", "head", "batch", "record")
                place = query - block * config.block, end, first_head + head, batch
                with queries.fill() as stage:
                    # A bulk copy would be simpler, but the math warps would then need a proxy fence in every step.
                    statistics = records.statistics(record + head - block * all_heads) + Int64(4 * lane_index())
                    for first in range(0, 2 * config.block, WARP):
                        stage.load_word(first + lane_index(), statistics + 4 * first)
                    stage.expect_words()
                    sync_warp()
                    stage.load(0, tensors.q, at.q.origin(*place))
                with grad_outs.fill() as stage:
                    stage.load(0, tensors.grad_out, at.grad_out.origin(*place))
                with when(step == 0):
                    tile = work.uniform("key", "key_end", "kv_head", "batch")
                    tensors.k.prefetch(at.k.origin(*tile))
                    for producer, tensor, addressing in ((values, tensors.v, at.v), (keys, tensors.k, at.k)):
                        with producer.fill() as stage:
                            stage.load(0, tensor, addressing.origin(*tile), EVICT_FIRST)

    def differentiate(self, tensors: Mapped, at: Mapped, scales: Scales) -> None:
        """The math warpgroups."""
        memory = self.config.memory
        rings = Rings._make([*(ring.consumer() for ring in memory[1:5]), memory.grad_scores.producer()])
        pingpong = PingPong(2, warp_index() >> 2)
        pingpong.start()
        pdl_wait()
        for work, steps in each_work(memory.work.consumer(), Item):
            mainloop = BackwardMainloop(self.config, rings, pingpong, work, scales)
            mainloop.run(steps)
            self.store(work, tensors.grad_v, at.grad_v, RegisterTile.of(mainloop.grad_v), scales.out)
            self.store(work, tensors.grad_k, at.grad_k, RegisterTile.of(mainloop.grad_k), scales.score)
        pingpong.finish()
        wait_for_stores()

    def store(self, work: Work, tensor: TmaTensor, at: Addressing, sums: RegisterTile, scale: Value) -> None:
        """A warp's rows of dK or dV."""
        key, end, head, batch = work.uniform("key", "grad_end", "grad_head", "batch")
        warp, staging = warp_index(), self.config.memory.staging
        strip, first = (warp & 3, (warp >> 2) * sums.shape[1]) if self.config.splits_columns else (warp, 0)
        row = key + strip * WARP_ROWS
        store_strip(staging, tensor, sums * scale, lambda x: at.origin(row, end, head, batch, first + x))

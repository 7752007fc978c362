"""Attention on Hopper: a persistent grid in which warps schedule, load and transpose while warpgroups do the math."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, const_expr, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.attention import values as _values
from cutekit._kernels.attention.combine import COMBINING_WARPS, combine_row
from cutekit._kernels.attention.config import TRANSPOSING_WARPS, WARP_ROWS, Config
from cutekit._kernels.attention.mainloop import Consumers, Tile, Turns, lane_rows
from cutekit._kernels.attention.maps import Origins
from cutekit._kernels.attention.operands import Operands
from cutekit._kernels.attention.softmax import row_of
from cutekit._kernels.attention.work import Schedule, Scheduler, Sources, Work, ask_for_work, each_work
from cutekit.device.pipeline import Producer
from cutekit.device.ptx import Value, loop, maximum, select, shared_address, store_words, when
from cutekit.device.sync import (
    WARP,
    WARPGROUP,
    Cluster,
    decrease_registers,
    increase_registers,
    lane_index,
    pdl_launch_dependents,
    pdl_wait,
    warp_index,
)
from cutekit.device.tiles import MmaFragment, transpose_fp8
from cutekit.device.tma import EVICT_FIRST, EVICT_NORMAL, MapExtents, TmaTensor, wait_for_stores

_REGISTER_BUDGETS = {2: (40, 232), 3: (32, 160)}  # by math warpgroups: for the other warps, and for theirs
_BLOCKS_AHEAD = 2  # how long before its last load the load warp asks for more work


class AttentionParams(NamedTuple):
    """The arguments that stay the same from call to call on tensors of one geometry."""

    q: MapExtents
    k: MapExtents
    v: MapExtents
    out: MapExtents
    prepared: MapExtents
    schedule: Schedule
    ctas: Value
    partials_offset: Value  # in the workspace, which begins with the prepared values
    counter_offset: Value  # the same, or -1 if the scheduler needs no counter


class _Tensors(NamedTuple):
    q: TmaTensor
    k: TmaTensor
    v: TmaTensor
    out: TmaTensor | None


@dataclass(frozen=True)
class AttentionKernel:
    """The kernel for a `Config`."""

    config: Config

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        rows, keys = (MapExtents.example(load.plan) for load in (self.config.query_load, self.config.key_load))
        prepared = MapExtents.example(self.config.prepared_plan) if self.config.prepare else keys
        params = AttentionParams(rows, keys, keys, rows, prepared, Schedule.example(), Int32(0), Int64(0), Int64(0))
        return example_arguments(Operands, (Float32(0), Float32(0)), params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        at, (scale, out_scale), params, workspace, stream = Arguments.of(Operands, arguments)
        config, schedule = self.config, params.schedule
        prepared, partials = workspace, workspace + params.partials_offset
        counter = select(params.counter_offset < 0, 0, workspace + params.counter_offset)
        varies = schedule.origins.varies
        values = TmaTensor.bind(config.key_load.plan, at.v, params.v, sparse=varies)
        tensors = _Tensors(
            TmaTensor.bind(config.query_load.plan, at.q, params.q, sparse=varies),
            TmaTensor.bind(config.key_load.plan, at.k, params.k, sparse=varies),
            TmaTensor.bind(config.prepared_plan, prepared, params.prepared) if const_expr(config.prepare) else values,
            None if const_expr(config.split) else TmaTensor.bind(config.out_plan, at.out, params.out, sparse=varies),
        )
        descales = at.q_descale, at.k_descale, at.v_descale
        sources = Sources(at.cu_seqlens_q, at.cu_seqlens_k, descales, counter, scale, out_scale)
        partial_lse = partials + Int64(schedule.rows * schedule.splits) * (4 * config.head_size)
        options = {"preferred_smem_carveout": 100, "use_pdl": True, "stream": stream}
        if counter != 0:
            self.clear(counter).launch(grid=(1, 1, 1), block=(1, 1, 1), **options)
        if const_expr(config.prepare):
            self.prepare(values, tensors.v, schedule, sources).launch(
                grid=(Int32(params.prepared.global_dim[-1]), 1, 1),
                block=(_values.PREPARING_WARPS * WARP, 1, 1),
                smem=_values.shared_bytes(config),
                **options,
            )
        self.kernel(tensors, schedule, sources, partial_lse if const_expr(config.split) else at.lse, partials).launch(
            grid=(params.ctas, 1, 1),
            block=((config.warpgroups + 1) * WARPGROUP, 1, 1),
            smem=config.memory.bytes,
            min_blocks_per_mp=1,
            **options,
        )
        if const_expr(config.split):
            grid = (schedule.rows + COMBINING_WARPS - 1) // COMBINING_WARPS, 1, 1
            self.combine(schedule, partials, partial_lse, at.out, at.lse).launch(
                grid=grid, block=(COMBINING_WARPS * WARP, 1, 1), **options
            )

    @cute.kernel
    def clear(self, counter: Int64) -> None:
        """Every call has a counter of its own, so that calls on other streams and in graphs cannot disturb it."""
        pdl_launch_dependents()
        pdl_wait()
        store_words("global", counter, [Int32(0)])

    @cute.kernel
    def prepare(self, v: Any, prepared: Any, schedule: Any, sources: Any) -> None:
        pdl_launch_dependents()
        _values.transpose_block(Scheduler(self.config, schedule, sources), v, prepared)

    @cute.kernel
    def combine(self, schedule: Any, partials: Int64, partial_lse: Int64, out: Int64, lse: Int64) -> None:
        pdl_launch_dependents()
        row = cute.arch.block_idx()[0] * COMBINING_WARPS + warp_index()
        pdl_wait()
        if row < schedule.rows:
            combine_row(self.config, schedule, row, (partials, partial_lse), (out, lse))

    @cute.kernel
    def kernel(self, tensors: Any, schedule: Any, sources: Any, lse: Int64, partials: Int64) -> None:
        config = self.config
        role = warp_index() - config.math_warps
        self.set_up(role, tensors)
        if role >= 0:
            if const_expr(config.warpgroups > 1):
                decrease_registers(_REGISTER_BUDGETS[config.warpgroups][0])
            if role == 0:
                Scheduler(config, schedule, sources).run(tensors.q)
            elif role == 1:
                self.load(tensors, schedule.origins)
            elif const_expr(config.transposes):
                self.transpose(role - 2)
        else:
            if const_expr(config.warpgroups > 1):
                increase_registers(_REGISTER_BUDGETS[config.warpgroups][1])
            self.attend(tensors, schedule, lse, partials)

    clear.set_name_prefix("cutekit_attention_clear", remove_cutlass_symbol=True, keep_mangled_name=False)
    prepare.set_name_prefix("cutekit_attention_prepare", remove_cutlass_symbol=True, keep_mangled_name=False)
    combine.set_name_prefix("cutekit_attention_combine", remove_cutlass_symbol=True, keep_mangled_name=False)
    kernel.set_name_prefix("cutekit_attention_sm90", remove_cutlass_symbol=True, keep_mangled_name=False)

    def set_up(self, role: Value, tensors: _Tensors) -> None:
        """Every warp calls this first."""
        with when(role == 0):
            for pipeline in filter(None, self.config.memory[:5]):
                pipeline.initialize()
        with when(role == 1):
            for tensor in filter(None, tensors):
                tensor.prefetch_descriptor()
        Cluster().sync()
        pdl_launch_dependents()

    def load(self, tensors: _Tensors, origins: Origins) -> None:
        """The load warp. K runs one block ahead of V, as the math warps use them."""
        config, memory = self.config, self.config.memory
        queries, keys = memory.queries.producer(), memory.keys.producer()
        values = (memory.raw_values or memory.values).producer()

        def fill(producer: Producer, tensor: TmaTensor, origin: Sequence[Value], policy: int = EVICT_NORMAL) -> None:
            with producer.fill() as stage:
                stage.load(0, tensor, origin, policy)

        pdl_wait()
        for work, blocks in each_work(memory.work.consumer()):
            head, position, batch, kv_head = work.uniform("head", "position", "batch", "kv_head")
            first_key, key_batch, value_block = work.uniform("key", "key_batch", "value_block")
            fill(keys, tensors.k, origins.keys(first_key, kv_head, key_batch))
            fill(queries, tensors.q, origins.queries(head, position, kv_head, batch), EVICT_FIRST)
            for block in loop(0, blocks):
                key = first_key - block * config.block
                value = (0, 0, value_block - block) if config.prepare else origins.keys(key, kv_head, key_batch)
                with when(block == maximum(blocks - _BLOCKS_AHEAD, 0)):
                    ask_for_work()
                if config.transposes:  # That takes up K's lead.
                    fill(values, tensors.v, value)
                with when(block + 1 < blocks):
                    fill(keys, tensors.k, origins.keys(key - config.block, kv_head, key_batch))
                if not config.transposes:
                    fill(values, tensors.v, value)

    def transpose(self, warp: Value) -> None:
        """The warps that make FP8 values K-major."""
        memory = self.config.memory
        assert memory.raw_values is not None
        raw, transposed = memory.raw_values.consumer(), memory.values.producer()
        for _, blocks in each_work(memory.work.consumer()):
            for _ in loop(0, blocks):
                source = raw.wait().tile(0)
                with transposed.write() as stage:
                    transpose_fp8(source, stage.tile(0), warp, TRANSPOSING_WARPS, accumulator_order=True)
                raw.release()

    def attend(self, tensors: _Tensors, schedule: Schedule, lse: Value, partials: Value) -> None:
        """The math warpgroups."""
        config, memory, group = self.config, self.config.memory, warp_index() >> 2
        operands = Consumers(memory.queries.consumer(), memory.keys.consumer(), memory.values.consumer())
        turns = Turns(config.warpgroups if config.turns else 1, group)
        turns.start()
        pdl_wait()
        for work, blocks in each_work(memory.work.consumer()):
            tile = Tile(config, operands, turns, work)
            tile.attend(blocks)
            (out_scale,), rows = work.read("out_scale", kind=Float32), tile.softmax.finish()
            factors = [factor * out_scale for factor, _ in rows]
            results = [value * factors[row_of(i)] for i, value in enumerate(tile.out)]
            if tensors.out is not None:
                self._store_tile(tensors.out, schedule.origins, work, results)
            with when(lse != 0):
                self._store_rows(work, schedule, lse, [log_sum for _, log_sum in rows], partials, results)
        turns.finish()
        wait_for_stores()

    def _store_tile(self, out: TmaTensor, origins: Origins, work: Work, results: list[Value]) -> None:
        staging, warp = self.config.memory.staging, warp_index()
        assert staging is not None
        tile = staging.tile.at(shared_address(staging.offset) + warp * staging.tile.bytes)
        head, position, batch, kv_head = work.uniform("head", "position", "batch", "kv_head")
        position += warp * (WARP_ROWS // self.config.pack)
        for column in range(0, self.config.head_size, tile.shape[1]):
            wait_for_stores()
            MmaFragment().write(tile, results[column // 2 : (column + tile.shape[1]) // 2])
            out.store(tile.address, origins.output(head, position, column, kv_head, batch))

    def _store_rows(
        self, work: Work, schedule: Schedule, lse: Value, log_sums: list[Value], partials: Value, results: list[Value]
    ) -> None:
        """Stores the log-sum-exp and, if the keys are split, the float32 results beside it."""
        config, quad_lane = self.config, lane_index() & 3
        first, heads_left, positions_left = work.read("row", "heads_left", "positions_left")
        for which, (head, position) in enumerate(lane_rows(config)):
            row = Int64(first + head * schedule.queries + position)
            with when((head < heads_left) & (position < positions_left)):
                store_words("global", lse + row * 4, [log_sums[which]], only_if=quad_lane == 0)
                address = partials + (row * config.head_size + Int64(quad_lane * 2)) * 4
                for i in range(2 * which, len(results), 4) if config.split else ():
                    store_words("global", address + i // 4 * 32, results[i : i + 2])

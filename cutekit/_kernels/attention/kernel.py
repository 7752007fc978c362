"""What the forward kernels share: their arguments, their launches, and the load warp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cutlass import Float32, Int32, Int64, const_expr, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.attention import conversion
from cutekit._kernels.attention.combine import COMBINING_WARPS, Partials, Results, combine_slot
from cutekit._kernels.attention.config import Config, Item
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.operands import Operands
from cutekit._kernels.attention.paging import Block, PageTable, load_pages
from cutekit._kernels.attention.scheduler import Schedule, Scheduler, Sources
from cutekit._kernels.attention.sequences import LengthTensors
from cutekit._kernels.attention.sinks import Sinks
from cutekit._kernels.attention.work import ask_for_work, each_work
from cutekit.device.pipeline import Producer
from cutekit.device.ptx import Value, loop, maximum, select, store_words, when
from cutekit.device.sync import (
    WARP,
    Cluster,
    pdl_launch_dependents,
    pdl_wait,
)
from cutekit.device.tma import EVICT_FIRST, MapExtents, TmaTensor

_BLOCKS_AHEAD = 2  # how long before its last load the load warp asks for more work


class AttentionParams(NamedTuple):
    """The arguments that stay the same from call to call on tensors of one geometry."""

    q: MapExtents
    k: MapExtents
    v: MapExtents
    out: MapExtents
    transposed: MapExtents
    schedule: Schedule
    ctas: Value
    combine_grid: Sequence[Value]
    value_size: Value
    sink_kind: Value
    page_size: Value
    table_stride: Value
    cache_policy: Value
    out_strides: Sequence[Value]
    lse_strides: Sequence[Value]
    partials_offset: Value  # in the workspace, which begins with the transposed values
    counter_offset: Value  # the same, or -1 if the scheduler needs no counter


class _Tensors(NamedTuple):
    q: TmaTensor
    k: TmaTensor
    v: TmaTensor
    out: TmaTensor


class _Cache(NamedTuple):
    table: PageTable
    policy: Value


@dataclass(frozen=True)
class AttentionKernel:
    """The forward kernel for a `Config`. Its numbers are the factors of the scores and of the output, and softcap.

    Each architecture's subclass gives it a `kernel`, which is a persistent grid of CTAs with `warps` warps.
    """

    config: Config
    kernel: ClassVar[Any]

    @property
    def warps(self) -> int:
        raise NotImplementedError

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        config, zero, wide = self.config, Int32(0), Int64(0)
        plans = config.query_load.plan, *config.cache_plans, config.out_plan
        maps = [MapExtents.example(x) for x in (*plans, config.transposed_plan if config.pretranspose else plans[0])]
        rest = zero, (zero, zero), zero, zero, zero, zero, wide, (wide,) * 3, (wide,) * 3, wide, wide
        params = AttentionParams._make([*maps, Schedule.example(), *rest])
        return example_arguments(Operands, (Float32(0),) * 3, params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        at, numbers, params, workspace, stream = Arguments.of(Operands, arguments)
        config, schedule, tensors = self.config, params.schedule, self.bind(at, params)
        counter = select(params.counter_offset < 0, 0, workspace + params.counter_offset)
        sources = Sources(LengthTensors.of(at), (at.q_descale, at.k_descale, at.v_descale), counter, *numbers)
        sinks, partials = Sinks(at.sinks, params.sink_kind), workspace + params.partials_offset
        results = Results(
            at.out, at.lse, sinks, schedule.group, params.value_size, params.out_strides, params.lse_strides
        )
        cache = _Cache(PageTable(at.page_table, params.table_stride, params.page_size), params.cache_policy)
        options = {"preferred_smem_carveout": 100, "use_pdl": True, "stream": stream}
        if counter != 0:
            self.clear(counter).launch(grid=(1, 1, 1), block=(1, 1, 1), **options)
        if const_expr(config.pretranspose):
            transposed = TmaTensor.bind(config.transposed_plan, workspace, params.transposed)
            self.pretranspose(tensors.v, transposed, schedule, sources).launch(
                grid=(Int32(params.transposed.global_dim[-1]), 1, 1),
                block=(conversion.PRETRANSPOSING_WARPS * WARP, 1, 1),
                smem=conversion.pretranspose_bytes(config),
                **options,
            )
            tensors = tensors._replace(v=transposed)
        self.kernel(tensors, schedule, sources, cache, results, partials).launch(
            grid=(params.ctas, 1, 1),
            block=(self.warps * WARP, 1, 1),
            smem=config.memory.bytes,
            min_blocks_per_mp=1,
            **options,
        )
        if const_expr(config.can_split):
            self.launch_combine(params, results, partials, stream)

    @cute.jit
    def launch_combine(self, params: Any, results: Any, partials: Int64, stream: Any) -> None:
        if params.schedule.splitting.target > 0:
            self.combine(results, partials, params.schedule.splitting.slot_rows).launch(
                grid=(*params.combine_grid, 1),
                block=(COMBINING_WARPS * WARP, 1, 1),
                preferred_smem_carveout=100,
                use_pdl=True,
                stream=stream,
            )

    def bind(self, at: Operands, params: AttentionParams) -> _Tensors:
        """Encodes the descriptors."""
        plans = self.config.query_load.plan, *self.config.cache_plans, self.config.out_plan
        return _Tensors._make(
            TmaTensor.bind(plan, getattr(at, x), getattr(params, x), sparse=getattr(params.schedule, x).clips != 0)
            for x, plan in zip(_Tensors._fields, plans, strict=True)
        )

    @cute.kernel
    def clear(self, counter: Int64) -> None:
        """Every call has a counter of its own, so that calls on other streams and in graphs cannot disturb it."""
        pdl_launch_dependents()
        pdl_wait()
        store_words("global", counter, [Int32(0)])

    @cute.kernel
    def pretranspose(self, v: Any, transposed: Any, schedule: Any, sources: Any) -> None:
        pdl_launch_dependents()
        conversion.pretranspose_block(Scheduler(self.config, schedule, sources), v, transposed)

    @cute.kernel
    def combine(self, results: Any, partials: Int64, slot_rows: Int32) -> None:
        pdl_launch_dependents()
        pdl_wait()
        combine_slot(Partials(self.config, partials, slot_rows), results)

    clear.set_name_prefix("cutekit_attention_clear", remove_cutlass_symbol=True, keep_mangled_name=False)
    pretranspose.set_name_prefix("cutekit_attention_transpose", remove_cutlass_symbol=True, keep_mangled_name=False)
    combine.set_name_prefix("cutekit_attention_combine", remove_cutlass_symbol=True, keep_mangled_name=False)

    def partials(self, schedule: Schedule, address: Value) -> Partials:
        return Partials(self.config, address, schedule.splitting.slot_rows)

    def set_up(self, role: Value, tensors: _Tensors) -> None:
        """Every warp calls this first. `role` is 0 in the scheduler warp, and 1 in the load warp."""
        with when(role == 0):
            for pipeline in self.config.memory.pipelines:
                pipeline.initialize()
        with when(role == 1):
            for tensor in tensors:
                tensor.prefetch_descriptor()
        Cluster().sync()

    def load(self, tensors: _Tensors, schedule: Schedule, cache: _Cache) -> None:
        """The load warp. K runs one block ahead of V, as the MMAs use them."""
        config, memory = self.config, self.config.memory
        queries, keys = memory.queries.producer(), (memory.raw_keys or memory.keys).producer()
        values = (memory.raw_values or memory.values).producer()

        def fill(producer: Producer, tensor: TmaTensor, origin: Sequence[Value], policy: Value) -> None:
            with producer.fill() as stage:
                stage.load(0, tensor, origin, policy)

        def fill_block(
            producer: Producer, tensor: TmaTensor, addressing: Addressing, first: Block, index: Value
        ) -> None:
            block = first._replace(key=first.key - index * config.block)
            if config.page_rows:
                load_pages(config, producer, (tensor, addressing), cache.table, block, cache.policy)
            else:
                fill(producer, tensor, addressing.origin(*block), cache.policy)

        pdl_wait()
        for work, blocks in each_work(memory.work.consumer(), Item):
            first = Block(*work.uniform("key", "key_end", "kv_head", "batch"))
            fill_block(keys, tensors.k, schedule.k, first, 0)
            head, query, end = work.uniform("head", "query", "query_end")
            fill(queries, tensors.q, schedule.q.group_origin(head, query, end, first.kv_head, first.batch), EVICT_FIRST)
            for block in loop(0, blocks):
                with when(block == maximum(blocks - _BLOCKS_AHEAD, 0)):
                    ask_for_work()
                if config.transposes:  # The transpose delays V by about a block, so it goes first.
                    fill_block(values, tensors.v, schedule.v, first, block)
                with when(block + 1 < blocks):
                    fill_block(keys, tensors.k, schedule.k, first, block + 1)
                if config.pretranspose:
                    fill(values, tensors.v, (0, 0, work.uniform("value_block")[0] - block), cache.policy)
                elif not config.transposes:
                    fill_block(values, tensors.v, schedule.v, first, block)

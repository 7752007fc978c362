"""Attention on Blackwell: a persistent grid in which separate warps load, multiply, take the softmax and rescale.

Scores, probabilities and the output lie in tensor memory. No column is reused without a barrier in between, since the
PTX manual orders two MMAs only if they add to the same accumulator.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int64, const_expr, cute

from cutekit._kernels.attention import conversion
from cutekit._kernels.attention.config import Item
from cutekit._kernels.attention.kernel import AttentionKernel
from cutekit._kernels.attention.scheduler import Scheduler
from cutekit._kernels.attention.sm100.config import GROUP_WARPS, BlackwellConfig
from cutekit._kernels.attention.sm100.rescaling import Rescaler
from cutekit._kernels.attention.sm100.softmax import SoftmaxWarp
from cutekit._kernels.attention.work import each_work
from cutekit.device.mma import fence_before_sync, tcgen05_mma
from cutekit.device.ptx import Value, loop
from cutekit.device.sync import (
    WARP,
    WARPGROUP,
    Cluster,
    decrease_registers,
    increase_registers,
    named_barrier_arrive,
    named_barrier_sync,
    pdl_launch_dependents,
    pdl_wait,
    warp_index,
)
from cutekit.device.tiles import SharedTile

_FREE_BARRIER = 3


class _Budget(NamedTuple):
    """Registers for each thread."""

    softmax: int
    rescaling: int
    others: int


@dataclass(frozen=True)
class BlackwellAttention(AttentionKernel):
    """Its warpgroups take the softmax; rescale; schedule, load and multiply; and widen an FP8 cache."""

    config: BlackwellConfig

    @property
    def warps(self) -> int:
        return self.config.softmax_warps + 2 * GROUP_WARPS + self.config.converting_warps

    @property
    def _budget(self) -> _Budget:
        return _Budget(192, 72, 56) if self.config.warpgroups == 2 else _Budget(232, 88, 88)

    @cute.kernel
    def kernel(self, tensors: Any, schedule: Any, sources: Any, cache: Any, results: Any, partials: Int64) -> None:
        config, budget = self.config, self._budget
        role = warp_index() - config.softmax_warps - GROUP_WARPS
        self.set_up(role, tensors)
        if role >= 0:
            decrease_registers(budget.others)
            if role == 0:
                Scheduler(config, schedule, sources).run(tensors.q, self.partials(schedule, partials))
            elif role == 1:
                self.load(tensors, schedule, cache)
            elif role == 2:
                self.multiply()
            elif const_expr(config.widens):  # noqa: SIM102  # This one is decided at compile time.
                if role >= GROUP_WARPS:
                    conversion.convert_blocks(config, role - GROUP_WARPS)
        else:
            if role >= -GROUP_WARPS:
                decrease_registers(budget.rescaling)
                Rescaler(config, (tensors.out, schedule.out), results, self.partials(schedule, partials)).run()
            else:
                increase_registers(budget.softmax)
                SoftmaxWarp(config, results, self.partials(schedule, partials)).run()
            fence_before_sync()
            named_barrier_arrive(self._tmem_threads, _FREE_BARRIER)

    kernel.set_name_prefix("cutekit_attention_sm100", remove_cutlass_symbol=True, keep_mangled_name=False)

    @property
    def _tmem_threads(self) -> int:
        return (self.config.memory.tmem.readers + 1) * WARP

    def multiply(self) -> None:
        """The MMA warp. Each warpgroup's Q·K runs a block ahead of its P·V, while it takes the softmax in between."""
        config, memory, groups = self.config, self.config.memory, range(self.config.warpgroups)
        queries, keys, values = (x.consumer() for x in (memory.queries, memory.keys, memory.values))
        scores = [handoff.scores.producer() for handoff in memory.handoffs]
        probabilities = [handoff.probabilities.consumer() for handoff in memory.handoffs]
        pdl_wait()
        tmem = memory.tmem.claim()
        pdl_launch_dependents()

        def start_scores(group: int, query: SharedTile, key: SharedTile) -> None:
            if config.warpgroups > 1:  # The other warpgroup's scores were the last in these columns.
                scores[1 - group].wait_for_room()
            with scores[group].fill():
                tcgen05_mma(config.columns(tmem, group).scores, query, key, Cluster(), False, group * WARPGROUP)
            if group == groups[-1]:
                keys.release()

        def start_values(group: int, value: SharedTile, accumulate: Value) -> None:
            columns = config.columns(tmem, group)
            probabilities[group].wait()
            tcgen05_mma(columns.out, columns.probabilities, value, Cluster(), accumulate)
            if group == groups[-1]:  # Warps wait for the next commit, so none is still to arrive when the CTA ends.
                values.release()
            probabilities[group].release()

        for _, blocks in each_work(memory.work.consumer(), Item):
            query, key = queries.wait().tile(0), keys.wait().tile(0)
            for group in groups:
                start_scores(group, query, key)
            for block in loop(1, blocks):
                key = keys.wait().tile(0)
                for group in groups:
                    start_scores(group, query, key)
                    if group == 0:
                        value = values.wait().tile(0)
                    start_values(group, value, block > 1)
            queries.release()
            value = values.wait().tile(0)
            for group in groups:
                start_values(group, value, blocks > 1)
        named_barrier_sync(self._tmem_threads, _FREE_BARRIER)
        memory.tmem.free(tmem)

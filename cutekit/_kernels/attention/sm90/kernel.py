"""Attention on Hopper: a persistent grid in which warps schedule, load and convert while warpgroups do the math."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int64, const_expr, cute

from cutekit._kernels.attention import conversion
from cutekit._kernels.attention.combine import Partials, Results
from cutekit._kernels.attention.config import Item
from cutekit._kernels.attention.epilogue import store_tile
from cutekit._kernels.attention.kernel import AttentionKernel
from cutekit._kernels.attention.maps import Addressing
from cutekit._kernels.attention.scheduler import Scheduler
from cutekit._kernels.attention.sm90.config import HopperConfig
from cutekit._kernels.attention.sm90.mainloop import Consumers, Mainloop, PingPong
from cutekit._kernels.attention.work import each_work
from cutekit.device.sync import decrease_registers, increase_registers, pdl_launch_dependents, pdl_wait, warp_index
from cutekit.device.tma import TmaTensor, wait_for_stores

_REGISTER_BUDGETS = {2: (40, 232), 3: (32, 160)}  # by math warpgroups: for the other warps, and for theirs


@dataclass(frozen=True)
class HopperAttention(AttentionKernel):
    """The math warpgroups come first, and then the warps that schedule, load and convert."""

    config: HopperConfig

    @property
    def warps(self) -> int:
        return self.config.softmax_warps + 2 + max(self.config.converting_warps, 2)

    @cute.kernel
    def kernel(self, tensors: Any, schedule: Any, sources: Any, cache: Any, results: Any, partials: Int64) -> None:
        config = self.config
        role = warp_index() - config.softmax_warps
        self.set_up(role, tensors)
        pdl_launch_dependents()
        if role >= 0:
            if const_expr(config.warpgroups > 1):
                decrease_registers(_REGISTER_BUDGETS[config.warpgroups][0])
            if role == 0:
                Scheduler(config, schedule, sources).run(tensors.q, self.partials(schedule, partials))
            elif role == 1:
                self.load(tensors, schedule, cache)
            elif const_expr(config.converting_warps > 0):
                conversion.convert_blocks(config, role - 2)
        else:
            if const_expr(config.warpgroups > 1):
                increase_registers(_REGISTER_BUDGETS[config.warpgroups][1])
            self.attend((tensors.out, schedule.out), results, self.partials(schedule, partials))

    kernel.set_name_prefix("cutekit_attention_sm90", remove_cutlass_symbol=True, keep_mangled_name=False)

    def attend(self, out: tuple[TmaTensor, Addressing], results: Results, partials: Partials) -> None:
        """The math warpgroups."""
        config, memory = self.config, self.config.memory
        operands = Consumers(memory.queries.consumer(), memory.keys.consumer(), memory.values.consumer())
        pingpong = PingPong(config.warpgroups if config.pingpong else 1, warp_index() >> 2)
        pingpong.start()
        pdl_wait()
        for work, blocks in each_work(memory.work.consumer(), Item):
            mainloop = Mainloop(config, operands, pingpong, work)
            mainloop.run(blocks)
            store_tile(work, mainloop.softmax, mainloop.out, out, results, partials)
        pingpong.finish()
        wait_for_stores()

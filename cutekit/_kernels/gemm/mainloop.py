"""What a Hopper math warpgroup does between a tile's first stage and its finished sums."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf

from cutekit._kernels.gemm.parts import Passes
from cutekit._kernels.gemm.scale_products import ScaleProducts
from cutekit._kernels.gemm.scales import BlockScales
from cutekit.device.epilogue import DeferredStore
from cutekit.device.mma import wait_for_wgmma, wgmma
from cutekit.device.pipeline import Consumer, Stage
from cutekit.device.ptx import Registers, Value, loop, shared_address, store_words, when
from cutekit.device.scheduler import Work
from cutekit.device.sync import (
    WARPGROUP,
    fence_proxy_async,
    keep_in_register,
    lane_index,
    named_barrier_arrive,
    named_barrier_sync,
    warp_index,
)
from cutekit.device.tiles import MmaFragment, SharedTile

_TURN_BARRIERS = 2


@dataclass(frozen=True, eq=False)
class Mainloop:
    """The warpgroup's blocks of 64 rows begin at `first_row` of the tile, `block_step` apart, and this warp's first
    strip at `first_strip`. With `promoted_columns`, that many columns are multiplied and then promoted at a time.
    `can_split` says whether the kernel also saves split-K sums, which decides the registers that hold them.
    """

    consumer: Consumer
    first_row: Value
    first_strip: Value
    block_step: int
    pingpong: bool
    promoted_columns: int | None
    scales: BlockScales | None
    is_gathered: bool
    deferred: DeferredStore | None
    can_split: bool
    passes: Passes | None = None

    def own_work(self, tiles: Iterable[Work], knows_next: bool) -> Iterator[Work]:
        """All of this CTA's work, or in ping-pong every other item, each once the other warpgroup's MMAs are issued."""
        if not self.pingpong:
            yield from tiles
            return
        group, turn, has_begun = warp_index() >> 2, Registers(1, Int32, fill=0), Registers(1, Boolean, fill=False)
        for work in tiles:
            with when(turn[0] != group):
                self.consumer.skip(work.steps)
            with when(turn[0] == group):
                with when(~work.is_first):
                    named_barrier_sync(2 * WARPGROUP, _TURN_BARRIERS + group)
                yield work
            turn[0], has_begun[0] = turn[0] ^ 1, True
        if not knows_next:  # The last item passed the turn on too.
            with when(has_begun[0] & (turn[0] == group)):
                named_barrier_sync(2 * WARPGROUP, _TURN_BARRIERS + group)

    def start(self, sums: Sequence[Registers]) -> Stage:
        """Issues the first stage's MMAs, which then hide whatever comes before `finish`."""
        first = self._wait()
        self._start_stage(sums, first, accumulate=False)
        if self.deferred and self.promoted_columns:  # Promotion needs its registers.
            self.deferred.store_all()
        return first

    def finish(self, sums: Sequence[Registers], first: Stage, work: Work) -> None:
        """The other stages."""
        if isinstance(self.scales, ScaleProducts):
            self._promoted_by_products(sums, first, work, self.scales)
        elif self.promoted_columns:
            self._promoted(sums, first, work, self.promoted_columns)
        else:
            self._plain(sums, work)

    def run_blocks(self, sums: Sequence[Registers], work: Work, rows: Value) -> Value:
        """Multiplies only the blocks that begin within the tile's first `rows`, and returns how many those are."""
        active: Value = sum(Int32(self.first_row + block * self.block_step < rows) for block in range(len(sums)))

        def run(count: int) -> None:
            if count:
                self.finish(sums[:count], self.start(sums[:count]), work)
            else:
                self._pass_stages(work)
            for unused in sums[count:]:
                unused.assign([0.0] * len(unused))

        _switch(active, len(sums), run)
        return active

    def _pass_stages(self, work: Work) -> None:
        for _ in loop(0, work.steps):
            self.consumer.wait()
            self.consumer.release()
        self._pass_turn(work)
        if self.deferred:
            self.deferred.store_all()

    def _wait(self, ready: Value | None = None) -> Stage:
        stage = self.consumer.wait(ready=ready)
        if self.is_gathered:  # The tensor cores see what cp.async wrote only after this.
            fence_proxy_async()
        return stage

    def _pass_turn(self, work: Work) -> None:
        if self.pingpong:
            with when(work.has_next):
                named_barrier_arrive(2 * WARPGROUP, _TURN_BARRIERS + (warp_index() >> 2 ^ 1))

    def _start_stage(self, sums: Sequence[Registers], stage: Stage, accumulate: bool = True) -> None:
        for block, registers in enumerate(sums):
            wgmma(registers, stage.tile(0), stage.tile(1), self.first_row + block * self.block_step, accumulate)

    def _plain(self, sums: Sequence[Registers], work: Work) -> None:
        """One stage's MMAs stay in flight while the next stage's are issued, and a piece of the last tile is stored."""
        for _ in loop(1, work.steps):
            self._start_stage(sums, self._wait())
            wait_for_wgmma(pending=len(sums))
            self.consumer.release()
            if self.deferred:
                self.deferred.store_one()
        if self.deferred:
            self.deferred.store_all()
        self._pass_turn(work)
        wait_for_wgmma(*sums)
        self.consumer.release()

    def _promoted(self, sums: Sequence[Registers], first: Stage, work: Work, columns: int) -> None:
        """FP8 MMAs keep about 13 bits, so each stage's are added in float32, while other warpgroups' MMAs run."""
        consumer, fragment, count = self.consumer, MmaFragment(), columns // 2
        fresh, ready = Registers(count, fill=None), Registers(1, Boolean, fill=False)
        # A constant False would make ptxas give each part its own registers, and spill. A grouped product's steps
        # are known to be positive.
        never = work.steps < 0 if self.can_split else work.steps > 2**30
        parts = [
            (block * self.block_step, at, totals.part(at, at + count))
            for block, totals in enumerate(sums)
            for at in range(0, len(totals), count)
        ]

        # These are hoisted by hand. ptxas would recompute them at each step, while the tensor cores wait.
        first_row, (down, across) = cute.arch.make_warp_uniform(self.first_row), fragment.lane_origin(lane_index())
        own_row = keep_in_register(self.first_strip + down)
        if self.scales and self.scales.sides[0].slack:
            own_row += self.scales.shift(work.tile)

        def read_scales(stage: Stage, row: int, at: int, step: Value) -> Iterator[Value] | None:
            if self.passes:
                return iter([self.passes.weight(work.step(step))] * count)
            return self.scales.read(stage, fragment, (own_row + row, across), count, at) if self.scales else None

        def scaled(values: Registers, factors: Iterator[Value] | None) -> list[Value]:
            return [value * factor for value, factor in zip(values, factors, strict=True)] if factors else list(values)

        first_factors = [read_scales(first, row, at, 0) for row, at, _ in parts]
        wait_for_wgmma(*sums)
        consumer.release()
        for (_, _, totals), factors in zip(parts, first_factors, strict=True):
            totals.assign(scaled(totals, factors))
        for step in loop(1, work.steps):
            stage = self._wait(ready[0])
            for index, (row, at, totals) in enumerate(parts):
                # Before the MMAs: a load issued among them waits for the tensor cores, and holds up those behind it.
                factors, is_last = read_scales(stage, row, at, step), index == len(parts) - 1
                a, b = stage.tile(0), _rows_of(stage.tile(1), 2 * at, columns)
                wgmma(fresh, a, b, first_row + row, accumulate=never if index else False)
                if is_last:
                    ready[0] = consumer.is_ready()
                wait_for_wgmma(fresh)
                if is_last:
                    consumer.release()
                totals.assign([total + part for total, part in zip(totals, scaled(fresh, factors), strict=True)])
        self._pass_turn(work)
        if self.scales and not self.can_split:
            with when(never):
                _pin_banks(sums)

    def _promoted_by_products(self, sums: Sequence[Registers], first: Stage, work: Work, scales: ScaleProducts) -> None:
        """As `_promoted`, where a further MMA gives each sum's scale."""
        consumer, ready = self.consumer, Registers(1, Boolean, fill=False)
        fresh, products = (Registers(len(sums[0]), fill=None) for _ in range(2))
        first_row, bits = cute.arch.make_warp_uniform(self.first_row), keep_in_register(scales.row_bits())
        own_row = keep_in_register(self.first_strip + MmaFragment().lane_origin(lane_index())[0])
        blocks = [(block * self.block_step, totals) for block, totals in enumerate(sums)]

        for row, totals in blocks:
            scales.multiply(products, first, scales.read_rows(first, own_row + row, bits))
            wait_for_wgmma(totals, products)
            totals.assign([total * scale for total, scale in zip(totals, products, strict=True)])
        consumer.release()
        for _ in loop(1, work.steps):
            stage = self._wait(ready[0])
            for row, totals in blocks:
                of_rows, is_last = scales.read_rows(stage, own_row + row, bits), totals is sums[-1]
                wgmma(fresh, stage.tile(0), stage.tile(1), first_row + row, accumulate=False)
                scales.multiply(products, stage, of_rows)
                if is_last:
                    ready[0] = consumer.is_ready()
                wait_for_wgmma(fresh, products)
                if is_last:
                    consumer.release()
                totals.assign([total + x * scale for total, x, scale in zip(totals, fresh, products, strict=True)])
        self._pass_turn(work)


def _pin_banks(sums: Sequence[Registers]) -> None:
    """Never runs. It makes ptxas keep each total in the other bank than its addend, as `SplitKPartials` explains."""
    for number, totals in enumerate(sums):
        for i in range(0, len(totals), 2):
            store_words("shared", shared_address(8 * (number * len(totals) + i)), [totals[i + 1], totals[i]])


def _rows_of(tile: SharedTile, first: int, count: int) -> SharedTile:
    """Some rows of a tile that is one slab."""
    if count == tile.shape[0]:
        return tile
    if tile.major == 0:
        raise ValueError(f"A tile of {tile.shape[0]} columns is promoted in halves, so K must be contiguous in b.")
    part = SharedTile(tile.dtype, (count, tile.shape[1]))
    return part.at(tile.address + tile.unswizzled_offset(first, 0), tile.slot * (tile.shape[0] // count))


def _switch(value: Value, most: int, run: Callable[[int], None]) -> None:
    """Calls `run(value)` for a run-time value from 0 to `most`. The compiler can see that exactly one branch runs."""
    if not most:
        run(0)
        return
    branch = scf.IfOp(Boolean(value == most).ir_value(), has_else=True)
    with ir.InsertionPoint(branch.then_block):
        run(most)
        scf.yield_([])
    with ir.InsertionPoint(branch.else_block):
        _switch(value, most - 1, run)
        scf.yield_([])

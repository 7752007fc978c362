"""The GEMM for many small matrices, and for float32 and float64, on both architectures.

A team of warps copies one tile's operands, multiplies them and stores the result. It reads any strides, and nothing
in it is persistent: an SM holds many teams, whose loads and stores overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cutlass import Float32, Float64, Int32, Int64, cute

from cutekit._kernels.arguments import Arguments, example_arguments
from cutekit._kernels.gemm.fma import FmaSums
from cutekit._kernels.gemm.operands import NAMES, Operands, without_blocks
from cutekit.device.epilogue import Epilogue, Strides
from cutekit.device.mma import mma
from cutekit.device.ptx import ELEMENT_BYTES, Registers, SharedMemory, Value, loop, select, shared_address, when
from cutekit.device.scheduler import Schedule, TileScheduler
from cutekit.device.sync import MAX_WARPS, WARP, pdl_launch_dependents, pdl_wait, sync_block, sync_warp, thread_index
from cutekit.device.tiles import (
    GlobalTensor,
    RegisterTile,
    SharedTile,
    copy,
    load_element,
    store_element,
    wait_for_copies,
)

__all__ = ["Config"]

_USED = without_blocks(NAMES)


@dataclass(frozen=True)
class Config:
    """`warps` (down, across) compute a `tile`, from a ring of `stages` slices of K that are `tile_k` deep.

    If a single warp computes a tile, a CTA can hold several such `teams`. With a tile of (1, 1), each thread
    computes an element on its own, without tensor cores, and `tile_k` is K.
    """

    tile: tuple[int, int]
    tile_k: int
    warps: tuple[int, int] = (1, 1)
    stages: int = 1
    teams: int = 1

    def __post_init__(self) -> None:
        pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in (self.tile, self.warps))
        counts = (*self.tile, self.tile_k, *self.warps, self.stages, self.teams) if pairs else (0,)
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise ValueError(f"{self} is malformed. Pass positive integers, and tuples of two as tile and warps.")
        if self.teams > 1 and self.warps != (1, 1) or self.warps[0] * self.warps[1] * self.teams > MAX_WARPS:
            raise ValueError(f"{self} has too many warps. Use one team, or teams of one warp, and {MAX_WARPS} at most.")


class WarpGemmParams(NamedTuple):
    """The arguments that stay the same from call to call. `strides` has an entry for each operand that is used."""

    m: Value
    n: Value
    k: Value
    strides: Sequence[Strides]
    schedule: Schedule


@dataclass(frozen=True)
class WarpGemm:
    """A is (M, K) and B is (N, K). `types` has the `TensorType` of each operand.

    `one_tile` and `one_step` say that a matrix fits in a tile, and K in a stage. With `promote`, each stage's products
    are summed apart, which keeps the rounding error of a long float64 sum small.
    """

    config: Config
    types: Operands
    epilogue: Epilogue
    one_tile: bool
    one_step: bool
    tf32: bool = False
    promote: bool = False

    @property
    def team_warps(self) -> int:
        """Warps in a team."""
        return self.config.warps[0] * self.config.warps[1]

    @property
    def threads(self) -> int:
        """Threads in a CTA."""
        return self.team_warps * self.config.teams * WARP

    @property
    def tiles_per_cta(self) -> int:
        """One for each team."""
        return self.config.teams

    @property
    def accumulator_type(self) -> str:
        """float32, unless the operands are wider."""
        return "float64" if self.types.a.dtype == "float64" else "float32"

    @cached_property
    def operand_tiles(self) -> tuple[SharedTile, ...]:
        """A stage's tiles, each contiguous along the same mode as its operand."""
        return tuple(
            SharedTile(x.dtype, (rows, self.config.tile_k), int(x.contiguous != 0))
            for x, rows in zip((self.types.a, self.types.b), self.config.tile, strict=True)
        )

    @cached_property
    def out_tile(self) -> SharedTile | None:
        """16-bit results take the stages' place, since from registers a store would fill only half a sector."""
        dtype = self.epilogue.dtype
        return SharedTile(dtype, self.config.tile) if ELEMENT_BYTES[dtype] == 2 else None

    @cached_property
    def memory(self) -> tuple[list[int], int]:
        """Where a team's two rings start, and the bytes from one team's memory to the next."""
        memory, out = SharedMemory(), self.out_tile
        rings = [memory.allocate(self.config.stages * tile.bytes, tile.alignment) for tile in self.operand_tiles]
        alignment = max(tile.alignment for tile in (*self.operand_tiles, out) if tile)
        return rings, -(-max(memory.bytes, out.bytes if out else 0) // alignment) * alignment

    @property
    def shared_bytes(self) -> int:
        """Shared memory in a CTA."""
        memory = SharedMemory()
        memory.allocate(self.memory[1] * self.config.teams)
        return memory.bytes

    def arguments(self) -> tuple[Any, ...]:
        """Examples of the run-time arguments."""
        count, factor = Int32(0), Float64(0) if self.epilogue.dtype == "float64" else Float32(0)
        params = WarpGemmParams(count, count, count, (Strides.example(),) * len(_USED), Schedule.example())
        return example_arguments(Operands, (factor, factor), params)

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        addresses, (alpha, beta), params, _, stream = Arguments.of(Operands, arguments)
        self.kernel(without_blocks(addresses), alpha, beta, params).launch(
            grid=((params.schedule.items + self.tiles_per_cta - 1) // self.tiles_per_cta, 1, 1),
            block=(self.threads, 1, 1),
            smem=self.shared_bytes,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, addresses: Any, alpha: Any, beta: Any, params: Any) -> None:
        self._compute_tile(addresses, alpha, beta, params)

    kernel.set_name_prefix("cutekit_gemm_warps", remove_cutlass_symbol=True, keep_mangled_name=False)

    def _compute_tile(self, addresses: tuple[Value, ...], alpha: Value, beta: Value, params: WarpGemmParams) -> None:
        team = thread_index() // WARP if self.config.teams > 1 else 0
        item, memory = cute.arch.block_idx()[0] * self.config.teams + team, shared_address(team * self.memory[1])
        pdl_launch_dependents()
        if self.one_tile:
            at, batch = (0, 0), params.schedule.inner_batches.divmod(item)[::-1]
        else:
            row, column, batch = TileScheduler(params.schedule, (1, 1)).place(item)
            at = row, column
        matrices = self._matrices(addresses, params, batch)
        pdl_wait()
        with when(item < params.schedule.items):
            sums = self._multiply(matrices.a, matrices.b, at, memory)
            self._store(self._finish(sums, matrices.terms, at, alpha, beta), matrices.out, at, memory)

    def _matrices(self, addresses: tuple[Value, ...], params: WarpGemmParams, batch: Any) -> Operands:
        """Each operand's matrix in this batch, or None for one that is absent."""
        extents = {"a": (params.m, params.k), "b": (params.n, params.k)}
        terms, matrices = self.epilogue.terms._asdict(), {}
        for name, kind, address, s in zip(_USED, without_blocks(self.types), addresses, params.strides, strict=True):
            start, term = address + Int64(batch[0]) * s.inner_batch + Int64(batch[1]) * s.outer_batch, terms.get(name)
            strides = s[:2] if term is None else (s.row if term.by_row else 0, s.column if term.by_column else 0)
            matrices[name] = kind and kind.bind(start, extents.get(name, (params.m, params.n)), strides)
        return Operands(**matrices)

    def _sync(self) -> None:
        sync_warp() if self.team_warps == 1 else sync_block()

    def _new_tile(self, dtype: str) -> RegisterTile:
        return RegisterTile(dtype, self.config.tile, self.config.warps)

    def _multiply(self, a: GlobalTensor, b: GlobalTensor, at: tuple[Value, Value], memory: Value) -> RegisterTile:
        stages, sums = self.config.stages, self._new_tile(self.accumulator_type)

        def tiles(stage: Value) -> list[SharedTile]:
            rings = zip(self.operand_tiles, self.memory[0], strict=True)
            return [tile.at(memory + ring + stage * tile.bytes) for tile, ring in rings]

        def load(stage: Value, step: Value) -> None:
            for matrix, tile, index in zip((a, b), tiles(stage), at, strict=True):
                copy(matrix, tile, (index, step), self.team_warps)

        plain = FmaSums(sums, not self.one_step) if self.types.a.dtype == "float32" and not self.tf32 else None

        def add_product(stage: Value) -> None:
            if plain:
                plain.add(*tiles(stage))
                return
            (left, right), part = tiles(stage), self._new_tile(self.accumulator_type) if self.promote else sums
            mma(part, left, right.T, tf32=self.tf32)
            if self.promote:
                copy(sums.map(lambda total, more: total + more, part), sums)

        if self.one_step:
            load(0, 0)
            wait_for_copies()
            self._sync()
            add_product(0)
            return sums
        for stage in range(stages - 1):
            load(stage, stage)
        ring = Registers(1, Int32, fill=0)
        for step in loop(0, (a.shape[1] + self.config.tile_k - 1) // self.config.tile_k):
            stage = ring[0]
            wait_for_copies(pending=2 * (stages - 2))
            self._sync()  # which also shows that all are done with the previous stage
            load(select(stage == 0, stages, stage) - 1, step + stages - 1)
            add_product(stage)
            ring[0] = select(stage == stages - 1, 0, stage + 1)
        wait_for_copies()
        return sums

    def _finish(self, sums: RegisterTile, terms: Sequence[Any], at: Any, alpha: Value, beta: Value) -> RegisterTile:
        precision, tiles = "float64" if self.epilogue.dtype == "float64" else "float32", []
        for matrix in filter(None, terms):
            tiles.append(self._new_tile(precision))
            copy(matrix, tiles[-1], at)

        def finish(total: Value, *present: Value) -> Value:
            values = iter(present)
            return self.epilogue.apply(total, alpha, beta, [term and next(values) for term in terms])

        return sums.to(precision).map(finish, *tiles, dtype=self.epilogue.dtype)

    def _store(self, results: RegisterTile, out: GlobalTensor, at: tuple[Value, Value], memory: Value) -> None:
        if self.out_tile is None:
            copy(results, out, at)
            return
        tile = self.out_tile.at(memory)
        self._sync()
        copy(results, tile)
        self._sync()
        copy(tile, out, at, self.team_warps)


@dataclass(frozen=True)
class ElementGemm(WarpGemm):
    """For matrices that would leave most of a tensor-core tile empty. L1 serves what neighbouring threads share."""

    @property
    def tiles_per_cta(self) -> int:
        """One for each thread."""
        return self.threads

    @property
    def shared_bytes(self) -> int:
        """None is needed."""
        return 0

    def _compute_tile(self, addresses: tuple[Value, ...], alpha: Value, beta: Value, params: WarpGemmParams) -> None:
        item, schedule = cute.arch.block_idx()[0] * self.threads + thread_index(), params.schedule
        pdl_launch_dependents()
        matrix, element = schedule.batch_tiles.divmod(item)
        row, column = schedule.panel.divmod(element)
        x = self._matrices(addresses, params, schedule.inner_batches.divmod(matrix)[::-1])
        pdl_wait()
        with when(item < schedule.items):
            kind = type(alpha)
            total = kind(0)
            for k in range(self.config.tile_k):
                total += load_element(x.a, (row, 0), (0, k)) * load_element(x.b, (column, 0), (0, k))
            values = [term and kind(load_element(term, (row, column))) for term in x.terms]
            store_element(x.out, (row, column), self.epilogue.apply(total, alpha, beta, values))

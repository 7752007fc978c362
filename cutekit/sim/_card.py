"""What a simulated GPU says about itself."""

from typing import NamedTuple

DRIVER_VERSION = 13000
MEMORY_BYTES = 80 * 2**30
L2_BYTES = 2**20  # Benchmarks allocate several times this to flush it, so it is far smaller than a real one.
SM_SHARED_BYTES, CTA_SHARED_BYTES, RESERVED_SHARED_BYTES = 228 * 1024, 227 * 1024, 1024
SM_THREADS, SM_CTAS, SM_REGISTERS = 2048, 32, 65536


class Card(NamedTuple):
    arch: str
    sm_count: int

    @property
    def name(self) -> str:
        return f"simulated {self.arch}"

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.arch[3:-1]), 10)

    def attributes(self) -> dict[int, int]:
        """By their numbers in `CUdevice_attribute`, which `cudaDeviceAttr` shares."""
        major, minor = self.capability
        return {
            1: 1024,  # threads a CTA
            **{2: 1024, 3: 1024, 4: 64},  # extents of a CTA
            **{5: 2**31 - 1, 6: 65535, 7: 65535},  # extents of a grid
            8: 48 * 1024,  # shared bytes a CTA, unless it opts in to more
            9: 65536,  # constant bytes
            10: 32,  # threads a warp
            12: SM_REGISTERS,  # registers a CTA
            13: 1_755_000,  # the SMs' clock in kHz
            16: self.sm_count,
            31: 1,  # concurrent kernels
            36: 2_619_000,  # the memory's clock in kHz
            37: 5120,  # the memory's bus in bits
            38: L2_BYTES,
            39: SM_THREADS,
            41: 1,  # unified addressing
            75: major,
            76: minor,
            81: SM_SHARED_BYTES,
            82: SM_REGISTERS,
            95: 1,  # cooperative launch
            97: CTA_SHARED_BYTES,
            106: SM_CTAS,
            111: RESERVED_SHARED_BYTES,
            120: 1,  # cluster launch
            127: 1,  # tensor maps
        }

    def ctas_per_sm(self, threads: int, shared_bytes: int) -> int:
        threads += -threads % 32
        return min(SM_SHARED_BYTES // (shared_bytes + RESERVED_SHARED_BYTES), SM_THREADS // threads, SM_CTAS)

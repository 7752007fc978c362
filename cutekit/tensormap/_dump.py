"""Judging the dump that a library prints when the driver refuses its descriptor."""

import collections
import dataclasses
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cutekit.tensormap._codes import CODES, INVALID_VALUE, SPELLINGS, meaning
from cutekit.tensormap._descriptor import Im2colMap, TensorMap
from cutekit.tensormap._error import TmaError, Violation
from cutekit.tensormap._formats import FORMAT_NAMES, FORMATS, INTERLEAVES, L2_PROMOTIONS, OOB_FILLS, SWIZZLES
from cutekit.tensormap._logs import CORNERS, FAILURE, OPTIONS, OUTER_STRIDES, Dump, Failure, Log, read_log

MAX_CHARACTERS = 2**24
_T = TypeVar("_T")
_IM2COL_FIELDS = ("smem_box_pixel", "smem_box_channel", *CORNERS)
_SEPARATE_LOGS = "Run one process, or give each its own log (torchrun --redirects 3 --log-dir DIR)."


class Overwritten(TmaError):
    """No dump can be read, since several processes printed theirs at once."""


@dataclass(frozen=True)
class Diagnosis:
    """One failure: its descriptor, the driver's error code, and the rules that it breaks.

    `descriptor` is None if the text has only the message, and `error_code` is None if it lacks that.
    """

    descriptor: TensorMap | Im2colMap | None
    address: int
    error_code: int | None
    violations: tuple[Violation, ...]
    line: int = field(compare=False)  # where the dump starts
    times: int = field(default=1, compare=False)  # how often the text has this same dump
    note: str = field(default="", compare=False)  # on the rest of the text

    def __str__(self) -> str:
        d, code = self.descriptor, self.error_code
        if d is None:
            return "\n".join(filter(None, (self._without_fields(), self.note)))
        lines = [self._summary(d) + f" (dumped {self.times} times)" * (self.times > 1), *map(str, self.violations)]
        if not self.violations:
            lines.append("The descriptor is legal.")
        if code in CODES and code != INVALID_VALUE:
            lines.append(meaning(code))
        elif not self.violations:
            lines.append(self._why_refused(d))
        return "\n".join(filter(None, (*lines, self.note)))

    def _summary(self, d: TensorMap | Im2colMap) -> str:
        if isinstance(d, TensorMap):
            box = f"box_dim {d.box_dim}"
        else:
            box = f"im2col of {d.pixels_per_column} pixels by {d.channels_per_pixel} channels, "
            box += f"corners {d.lower_corner} and {d.upper_corner}"
        return (
            f"{d.dtype} at {self.address:#x}: global_dim {d.global_dim}, global_strides {d.global_strides} bytes, "
            f"{box}, swizzle {d.swizzle_bytes or 'none'}"
        )

    def _without_fields(self) -> str:
        if self.error_code in CODES:
            return meaning(self.error_code)
        if self.error_code is None:
            return f"The message gives neither an error code nor the descriptor. Most often: {meaning(INVALID_VALUE)}"
        return (
            f"Error {self.error_code} is none that encoding a descriptor causes. Look it up under CUresult in cuda.h."
        )

    def _why_refused(self, d: TensorMap | Im2colMap) -> str:
        if self.error_code in (INVALID_VALUE, None):
            if self.address == 0:
                return "But its address is null, which some drivers refuse. An operand is empty, or was left out."
            for violation in d.violations(self.address, arch="sm_90"):
                return f"But {violation.problem} {violation.fix}"
        if self.error_code == INVALID_VALUE:
            return (
                "Yet error 1 is CUDA_ERROR_INVALID_VALUE, so either it came from earlier, or the CUtensorMap that was "
                "to be filled in is not on a 64-byte boundary (see TMA Desc Addr)."
            )
        if self.error_code is None:
            return f'The error code would say more. It is on the line with "{FAILURE}", which the text lacks.'
        return "The error came from earlier. Run with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to find it."


def diagnose(text: str) -> list[Diagnosis]:
    """Judge each different descriptor dump in a log: those of CUTLASS, TileLang, TensorRT-LLM and Triton.

    Prefixes, colours and other lines do not matter, and an error code alone is explained too. Raises `TmaError` if
    the text has neither that nor a whole dump. Beside whole ones, those that are cut or garbled are passed over.
    """
    if len(text) > MAX_CHARACTERS:
        problem = f"the text has more than the limit of {MAX_CHARACTERS:,} characters."
        raise TmaError("dump", len(text), problem, "Give only the part of the log around the dump.")
    # A number before each line may be a process's rank, or only the line's own number.
    for by_process in (True, False):
        log = read_log(text, by_process)
        found, errors = _judge_all(log)
        if found or not log.dumps:
            break
    if log.overwritten_at is not None and not found:
        problem = f"several processes wrote over each other from line {log.overwritten_at} on, so a dump begins in the "
        raise Overwritten("dump", log.overwritten_at, problem + "middle of another and none is whole.", _SEPARATE_LOGS)
    if errors and not found:
        raise errors[0]
    if log.overwritten_at is None:
        codes = {diagnosis.error_code for diagnosis in found}
        failures = log.failures or ([] if found else _bare_code(text))
        alone = (f for f in failures if not found or (f.code in CODES and f.code not in codes))
        found.update(Diagnosis(None, 0, failure.code, (), failure.line) for failure in alone)
    if not found:
        fix = f'Give the line with "{FAILURE}" and the fields around it, as UTF-8.'
        raise TmaError("dump", textwrap.shorten(text[:200], 60), "found no descriptor dump.", fix)
    diagnoses = [dataclasses.replace(diagnosis, times=times) for diagnosis, times in found.items()]
    if log.overwritten_at is not None:
        note = f"At line {log.overwritten_at}, several processes wrote over each other; those dumps were passed over."
        diagnoses[-1] = dataclasses.replace(diagnoses[-1], note=note)
    return diagnoses


def _bare_code(text: str) -> list[Failure]:
    """A text that is nothing but an error's number or name."""
    bare = re.fullmatch(
        r"(?:(?:CUDA |CUresult |error |code ):? ?){0,3}(\d{1,4}|[\w -]{1,40})", text[:200].strip(), re.I
    )
    if not bare or len(text) > 200 or not (bare[1].isdecimal() or bare[1] in SPELLINGS):
        return []
    return [Failure(1, SPELLINGS.get(bare[1]) or int(bare[1]))]


def _judge_all(log: Log) -> tuple[collections.Counter[Diagnosis], list[TmaError]]:
    found: collections.Counter[Diagnosis] = collections.Counter()
    errors = []
    for dump in log.dumps:
        try:
            found.update(() if dump.is_mixed else (_judge(dump),))
        except TmaError as error:
            errors.append(error)
    return found, errors


def _unreadable(dump: Dump, problem: str) -> TmaError:
    known = f" {meaning(dump.code)}" if dump.code in CODES and dump.code != INVALID_VALUE else ""
    return TmaError("dump", dump.line, f"the dump at line {dump.line} {problem}.", "Paste one whole dump." + known)


def _judge(dump: Dump) -> Diagnosis:
    fields = dump.fields
    is_im2col = any(name in fields for name in _IM2COL_FIELDS)
    has_inner_stride = "globalStrides" in fields or OUTER_STRIDES not in fields
    lists = ("globalDim", "globalStrides" if has_inner_stride else OUTER_STRIDES, "elementStrides")
    wanted = ("format", "dim", "gmem_address", *lists[:2], *(_IM2COL_FIELDS if is_im2col else ("boxDim",)), lists[2])
    if missing := [name for name in (*wanted, *OPTIONS) if name not in fields]:
        raise _unreadable(dump, f"has no readable {', '.join(missing)}")

    def member(name: str, members: Sequence[_T]) -> _T:
        if not fields[name] or fields[name][0] >= len(members):
            raise _unreadable(dump, f"has {name} {next(iter(fields[name]), 'unset')}, which cuda.h does not define")
        return members[fields[name][0]]

    def first(name: str, count: int) -> tuple[int, ...]:
        """Some lists go on past the rank, with padding or with whatever memory held."""
        if len(fields[name]) < count:
            raise _unreadable(dump, f"has lists that are too short for dim {rank}")
        return fields[name][: max(count, 0)]

    rank, (address,) = member("dim", range(6)), fields["gmem_address"]
    # The driver never sees the stride of dimension 0.
    strides = first("globalStrides", max(rank, 1)) if has_inner_stride else (0, *first(OUTER_STRIDES, rank - 1))
    tensor = member("format", FORMAT_NAMES), first("globalDim", rank), strides[1:]
    options: dict[str, Any] = dict(
        zip(("swizzle_bytes", "swizzle_atom"), member("swizzle", tuple(SWIZZLES)), strict=True)
    )
    options |= {
        "element_strides": first("elementStrides", rank),
        "interleave_bytes": member("interleave", INTERLEAVES),
        "l2_promotion_bytes": member("l2Promotion", L2_PROMOTIONS),
        "oob_fill": member("oobFill", OOB_FILLS),
    }
    descriptor: TensorMap | Im2colMap
    if is_im2col:
        lower, upper = (first(name, rank - 2) for name in CORNERS)
        (channels,), (pixels,) = fields["smem_box_channel"], fields["smem_box_pixel"]
        descriptor = Im2colMap(*tensor, lower, upper, channels, pixels, **options)
    else:
        descriptor = TensorMap(*tensor, first("boxDim", rank), **options)
    majors = _wrong_major(descriptor, strides[0]) if has_inner_stride else ()
    return Diagnosis(descriptor, address, dump.code, (*majors, *descriptor.violations(address)), dump.line)


def _wrong_major(d: TensorMap | Im2colMap, inner_stride: int) -> Iterator[Violation]:
    size = FORMATS[d.dtype].bits // 8
    # Libraries round the stride of a packed value to 0 or to 1 byte.
    if inner_stride not in (size, max(size, 1)) and d.global_dim[:1] != (1,):
        problem = f"dimension 0 has a stride of {inner_stride} bytes, not the {size} of one {d.dtype} element."
        fix = "The tensor's major is not the one that the kernel was built for. Transpose it, or make it contiguous."
        yield Violation("inner-stride", inner_stride, problem, fix)

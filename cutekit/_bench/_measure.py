"""The method of every benchmark: check the result, then race CUDA graphs over inputs that do not fit in L2."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutekit.runtime._tune import capture, race

OURS = "cutekit"
_ROTATED_BYTES = 200e6
_ROUGH_FLOPS, _ROUGH_BANDWIDTH, _ROUGH_LAUNCH = 700e12, 3e12, 4e-6


@dataclass(frozen=True)
class Case:
    """One shape. Every contender is called on each tuple from `make_inputs`.

    `error` takes cutekit's result and the inputs. The ratio is against the fastest contender not `for_information`.
    """

    group: str
    name: str
    flops: float
    bytes: float
    make_inputs: Callable[[], tuple[Any, ...]]
    contenders: dict[str, Callable[..., Any]]
    error: Callable[..., float]
    tolerance: float
    for_information: tuple[str, ...] = ()
    rotates: bool = True  # False for a model, whose one call is long and reads more than L2 holds


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """‖result − reference‖ / ‖reference‖."""
    return float((result.double() - reference).norm() / reference.norm())


def measure(case: Case, rounds: int) -> dict[str, Any]:
    """Times a case, and returns a row of the report. Raises if cutekit's result is wrong."""
    torch.manual_seed(0)
    inputs = [case.make_inputs()]
    error = case.error(case.contenders[OURS](*inputs[0]), *inputs[0])
    if not error <= case.tolerance:
        raise ArithmeticError(
            f"{case.group} {case.name}: the error is {error:.1e}, over the limit of {case.tolerance}."
        )
    return time_case(case, inputs[0], rounds) | {"error": float(f"{error:.2e}")}


def time_case(case: Case, first: tuple[Any, ...], rounds: int, replay_seconds: float = 5e-3) -> dict[str, Any]:
    """Races the contenders, on the inputs `first` and as many more as it takes. Without a peer there is no ratio."""
    inputs = [first]
    if case.rotates:
        size = sum(x.nbytes for x in inputs[0] if isinstance(x, torch.Tensor))
        inputs += [case.make_inputs() for _ in range(math.ceil(_ROTATED_BYTES / size) - 1)]
        rough_seconds = max(case.flops / _ROUGH_FLOPS, case.bytes / _ROUGH_BANDWIDTH, _ROUGH_LAUNCH)
        inputs *= math.ceil(replay_seconds / rough_seconds / len(inputs))

    def graph(contender: Callable[..., Any]) -> torch.cuda.CUDAGraph:
        def calls() -> None:
            for arguments in inputs:
                contender(*arguments)

        return capture(calls)

    totals = race({name: graph(contender) for name, contender in case.contenders.items()}, rounds)
    torch.cuda.empty_cache()
    seconds = {name: total / len(inputs) for name, total in totals.items()}
    peer = min(seconds.keys() - {OURS, *case.for_information}, key=seconds.__getitem__, default=None)
    return {
        "group": case.group,
        "case": case.name,
        "microseconds": {name: round(1e6 * value, 2) for name, value in seconds.items()},
        "tflops": round(case.flops / seconds[OURS] / 1e12, 1),
        "tb_per_s": round(case.bytes / seconds[OURS] / 1e12, 3),
        "peer": peer,
        "ratio": peer and round(seconds[peer] / seconds[OURS], 4),
    }


def summarize(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Each group's geometric mean and worst ratio."""
    groups: dict[str, list[float]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row["ratio"])
    return {name: {"mean": round(statistics.geometric_mean(x), 4), "worst": min(x)} for name, x in groups.items()}

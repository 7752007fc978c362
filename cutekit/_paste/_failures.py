"""Says why the DSL could not compose or divide two layouts, which its own message leaves out."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cutekit._algebra._compose import composition
from cutekit._algebra._tile import logical_divide
from cutekit._paste._scan import Found, cleaned, scan
from cutekit.core import LayoutError
from cutekit.core._notation import parse_tiler
from cutekit.core._reader import Unknowns
from cutekit.core._tuples import show

_OPERAND = (
    r"'?[!#]cute\.(?P<{0}_kind>\w{{1,20}})<[^\"\n]{{0,200}}(?:\"[^\"\n]{{0,200}}\", )?\"(?P<{0}>[^\"\n]{{1,2000}})\">'?"
)
_FAILURE = re.compile(
    r"(?:unable to compute the following (?P<composition>composition):|failed to perform a valid division of)\s{1,40}"
    + _OPERAND.format("a")
    + r"\s{1,40}(?:o|by)\s{1,40}"
    + _OPERAND.format("b")
)
_RUN_TIME = (
    "a '?' is known only at run time, so the DSL cannot prove that B's modes split those of A evenly. Make that value "
    "static, declare what divides it (cute.assume, or mark_compact_shape_dynamic), or coalesce A before it is made "
    "dynamic. To try real values here, give unknowns=[...], or --unknown on the command line"
)


def diagnose(text: str, unknowns: Sequence[int] = ()) -> list[str]:
    """The reason for each different "unable to compute the following composition", or failed division, in a DSL log."""
    text = cleaned(text)
    return reasons(text, scan(text, Unknowns(unknowns)))


def reasons(text: str, found: list[Found]) -> list[str]:
    """`diagnose` for a cleaned text, whose layouts have been found."""
    return list(dict.fromkeys(_reasons(text, found)))


def _reasons(text: str, found: list[Found]) -> Iterator[str]:
    ends = [item._span[1] for item in found]

    def operand(failure: re.Match[str], name: str) -> Any:
        index = bisect.bisect_left(ends, failure.end(name))
        is_layout = failure[f"{name}_kind"] not in ("tile", "shape", "int_tuple")
        if (
            is_layout
            and index < len(found)
            and found[index]._span[0] <= failure.start(name)
            and not found[index].problem
        ):
            return found[index].layout
        if "?" in failure[name]:
            return None
        return parse_tiler(failure[name].replace(";", ","))

    for failure in _FAILURE.finditer(text):
        verb, joint = ("compose", "with") if failure["composition"] else ("divide", "by")
        try:
            a, b = operand(failure, "a"), operand(failure, "b")
            if a is None or b is None:
                yield f"cannot {verb} A = {failure['a']} {joint} B = {failure['b']}: {_RUN_TIME}"
                continue
            result = (composition if failure["composition"] else logical_divide)(a, b)
        except LayoutError as error:
            yield str(error)
            continue
        advice = "The DSL refuses only because it cannot prove this for every value of '?'"
        advice = advice if "?" in failure[0] else "The DSL's check is stricter than this case needs; coalesce A first"
        yield f"one can {verb} A = {a} {joint} B = {show(b)}, which gives {result}. {advice}"

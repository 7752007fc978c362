"""`cutekit tma`: explain a plan, or find what is wrong with a descriptor."""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated

import typer

tma = typer.Typer(no_args_is_help=True, help="Plan, explain and diagnose TMA descriptors.")

_Smem = Annotated[str, typer.Argument(help="The shared layout, such as 'Sw<3,4,3> o 0 o (128,64):(64,1)'.")]
_Dtype = Annotated[str | None, typer.Option(help="The element type: by default a pasted tensor's, or float16.")]
_Multicast = Annotated[int, typer.Option(help="How many CTAs share each tile.")]


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    from cutekit.layouts import LayoutError
    from cutekit.tma import TmaError

    try:
        yield
    except (TmaError, LayoutError) as error:
        typer.echo(f"{type(error).__name__}: {error}", err=True)
        raise typer.Exit(1) from None


@tma.command()
def plan(
    gmem: Annotated[
        str, typer.Argument(help="The global layout, such as '(512,1024):(1024,1)'; ? is a run-time value.")
    ],
    smem: _Smem,
    tile: Annotated[str | None, typer.Option(help="The tile, such as 128,64. By default, smem's shape.")] = None,
    dtype: _Dtype = None,
    multicast: _Multicast = 1,
    internal_dtype: Annotated[str | None, typer.Option(help="The type that the descriptor names.")] = None,
    at: Annotated[str | None, typer.Option(help="Also list the instructions of this tile, such as 2,3.")] = None,
) -> None:
    """Explain how TMA moves tiles between two layouts, or why it cannot."""
    from cutekit import tma as planner

    with _reporting():
        found = planner.plan(gmem, smem, tile, dtype, multicast, internal_dtype)
        instructions = [] if at is None else found.instructions(_integers("--at", at))
    typer.echo(found.explain())
    if instructions:
        typer.echo(f"\nInstructions of tile {at}")
    for coords, offset, cta in instructions:
        typer.echo(f"  CTA {cta}: coordinates {coords} to byte {offset}")


@tma.command()
def im2col(
    gmem: Annotated[
        str, typer.Argument(help="The input as (N,C,...), channels last, such as '(8,64,28,28):(50176,1,1792,64)'.")
    ],
    smem: _Smem,
    filter: Annotated[str, typer.Option(help="The filter's extents, such as 3 or 3,5.")],
    stride: Annotated[str, typer.Option(help="One number, or one for each dimension.")] = "1",
    padding: Annotated[str, typer.Option(help="The same, or 'same' or 'valid'.")] = "0",
    dilation: Annotated[str, typer.Option(help="One number, or one for each dimension.")] = "1",
    dtype: _Dtype = None,
    multicast: _Multicast = 1,
    at: Annotated[int, typer.Option(help="The tile of output pixels to draw.")] = 0,
    tap: Annotated[int, typer.Option(help="The filter tap to draw, counted along the width first.")] = 0,
) -> None:
    """Explain how TMA gathers a convolution's input into (pixels, channels) tiles, or why it cannot."""
    from cutekit import tma as planner

    extents = _integers("--filter", filter)
    with _reporting():
        found = planner.plan_im2col(
            gmem,
            smem,
            extents[0] if len(extents) == 1 else extents,
            stride=_integers("--stride", stride),
            padding=padding if padding.isalpha() else _integers("--padding", padding),
            dilation=_integers("--dilation", dilation),
            dtype=dtype,
            multicast=multicast,
        )
        typer.echo(found.explain(at, tap))


@tma.command()
def gather(
    gmem: Annotated[str, typer.Argument(help="The matrix, such as '(4096,1024):(1024,1)'; ? is a run-time value.")],
    smem: _Smem,
    dtype: _Dtype = None,
    multicast: _Multicast = 1,
) -> None:
    """Explain how Blackwell's TMA gathers or scatters a matrix's rows, four at a time, or why it cannot."""
    from cutekit import tma as planner

    with _reporting():
        typer.echo(planner.plan_gather(gmem, smem, dtype, multicast).explain())


def _integers(option: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.split("[,x]", text.strip("()[] "))))
    except ValueError:
        raise typer.BadParameter(f"{option} takes an integer for each mode, such as 2,3, not {text!r}") from None


@tma.command()
def diagnose(
    log: Annotated[
        typer.FileText,
        typer.Argument(encoding="utf-8", errors="replace", help="A log that holds the dump. By default, stdin."),
    ] = "-",  # type: ignore[assignment]
) -> None:
    """Name the rule broken in a "Failed to initialize the TMA descriptor" dump, or explain its error code."""
    from cutekit.tensormap import _dump

    if log.isatty():
        typer.echo("Paste the dump, then press Ctrl-D.", err=True)
    with _reporting():
        try:
            found = _dump.diagnose(log.read(_dump.MAX_CHARACTERS + 1))
        except _dump.Overwritten as finding:  # That is what the text shows, so it goes where the other findings go.
            typer.echo(finding)
            raise typer.Exit(1) from None
    typer.echo("\n\n".join(map(str, found)))

"""The `cutekit` command."""

import typer

from cutekit._commands.bench import bench
from cutekit._commands.cache import cache, warmup
from cutekit._commands.check import check
from cutekit._commands.demo import demo
from cutekit._commands.layout import layout
from cutekit._commands.sim import sim
from cutekit._commands.tma import tma

__all__ = ["app"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(check)
app.command()(bench)
app.command()(layout)
app.command(context_settings={"allow_interspersed_args": False})(sim)
app.command()(warmup)
app.add_typer(cache, name="cache")
app.add_typer(tma, name="tma")


@app.callback()
def _main() -> None:
    """Layouts, TMA plans and GPU kernels on CuTe DSL."""

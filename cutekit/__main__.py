"""`python -m cutekit`."""

from cutekit.cli import app

app(prog_name="cutekit")

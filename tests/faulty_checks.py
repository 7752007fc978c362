"""Checks that go wrong in each way that a new kernel can. `cutekit check` imports these in its own processes."""

import dataclasses
import os
import signal
import time

from cutekit._bench._isolation import ALONE


def job(function, *arguments):
    """Stands in for the command's `_job`."""
    if function == "describe":
        has_kernel = {each.__name__: each is not absent for each in (fine, raises, crashes, exits, hangs, absent)}
        return iter([{"gpu": {"name": "a card", "arch": "sm_100a"}, "checks": has_kernel}])
    return globals()[arguments[0]]()


def fine():
    yield ALONE
    yield {"status": "ok", "microseconds": {"cutekit": 2.0, "cuBLAS": 3.0}, "peer": "cuBLAS", "ratio": 1.5}


def raises():
    yield {"stage": "compiling"}
    raise RuntimeError("an illegal instruction")


def crashes():
    yield ALONE
    yield {"stage": "timing"}
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def exits():
    yield {}
    os._exit(3)


def hangs():
    yield {"stage": "running", "pid": os.getpid()}
    time.sleep(600)


def absent():
    raise AssertionError("This card has no such kernel.")


def takes_turns(log, name):
    """Notes each step in the file `log`."""
    for step in ("together", "alone", "done"):
        with open(log, "a") as file:
            print(name, step, file=file)
        yield ALONE if step == "together" else {}
        time.sleep(0.05)


def spoiled(checks, spoil):
    """`checks`, with `spoil` applied to each result of cutekit's."""

    def change(make):
        case = make()
        ours = case.contenders["cutekit"]
        return dataclasses.replace(case, contenders={"cutekit": lambda *inputs: spoil(ours(*inputs))})

    return lambda small: {name: lambda make=make: change(make) for name, make in checks(small).items()}

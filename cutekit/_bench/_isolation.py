"""Runs jobs in processes of their own, so that one that hangs or crashes costs only its own result."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection, wait
from typing import Any

Fields = dict[str, Any]
# A job yields fields of its result as it learns them. After it yields ALONE, it goes on only while all others rest.
Job = Callable[[], Iterator[Fields | str]]
ALONE = "alone"
_DONE = "done"
_LOG_CHARACTERS = 4000
_EXIT_SECONDS = 10


def run_isolated(jobs: Mapping[str, Job], at_once: int, timeout: float) -> Iterator[tuple[str, Fields]]:
    """Each job's name and fields. One that raises, dies or passes `timeout` gets a "status", a "detail" and a "log".

    The time that a job waits for its turn does not count.
    """
    names = list(jobs)
    for start in range(0, len(names), at_once):
        with ExitStack() as stack:
            batch = names[start : start + at_once]
            children = {name: stack.enter_context(closing(_Child(jobs[name]))) for name in batch}
            stack.callback(_kill, list(children.values()))  # all before the first is waited for
            _follow(list(children.values()), timeout)
            for name, child in children.items():
                if child.state == ALONE:
                    child.resume()
                    _follow([child], timeout)
                yield name, child.fields


def _kill(children: Sequence["_Child"]) -> None:
    for child in children:
        child.process.kill()


def _follow(children: Sequence["_Child"], timeout: float) -> None:
    """Until each has finished, or waits to be alone."""
    deadline = time.monotonic() + timeout
    while busy := {child.pipe: child for child in children if child.state is None}:
        ready: list[Any] = wait(list(busy), max(0, deadline - time.monotonic()))
        for pipe in ready:
            busy[pipe].receive()
        for child in () if ready else busy.values():
            child.fail("hung", f"no result in {timeout:g} s")


class _Child:
    """`state` is None while the job runs."""

    def __init__(self, job: Job) -> None:
        # A process that has used CUDA cannot fork, and importing the DSL uses it. A server that holds torch alone can.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self.fields: Fields = {}
        self.state: str | None = None
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs, self._log.name), daemon=True)
        with theirs:
            self.process.start()

    def receive(self) -> None:
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(_EXIT_SECONDS)
            code = self.process.exitcode or 0
            self.fail("crashed", signal.strsignal(-code) if code < 0 else f"exit status {code}")
            return
        if isinstance(message, Exception):
            self.fail("failed", str(message))
        elif isinstance(message, str):
            self.state = message
        else:
            self.fields |= message

    def resume(self) -> None:
        self.state = None
        try:
            self.pipe.send(ALONE)
        except OSError:  # It died while it waited.
            self.receive()

    def fail(self, status: str, detail: str | None) -> None:
        """The process goes at once, since a kernel of its may still hold the GPU."""
        self.process.kill()
        self.process.join(_EXIT_SECONDS)
        self.state = _DONE
        self.fields |= {"status": status, "detail": detail, "log": self._log.read()[-_LOG_CHARACTERS:]}

    def close(self) -> None:
        self.process.kill()
        self.process.join(_EXIT_SECONDS)
        self.pipe.close()
        self._log.close()


def _serve(job: Job, pipe: Connection, log: str) -> None:
    """It ends by waiting to be killed, since giving up a CUDA context would disturb the next job's timing."""
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    faulthandler.enable(2)
    try:
        for message in job():
            pipe.send(message)
            if message == ALONE:
                pipe.recv()
        pipe.send(_DONE)
    except Exception as error:
        os.write(2, traceback.format_exc().encode(errors="replace"))
        pipe.send(Exception(f"{type(error).__name__}: {error}"))
    pipe.poll(None)

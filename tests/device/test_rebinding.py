"""A value that a run-time loop or branch would lose is refused, and the fixes that the message names work."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from cutlass import Float32, Int32

import cutekit
from cutekit.device import Constexpr, Registers, RegisterTile, copy, loop, when, while_loop


def zeros():
    return RegisterTile("float32", (16, 8))


def steps(count):
    yield from loop(0, count)


@contextlib.contextmanager
def first_block(block):
    with when(block.index[0] == 0):
        yield


def read_after_the_loop(block, out):
    acc = zeros()
    for _ in loop(0, 3):
        acc = acc.map(lambda a: a + 1.0)
    copy(acc, out)


def read_only_by_the_next_iteration(block, out):
    acc, total = zeros(), zeros()
    for _ in steps(3):
        total += acc
        acc = acc + 1.0
    copy(total, out)


def in_a_branch(block, out):
    acc = zeros()
    with first_block(block):
        acc = acc + 1.0
    copy(acc, out)


def in_a_list(block, out):
    acc = [zeros()]
    for _ in loop(0, 3):
        acc[0] = acc[0] + 1.0
        copy(acc[0], out)


def in_an_attribute(block, out):
    acc = SimpleNamespace(count=Int32(0))
    for i in loop(0, 3):
        acc.count = acc.count + i
        out[0, 0] = acc.count


def in_a_closure(block, out):
    acc = zeros()

    def step():
        nonlocal acc
        acc = acc + 1.0
        copy(acc, out)

    for _ in loop(0, 3):
        step()


def from_the_last_iteration(block, out):
    acc = None
    for i in loop(0, 3):
        if acc is not None:
            copy(acc, out)
        acc = zeros() + i


def a_python_number(block, out):
    acc = 0
    for _ in loop(0, 3):
        out[acc, 0] = 1.0
        acc = acc + 1


def a_scalar_in_a_while(block, out):
    acc = Int32(0)
    with while_loop(lambda: acc < 3):
        acc = acc + 1


def a_tile_that_escapes(block, out):
    with when(block.warp == 0):
        made = zeros()
    copy(made, out)


def a_scalar_that_escapes(block, out):
    for i in loop(0, 3):
        made = Float32(i)
    out[0, 0] = made


def a_break(block, out):
    for i in loop(0, 3):
        out[i, 0] = 1.0
        break


REFUSED = {
    read_after_the_loop: r"`acc` is rebound inside `loop` at .*test_rebinding.py.*acc\.assign",
    read_only_by_the_next_iteration: "`acc` is rebound",
    in_a_branch: "`acc` is rebound inside `when`",
    in_a_list: r"`acc\[0\]` is rebound",
    in_an_attribute: "`acc.count` is rebound.*Registers",
    in_a_closure: "`acc` is rebound",
    from_the_last_iteration: "`acc` is rebound",
    a_python_number: "`acc` is rebound.*Registers",
    a_scalar_in_a_while: "`acc` is rebound inside `while_loop`",
    a_tile_that_escapes: "made inside a `loop` or `when`",
    a_scalar_that_escapes: "made inside a `loop` or `when`",
    a_break: "left by break",
}


@pytest.mark.parametrize("function", REFUSED, ids=lambda function: function.__name__)
def test_a_lost_value_is_refused(function):
    with pytest.raises(ValueError, match=REFUSED[function]):
        cutekit.kernel()(function).compile(torch.empty(16, 8))


@pytest.mark.only("sm90")
def test_the_fixes_and_reused_names(device):
    @cutekit.kernel()
    def count(block, out, flag: Constexpr = True):
        acc, other, total = zeros(), zeros(), Registers(1)
        step, bonus = acc + 5.0, None
        for i in loop(0, 3):
            step = other + 1.0  # The name is reused, and its old value is not.
            acc += step
            other.assign(step)
            if flag:
                bonus = 100.0
            total[0] += bonus if flag else 0.0
            with when(i == 1):
                copy(acc * 2.0, acc)
        copy(acc + total[0], out)

    out = torch.empty(16, 8, device=device)
    count(out, grid=1)
    assert (out == (1 + 2) * 2 + 3 + 300).all()

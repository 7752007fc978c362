import functools

import pytest
import torch
import torch.nn.functional as F
from products import normal
from recorder import Recorder, empty

import cutekit
from cutekit.ops.quantize._gated import quantize_gated
from cutekit.runtime import compile_kernel, use_target

pytestmark = pytest.mark.slow_on("sm100")
FUNCTIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": functools.partial(F.gelu, approximate="tanh")}


@pytest.mark.parametrize(("rows", "dtype"), [(139, torch.bfloat16), (1, torch.float16)], ids=str)
@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.sample(6)
def test_it_gives_what_quantize_gives_for_the_gate_and_its_gradients(device, activation, rows, dtype):
    gate, up, grad = (3 * normal(rows, 136, device=device, dtype=dtype) for _ in range(3))
    wide = [x.double().requires_grad_() for x in (gate, up)]
    hidden = FUNCTIONS[activation](wide[0]) * wide[1]
    wanted = hidden.detach(), *torch.autograd.grad(hidden, wide, grad.double())
    found = *quantize_gated(gate, up, None, activation), *quantize_gated(gate, up, grad.T.contiguous().T, activation)
    expected = [y for x in wanted for y in cutekit.quantize(x.to(dtype), "1x128", transpose="both")]
    for q, scale, right_q, right_scale in zip(found[::2], found[1::2], expected[::2], expected[1::2], strict=True):
        torch.testing.assert_close(scale, right_scale, rtol=2**-7, atol=1e-8)
        assert q.shape == right_q.shape and (q.float() != right_q.float()).float().mean() < 0.01


def test_the_backward_kernel_spills_at_most_eight_registers():
    with use_target(Recorder("sm_90a", slice(3, None))) as target:
        quantize_gated(empty(8, 8), empty(8, 8), empty(8, 8), "silu")
    assert compile_kernel(target.take()[0][0], "sm_90a").stack_bytes <= 32


@pytest.mark.parametrize("up", [empty(8, 16), empty(8, 8, dtype=torch.float16)])
def test_unlike_inputs_are_refused(up):
    with use_target(Recorder("sm_90a")), pytest.raises(ValueError, match="like 16-bit matrices"):
        quantize_gated(empty(8, 8), up, None, "silu")

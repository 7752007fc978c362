"""The lessons in examples/, on shapes that their tiles do not divide, and the code in their manual."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import torch
from products import TOLERANCE, error, normal

EXAMPLES = Path(__file__).parent.parent / "examples"


@functools.cache
def lesson(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


def test_tma_copy(device):
    x = normal(200, 336, device=device)[:, :328]
    assert torch.equal(lesson("tma_copy")(x), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_batched_product(device, dtype):
    a, b = torch.randn(2, 21, 16, 16, dtype=dtype, device=device)
    assert error(lesson("batched_product")(a, b), a.double() @ b.double()) < TOLERANCE[dtype]


def test_chained_products(device):
    x, w1, w2 = (normal(*shape, device=device, dtype=torch.float16) for shape in ((200, 64), (64, 120), (120, 50)))
    hidden = (x.double() @ w1.double()).relu().half()
    assert error(lesson("chained_products")(x, w1, w2), hidden.double() @ w2.double()) < TOLERANCE[torch.float16]


def test_pipelined_gemm(device):
    a, w = normal(300, 136, device=device), normal(261, 136, device=device)
    assert error(lesson("pipelined_gemm")(a, w), a.double() @ w.double().T) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90a", "wgmma.mma_async"), ("sm_100a", "tcgen05.mma")])
def test_pipelined_gemm_uses_each_architectures_tensor_cores(arch, instruction):
    x = torch.empty(64, 64, dtype=torch.bfloat16)
    compiled = lesson("pipelined_gemm").__globals__["multiply"].compile(x, x, x, arch=arch)
    assert instruction in compiled.ptx and "mma.sync" not in compiled.ptx and not compiled.stack_bytes


def test_rmsnorm(device):
    x, weight = normal(3, 2500, device=device), normal(2500, device=device)
    for gain in (weight, None):
        expected = torch.nn.functional.rms_norm(x.double(), (2500,), gain if gain is None else gain.double(), 1e-6)
        assert error(lesson("rmsnorm")(x, gain), expected) < TOLERANCE[torch.bfloat16]


def test_flash_attention(device):
    q, k, v = (normal(1, 300, heads, 128, device=device) for heads in (2, 1, 1))
    exact = (x.double().transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    assert error(lesson("flash_attention")(q, k, v), expected.transpose(1, 2)) < 5e-3


def test_tiled_mma(device):
    a, w = normal(130, 264, device=device), normal(99, 264, device=device)
    assert error(lesson("tiled_mma")(a, w), (a.double() @ w.double().T).relu()) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("name", ["flash_attention", "pipelined_gemm"])
def test_a_lesson_fits_in_110_lines(name):
    assert len((EXAMPLES / f"{name}.py").read_text("utf-8").splitlines()) <= 110


@pytest.mark.sm90
def test_pipelined_gemm_at_full_size():
    a, w = normal(2, 4096, 4096, device="cuda")
    assert error(lesson("pipelined_gemm")(a, w), a.double() @ w.double().T) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("flash_attention", "tiled_mma")))
        for name in sorted(path.stem for path in EXAMPLES.glob("*.py"))
    ],
)
def test_each_lesson_runs_as_a_script(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    label, value = capsys.readouterr().out.split(":")
    assert value.strip() == "True" if label == "equal" else float(value) < 0.5


@pytest.mark.only("sm90")
@pytest.mark.parametrize("page", ["device.md", "quantize.md"])
def test_the_manual_runs(device, page):
    blocks = re.findall(r"```python\n(.*?)```", (EXAMPLES.parent / "docs" / page).read_text("utf-8"), re.DOTALL)
    assert blocks and all("assert" in block for block in blocks)
    exec("\n".join(blocks).replace('"cuda"', repr(device.type)), {})


def test_the_benchmarks_of_the_lessons_need_a_checkout(monkeypatch, tmp_path, capsys):
    from cutekit._bench import GROUPS, lessons

    assert {case.group for case in lessons.cases(False)} == {name for name in GROUPS if GROUPS[name] == "lessons"}
    monkeypatch.setattr(lessons, "EXAMPLES", tmp_path)
    assert not list(lessons.cases(False)) and "root of a checkout" in capsys.readouterr().err

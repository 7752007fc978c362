import contextlib
import logging
import random
import subprocess

import pytest
import torch
import transformers
from typer.testing import CliRunner

import cutekit
from cutekit import runtime
from cutekit._architectures import ARCHITECTURES
from cutekit._kernels.copy.tma import TmaCopy
from cutekit.cli import app
from cutekit.nn import _warmup
from cutekit.runtime._policy import POLICY

KERNELS = [TmaCopy(8, tile, 3, False) for tile in ((256, 8), (32, 64))]


@pytest.fixture(autouse=True)
def policy(monkeypatch):
    monkeypatch.setattr(POLICY, "is_warm", False)
    monkeypatch.setattr(POLICY, "is_allowed", None)


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(_warmup, "compile_all", lambda *_: None)


class Needs(_warmup._Collector):
    """Notes only the kernels that calls would launch."""

    def foresee(self, *_):
        pass


@pytest.mark.parametrize(
    ("arch", "backward", "fp8"),
    [("sm_90a", False, None), ("sm_90a", True, None), ("sm_90a", True, "block")]
    + [
        pytest.param("sm_90a", *case, marks=pytest.mark.slow)
        for case in ((False, "block"), (True, "row"), (True, "tensor"))
    ]
    + [pytest.param("sm_100a", False, fp8, marks=pytest.mark.slow) for fp8 in (None, "block")],
)
def test_no_batch_needs_a_kernel_that_the_warm_up_left_out(no_compiling, arch, backward, fp8):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=128256, **sizes)
        model = cutekit.nn.convert(
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), fp8, verbose=False
        )
    warmed, rng = cutekit.warmup(model, backward=backward, arch=arch), random.Random(0)
    needs = Needs(arch, ARCHITECTURES[arch].sm_count)
    for _ in range(25):
        ids = torch.empty(rng.choice([1, 1, 3, 32]), round(2 ** rng.uniform(0, 12)), dtype=torch.int64, device="meta")
        with runtime.use_target(needs), _warmup._RunForReal(), torch.set_grad_enabled(backward):
            logits = model(ids).logits
            if backward:
                logits.backward(torch.empty_like(logits))
    assert len(needs.kernels) > 15 and not needs.kernels.keys() - set(warmed)


def test_a_list_of_shapes(no_compiling):
    assert 12 <= len(cutekit.warmup([(4096, 4096)], arch="sm_90a")) <= 14
    for shapes, message in (([(16, 4096, 4096)], "m can be anything"), ([4096], "not a layer's shape")):
        with pytest.raises(TypeError, match=message):
            cutekit.warmup(shapes, arch="sm_90a")
    with pytest.raises(ValueError, match="convert on the model first"):
        cutekit.warmup(torch.nn.Linear(8, 8), arch="sm_90a")


def test_the_cache_from_filling_to_clearing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUTEKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUTEKIT_NO_COMPILE", "1")
    fresh = runtime.compile_kernel.__wrapped__
    runtime.compile_kernel.cache_clear()
    assert [runtime.compile_all(KERNELS[:1], "sm_90a", progress=False) for _ in range(2)] == [1, 0]
    (tmp_path / "host.o").write_bytes(fresh(KERNELS[0], "sm_90a").object_code)
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", tmp_path / "host.o"], text=True)
    assert "\tcall" in code and "\tv" not in code, "the host code uses AVX, which another processor may lack"
    with pytest.raises(runtime.CompilationForbidden, match=r"tile=\(32, 64\).*cutekit.warmup"):
        fresh(KERNELS[1], "sm_90a")

    runtime.allow_compilation(True)
    with caplog.at_level(logging.INFO, "cutekit"):
        fresh(KERNELS[1], "sm_90a")
    assert "tile=(32, 64)" in caplog.text
    listed = CliRunner().invoke(app, ["cache", "list"]).output
    assert listed.count("current") == 2 and "2 entries" in listed
    assert "Deleted 2" in CliRunner().invoke(app, ["cache", "clear"]).output
    assert [path.name for path in tmp_path.iterdir()] == ["host.o"]


def test_the_command_reads_a_model_without_its_weights(no_compiling, tmp_path):
    transformers.Qwen3MoeConfig(num_hidden_layers=1, architectures=["Qwen3MoeForCausalLM"]).save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["warmup", str(tmp_path)])
    assert (
        result.exit_code == 0 and "experts, fused as swiglu" in result.output and "kernels for sm_90a" in result.output
    )
    assert "NxK" in CliRunner().invoke(app, ["warmup", "16x4096x4096"]).output


@pytest.mark.parametrize("backward", [pytest.param(True, marks=pytest.mark.slow), False])
def test_no_batch_needs_a_kernel_for_experts_or_a_checkpoint_that_the_warm_up_left_out(no_compiling, backward):
    with torch.device("meta"):
        config = transformers.Qwen3MoeConfig(num_hidden_layers=2, mlp_only_layers=[0], vocab_size=1024)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for layer in model.model.layers[0].modules():
            if isinstance(layer, torch.nn.Linear) and not backward:
                layer.weight_scale_inv = torch.empty([extent // 128 for extent in layer.weight.shape])
                layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn))
    warmed = cutekit.warmup(cutekit.nn.convert(model, verbose=False), backward=backward, arch="sm_90a")
    with runtime.use_target(needs := Needs("sm_90a", 132)), torch.set_grad_enabled(backward):
        for tokens in (1, 3, 40, 333, 1000, 4097):
            with _warmup._RunForReal() if backward else contextlib.nullcontext():  # Eager inference has its own calls.
                logits = model(torch.empty(1, tokens, dtype=torch.int64, device="meta")).logits
                if backward:
                    logits.backward(torch.empty_like(logits))
    assert len(needs.kernels) > 15 and not needs.kernels.keys() - set(warmed)


@pytest.mark.parametrize(("method", "said"), [("fp8", "linear, from FP8 weights"), ("gptq", "quantised with 'gptq'")])
def test_the_command_heeds_how_a_checkpoint_is_quantised(no_compiling, tmp_path, method, said):
    stored = {"quant_method": method, "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    config = transformers.Qwen3Config(
        num_hidden_layers=1, architectures=["Qwen3ForCausalLM"], quantization_config=stored
    )
    config.save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["warmup", str(tmp_path)])
    assert said in result.output and (result.exit_code == 0) == (method == "fp8")

"""Tiny random models of each family, converted, against the stock model in float32."""

import copy

import pytest
import torch
import transformers
from products import error
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import cutekit

pytestmark = pytest.mark.slow_on("sm100")
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 64}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.15, "pad_token_id": 0}
WINDOWED = {"num_hidden_layers": 2, "sliding_window": 4}
FAMILIES = {
    "llama": SIZES | {"num_attention_heads": 2},
    "qwen3": SIZES,
    "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "gemma2": SIZES | WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt2": {"vocab_size": 64, "n_embd": 64, "n_inner": 64, "n_layer": 1, "n_head": 1, "initializer_range": 0.15},
    "gpt_oss": SIZES | WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
PADDED = [[0, 0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0, 0, 0]]


def models(family, device):
    """The converted model, and the stock one with the same weights."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.bfloat16}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).to(device).eval()
    stock = copy.deepcopy(model).float()
    return cutekit.nn.convert(model, verbose=False), stock


def tokens(device, rows=2):
    return torch.randint(1, 64, (rows, 10), device=device)


@pytest.mark.parametrize("family", [pytest.param(x, marks=[pytest.mark.slow] * (x == "gpt_oss")) for x in FAMILIES])
def test_a_batch_padded_on_the_left_and_on_the_right(device, family):
    (model, stock), ids, mask = models(family, device), tokens(device), torch.tensor(PADDED, device=device)
    report = cutekit.nn.report(model)
    assert not report.left and "attention" in report.converted.values()
    assert list(model.state_dict()) == list(stock.state_dict())
    with torch.no_grad():
        ours, exact = (x(ids, attention_mask=mask).logits[mask.bool()] for x in (model, stock))
    assert error(ours, exact.double()) < 3e-2


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_with_a_cache(device, family, cache):
    (model, stock), ids = models(family, device), tokens(device)[:, :5]
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5], device=device)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(
        ids, attention_mask=mask, cache_implementation=cache, disable_compile=True, eos_token_id=None, **options
    )
    mask = torch.nn.functional.pad(mask, (0, 3), value=1)
    with torch.no_grad():
        exact = stock(ours.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert error(torch.stack(ours.logits, 1), exact[:, 4:-1].double()) < 3e-2


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_sequences(device, compiled):
    (model, stock), ids = models("llama", device), tokens(device)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0, 1], [*range(10)]], device=device)
    torch.compiler.reset()
    model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with torch.no_grad():
        ours, exact = (x(ids, position_ids=positions, use_cache=False).logits for x in (model, stock))
    assert error(ours, exact.double()) < 3e-2


@pytest.mark.only("sm90")
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_gradients_with_activation_checkpointing(device, family):
    (model, stock), ids, mask = models(family, device), tokens(device), torch.tensor(PADDED, device=device)
    labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    model.train().gradient_checkpointing_enable()
    for x in (model, stock):
        x(ids, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
    for (name, ours), exact in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert error(ours.grad, exact.grad.double()) < 6e-2, name


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.tensor([[1, 1, 0, 0, 1, 1, 1, 1, 1, 1]]), "padding between tokens"),
        (torch.ones(1, 1, 10, 10), "four dim"),
    ],
)
def test_a_mask_that_lengths_cannot_express_is_refused(device, mask, message):
    with torch.no_grad(), pytest.raises(NotImplementedError, match=message):
        models("llama", device)[0](tokens(device, 1), attention_mask=mask.to(device))


@pytest.mark.slow
def test_a_checkpoint_with_fp8_experts(device):
    sizes = FAMILIES["qwen3_moe"] | {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 128}
    config = transformers.AutoConfig.for_model("qwen3_moe", **sizes | {"initializer_range": 0.05})
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    model, state = copy.deepcopy(stock), stock.state_dict()
    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    with torch.no_grad():
        for name in (name for name, x in model.state_dict().items() if x.element_size() == 1):
            state[name], state[f"{name}_scale_inv"] = cutekit.quantize(state[name], "128x128")
        model.load_state_dict(state, assign=True)
        report, ids = cutekit.nn.report(cutekit.nn.convert(model, verbose=False)), tokens(device)
        assert not report.left and "experts, fused as swiglu" in report.converted.values()
        assert 1e-2 < error(model(ids).logits, stock.float()(ids).logits.double()) < 9e-2


def test_dropout_is_refused(device):
    with pytest.raises(NotImplementedError, match="attn_pdrop"):
        models("gpt2", device)[0].train()(tokens(device))


def test_on_blackwell_attention_is_converted_only_for_inference():
    config = transformers.AutoConfig.for_model("llama", **FAMILIES["llama"])
    with cutekit.sim.emulate("sm_100a") as gpu, torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
        stock, ids = copy.deepcopy(model).float(), tokens("cuda")
        cutekit.nn.convert(model, verbose=False)
        assert "no backward pass on Blackwell" in cutekit.nn.report(model).left["model.layers.0.self_attn"]
        assert not cutekit.nn.report(cutekit.nn.convert(model.eval(), verbose=False)).left
        assert error(model(ids).logits, stock(ids).logits.double()) < 3e-2
    assert any("attention_sm100" in launch.name for launch in gpu.launches)


def test_the_name_works_without_convert():
    assert cutekit.nn
    config = transformers.AutoConfig.for_model("qwen3_moe", **FAMILIES["qwen3_moe"])
    names = {"attn_implementation": "cutekit", "experts_implementation": "cutekit"}
    report = cutekit.nn.report(transformers.AutoModelForCausalLM.from_config(config, **names))
    assert sorted(report.converted.values()) == ["attention", "experts, fused as swiglu"]


def test_a_float32_model_keeps_its_attention_and_says_why():
    config = transformers.AutoConfig.for_model("llama", **FAMILIES["llama"])
    model = cutekit.nn.convert(transformers.AutoModelForCausalLM.from_config(config), verbose=False)
    assert "16 bits" in cutekit.nn.report(model).left["model.layers.0.self_attn"]


@pytest.mark.slow
@pytest.mark.only("sm90")
@pytest.mark.timeout(3600)
def test_a_pretrained_model_is_as_near_to_float32_as_the_stock_one(device):
    """This downloads the model."""
    name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["The capital of France is", "One, two, three, four, five,"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    with torch.no_grad():
        exact, stock, ours = (
            x(**batch).logits[batch.attention_mask.bool()].double()
            for x in (copy.deepcopy(model).float(), copy.deepcopy(model), cutekit.nn.convert(model))
        )
    print(f"Against float32: cutekit {error(ours, exact):.2e}, stock bfloat16 {error(stock, exact):.2e}")
    assert not batch.attention_mask.all() and error(ours, exact) < 1.5 * error(stock, exact)

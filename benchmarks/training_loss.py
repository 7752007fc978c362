"""Trains a small Llama for 200 steps, stock and converted, on the bytes of Python's own library. Needs a GPU."""

import copy
import json
import os
import statistics
from pathlib import Path

import torch
import transformers

import cutekit

STEPS, BATCH, LENGTH = 200, 8, 256
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_key_value_heads": 2}


def train(model: torch.nn.Module, batches: torch.Tensor) -> list[float]:
    """The mean loss of each 50 steps. The weights are float32, and autocast multiplies in bfloat16."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-4), []
    for ids in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    return [round(statistics.mean(part.tolist()), 3) for part in torch.stack(losses).split(50)]


if __name__ == "__main__":
    torch.manual_seed(0)
    text = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH, LENGTH)
    batches = rows[torch.randperm(len(rows))[: STEPS * BATCH]].view(STEPS, BATCH, LENGTH).long().cuda()
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **SIZES)).cuda()
    print(json.dumps({"stock": train(copy.deepcopy(stock), batches)}), flush=True)
    for fp8 in (None, "block", "row", "tensor"):
        model = cutekit.nn.convert(copy.deepcopy(stock), fp8, verbose=False)
        model.set_attn_implementation("cutekit")
        print(json.dumps({fp8 or "bfloat16": train(model, batches)}), flush=True)

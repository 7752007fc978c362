"""A converted model under DDP and FSDP2, in two processes that each simulate a GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from products import error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import cutekit
from cutekit import sim


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(64, 64, bias=False) for _ in range(3))

    def forward(self, x):
        return self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


def step(rank, store, wrapper):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    stock, x = torch.nn.Sequential(Mlp(), Mlp()).bfloat16(), 4 * torch.randn(2, 24, 64).bfloat16()
    model = converted = cutekit.nn.convert(copy.deepcopy(stock), verbose=False)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:  # One MLP is sharded whole, and the other layer by layer.
        for module in (model[0], *model[1].children(), model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    with sim.device() as gpu:
        model(x[rank]).float().square().sum().backward()
    stock.double()(x.double()).square().sum().div(2).backward()
    assert len(gpu.launches) >= 12
    for ours, exact in zip(converted.parameters(), stock.parameters(), strict=True):
        assert error(ours.grad.full_tensor() if wrapper == "fsdp2" else ours.grad, exact.grad) < 3e-2
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_gradients_are_averaged_over_the_ranks(tmp_path, monkeypatch, wrapper):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(step, (tmp_path / "store", wrapper), nprocs=2, start_method="fork")

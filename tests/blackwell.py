"""What the tests of Blackwell's GEMMs share."""

import contextlib
import dataclasses
import re

from cutekit import sim
from cutekit.runtime import compile_kernel, target_for

PAIR = {"cluster": (2, 1), "pair": True}


def name(config):
    (rows, columns), cluster = config.tile, "x".join(map(str, config.cluster))
    split = f"-{config.splits}-in-{config.reduce_in}" * (config.splits > 1)
    return f"{rows}x{columns}-{cluster}{'-pair' * config.pair}{'-clc' * config.clc}{'-swap' * config.swap}{split}"


def one_cluster(device, config, seed=0):
    """In the simulator, a GPU so small that one cluster takes every tile. A card is left as it is."""
    if device.type == "cuda":
        return contextlib.nullcontext()
    return sim.device("sm_100a", seed=seed, sm_count=config.cluster[0] * config.cluster[1])


def compiled(device, config):
    """The kernel that this device loaded last for the config, and its artifact."""
    wanted = dataclasses.replace(config, swap=False)
    *_, kernel = (kernel for kernel in target_for(device)._functions if getattr(kernel, "config", None) == wanted)
    return kernel, compile_kernel(kernel, "sm_100a")


def assert_fits(device, config):
    kernel, artifact = compiled(device, config)
    assert artifact.stack_bytes == 0
    assert artifact.registers * kernel.threads <= 65536
    if shares := sorted(map(int, re.findall(r"setmaxnreg\S+\s+(\d+);", artifact.ptx))):  # More would wait for ever.
        assert shares[0] + 2 * shares[1] <= 3 * artifact.registers
    assert kernel.shared_bytes <= 227 * 1024
    (columns,) = map(int, re.findall(r"tcgen05\.alloc\S*\s+\[\S+\], (\d+);", artifact.ptx))
    # Each CTA also takes 1 KiB of an SM's 228. All that fit there must find room in tensor memory.
    assert 0 < columns * (228 * 1024 // (kernel.shared_bytes + 1024)) <= 512

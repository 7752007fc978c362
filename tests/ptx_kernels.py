"""Small PTX kernels for the simulator's tests, and a way to run the same text on a real card."""

import ctypes

import numpy as np
import torch

from cutekit.runtime import target_for
from cutekit.sim import _tensormap

SHARED_BYTES = 49152


def kernel(body, arch="sm_90a", cluster=1, maps=()):
    """A kernel of two tensors, at `%in` and `%out`, then tensor maps, each at the register of its name.

    `%t` is the thread, `%warp` its warp, `%cta` its CTA, and `%s` the start of shared memory. `%r`, `%h`, `%d` and
    `%p` are numbered registers of 32, 16, 64 and 1 bits.
    """
    return f"""
.version 8.7
.target {arch}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry test(.param .u64 in, .param .u64 out{"".join(f", .param .align 64 .b8 {m}[128]" for m in maps)})
{f".reqnctapercluster {cluster}, 1, 1" if cluster > 1 else ""}
{{
.reg .b32 %r<160>, %t, %warp, %cta, %s; .reg .b16 %h<16>; .reg .b64 %d<32>, %in, %out; .reg .pred %p<16>;
ld.param.u64 %in, [in]; ld.param.u64 %out, [out];
mov.u32 %t, %tid.x; shr.u32 %warp, %t, 5; mov.u32 %cta, %ctaid.x; mov.u32 %s, smem;
{"".join(f".reg .b64 %{m}; mov.b64 %{m}, {m}; cvta.param.u64 %{m}, %{m};" for m in maps)}
{body}
ret;
}}"""


def when(condition, body):
    """`body` in the threads where a condition such as `eq %t, 0` holds."""
    comparison, operands = condition.split(" ", 1)
    label = f"SKIP{body.count('SKIP')}"
    return f"{{ .reg .pred %skip; setp.{comparison}.u32 %skip, {operands}; @!%skip bra {label};\n{body}\n{label}: }}\n"


def wait(barrier, parity):
    return f"""{{ .reg .pred %done; WAIT:
mbarrier.try_wait.parity.shared.b64 %done, [{barrier}], {parity}; @!%done bra WAIT; }}\n"""


def registers(first, count, prefix="%r"):
    return "{" + ", ".join(f"{prefix}{first + k}" for k in range(count)) + "}"


def run(device, ptx, source, out, *maps, grid=1, block=32):
    """Runs a `kernel` on `device`, which is a card or, inside `sim.device`, the CPU. Returns what became of `out`.

    Each of `maps` is a `TensorMap` and the index, 0 or 1, of the tensor that it describes.
    """
    tensors = [torch.as_tensor(x).to(device, copy=True) for x in (source, out)]
    maps = [(descriptor, tensors[index]) for descriptor, index in maps]
    if device.type == "cpu":
        target_for(device).run_ptx(ptx, *tensors, *maps, grid=grid, block=block, shared_bytes=SHARED_BYTES)
    else:
        values = [np.uint64(t.data_ptr()).tobytes() for t in tensors]
        _launch(ptx, values + [_tensormap.encode(d, t.data_ptr(), "sm_90a") for d, t in maps], grid, block)
    return tensors[1].cpu()


def _launch(ptx, values, grid, block):
    from cuda.bindings import driver

    def checked(status, *results):
        assert status == driver.CUresult.CUDA_SUCCESS, status
        return results[0] if results else None

    torch.cuda.synchronize()
    module = checked(*driver.cuModuleLoadData(ptx.encode() + b"\0"))
    function = checked(*driver.cuModuleGetFunction(module, b"test"))
    buffers = [ctypes.create_string_buffer(value) for value in values]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, buffers))
    checked(*driver.cuLaunchKernel(function, grid, 1, 1, block, 1, 1, SHARED_BYTES, 0, ctypes.addressof(pointers), 0))
    torch.cuda.synchronize()


def accesses_kernel(accesses):
    """A kernel that makes one access after another, each between two barriers, with its two tensors.

    Each has an `op`, its `access_bytes`, and `addresses` with None for a lane that takes no part.
    """
    body = "mad.wide.u32 %d0, %t, 4, %in; mov.b32 %r9, 0;"
    for k, access in enumerate(accesses):
        op, size = access["op"], access["access_bytes"]
        matrices = sum(at is not None for at in access["addresses"]) // 8
        count = matrices if "matrix" in op else max(1, size // 4)
        values, kind = registers(4, count), f"v{count}.b32" if count > 1 else f"u{8 * min(size, 4)}"
        text = {
            "load": f"@%p0 ld.volatile.shared.{kind} {values}, [%r1];",
            "store": f"@%p0 st.volatile.shared.{kind} [%r1], {values};",
            "atomic": "@%p0 atom.shared.add.u32 %r4, [%r1], %r4;",
            "global load": f"@%p0 ld.volatile.global.{kind} {values}, [%d1];",
            "global store": f"@%p0 st.global.{kind} [%d1], {values};",
            "ldmatrix": f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {values}, [%r1];",
            "stmatrix": f"stmatrix.sync.aligned.m8n8.x{count}.shared.b16 [%r1], {values};",
        }.get(
            op, f"mad.wide.u32 %d1, %t, {size}, %out; @%p0 {op}.shared.global [%r1], [%d1], {size}; cp.async.wait_all;"
        )
        body += f"""ld.volatile.global.b32 %r0, [%d0+{128 * k}]; setp.ge.s32 %p0, %r0, 0; max.s32 %r0, %r0, 0;
add.u32 %r1, %r0, %s; mad.wide.u32 %d1, %r0, 1, %out; bar.sync 0;
{text}
bar.sync 0; {"".join(f"xor.b32 %r9, %r9, %r{4 + j};" for j in range(4))}\n"""
    start = "".join(f"mov.b32 %r{4 + j}, %t;" for j in range(4))
    table = [[-1 if at is None else at for at in access["addresses"]] for access in accesses]
    return kernel(f"{start} {body} st.global.b32 [%out], %r9;"), torch.tensor(table).int(), torch.zeros(2048).int()

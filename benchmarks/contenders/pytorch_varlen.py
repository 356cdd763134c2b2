"""An encoder as experts write it by hand in PyTorch: flat rows and FlashAttention."""

from typing import Any

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn

from benchmarks.contenders import pytorch
from benchmarks.workloads import Runner, Workload, mask_of


def encoder(workload: Workload, train: bool) -> Runner:
    module, direction = pytorch.build_module(workload), pytorch.tensor(workload.direction)

    def apply(batch: Any) -> Any:
        x, offsets, longest = batch
        for layer in module.layers:
            attention = layer.self_attn
            heads = torch.nn.functional.linear(x, attention.in_proj_weight, attention.in_proj_bias)
            heads = heads.unflatten(1, (3, workload.heads, attention.head_dim)).unbind(1)
            attended = varlen_attn(*heads, offsets, offsets, longest, longest)
            x = layer.norm1(x + attention.out_proj(attended.flatten(1)))
            x = layer.norm2(x + layer.linear2(layer.linear1(x).relu()))
        return x

    batches = [
        (
            pytorch.tensor(x[mask_of(lengths)]).to(getattr(torch, workload.dtype)),
            pytorch.tensor(np.cumsum([0, *lengths], dtype=np.int32)),
            int(lengths.max()),
        )
        for x, lengths in workload.batches()
    ]
    runner = pytorch.runner(
        workload, train, module, apply, lambda y, _: (y * direction).sum(), batches
    )
    return runner if train else runner._replace(digest=lambda y: y.float().cpu().numpy())

"""The transformer of `stream_models` in PyTorch, as a peer."""

from collections.abc import Callable
from typing import Any

import torch
from stream_models import HEAD_COUNT, MAX_LENGTH, VOCABULARY, WIDTH
from torch import nn
from torch.nn import functional


def make_train_step(is_compiled: bool) -> Callable[[Any], float]:
    embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
    positions = nn.Embedding(MAX_LENGTH, WIDTH)
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    blocks = [
        nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), *(nn.Linear(*s) for s in shapes)])
        for _ in range(2)
    ]

    def compute_loss(tokens: Any) -> Any:
        x = embed(tokens[:, :-1]) + positions.weight[: tokens.shape[1] - 1]
        for first_norm, second_norm, qkv, merge, up, down in blocks:
            q, k, v = qkv(first_norm(x)).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
            heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + merge(heads.transpose(1, 2).flatten(2))
            x = x + down(functional.gelu(up(second_norm(x)), approximate="tanh"))
        return functional.cross_entropy(head(x).flatten(0, 1), tokens[:, 1:].flatten())

    optimizer = torch.optim.Adam(nn.ModuleList([embed, positions, head, *blocks]).parameters())
    # JAX's persistent cache is off too.
    torch.compiler.config.force_disable_caches = True
    loss_fn = torch.compile(compute_loss, dynamic=True) if is_compiled else compute_loss

    def train_step(tokens: Any) -> float:
        optimizer.zero_grad()
        (loss := loss_fn(torch.from_numpy(tokens).long())).backward()
        optimizer.step()
        return float(loss.detach())

    return train_step

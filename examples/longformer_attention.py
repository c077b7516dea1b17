"""Trains one layer of Longformer attention: a sliding window, and a few tokens that see all.

    python examples/longformer_attention.py [MASK_FILE]

The task is to recall the first token, which most tokens reach only because it is global.
"""

import sys

import torch
import torch.nn.functional as F

import sparsetir as st
from sparsetir import io, ops

EMBED, HEADS, BATCH, STEPS = 64, 2, 2, 20


def dense_attention(layer, x):
    """The same layer, with a score for every pair of tokens."""
    projections = (layer.q_proj, layer.k_proj, layer.v_proj)
    q, k, v = (project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for project in projections)
    counts = torch.tensor(layer.mask.astype("float32").toarray(), device=x.device)
    mixed = F.scaled_dot_product_attention(q, k, v, counts.log())
    return layer.out_proj(mixed.transpose(1, 2).flatten(2))


def main(rows=2048, path=None):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mask = io.load_matrix(path) if path else ops.masks.longformer(rows, rows // 16, [0, 1])
    layer = st.torch.nn.SparseMultiheadAttention(EMBED, HEADS, mask=mask).to(device)
    x = torch.randn(BATCH, mask.shape[0], EMBED, device=device)
    wanted = x[:, :1].expand_as(x)

    sparse, dense = (
        torch.autograd.grad(F.mse_loss(y, wanted), layer.parameters())
        for y in (layer(x), dense_attention(layer, x))
    )
    torch.testing.assert_close(sparse, dense)
    print(f"{mask.shape[0]} tokens, {mask.nnz} entries: the gradient matches dense torch")

    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss = F.mse_loss(layer(x), wanted)
        loss.backward()
        optimizer.step()
        if step == 1 or step % 5 == 0:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main(path=sys.argv[1] if len(sys.argv) > 1 else None)

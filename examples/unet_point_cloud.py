"""Trains a sparse U-Net to tell the ground of a scan from what stands on it.

python examples/unet_point_cloud.py [scan.bin | scan.ply | scan.npy] [voxel size]
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F

import sparsetir as st
from sparsetir.torch import nn

WIDTH = 16


def block(conv):
    return nn.SparseSequential(conv, torch.nn.BatchNorm1d(WIDTH), torch.nn.ReLU())


class UNet(nn.SparseModule):
    def __init__(self, depth):
        super().__init__()
        self.before = block(nn.SubMConv3d(WIDTH, WIDTH, 3, bias=False))
        self.below = nn.SparseSequential(
            block(nn.SparseConv3d(WIDTH, WIDTH, 2, 2, 1, bias=False, indice_key=f"down{depth}")),
            UNet(depth - 1) if depth > 1 else block(nn.SubMConv3d(WIDTH, WIDTH, 3, bias=False)),
            block(nn.SparseInverseConv3d(WIDTH, WIDTH, 2, f"down{depth}", bias=False)),
        )

    def forward(self, x):
        x = self.before(x)
        return x + self.below(x)


def street(count):
    """Half of the points lie on the ground, and half on two walls."""
    points = np.random.default_rng(0).random((count, 3)) * np.sqrt(count) / 16
    points[::2, 2] = 0
    points[1::2, 0] = points[1::2, 0].max() * (np.arange(count // 2) % 2)
    return points


def main(rows=20_000, path=None, size=0.2):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    points = street(rows) if path is None else st.io.load_points(path)
    coords, shape, _ = st.io.voxelize(points, size)
    indices = torch.tensor(coords, device=device)
    # The network sees no heights, so it has to go by the shapes around each voxel.
    labels = (indices[:, 3] > np.quantile(coords[:, 3], 0.25)).long()
    x = nn.SparseConvTensor(torch.ones(len(coords), WIDTH, device=device), indices, shape, 1)

    model = nn.SparseSequential(UNet(depth=2), torch.nn.Linear(WIDTH, 2)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(31):
        optimizer.zero_grad()
        scores = model(x).features
        loss = F.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            right = (scores.argmax(1) == labels).float().mean()
            print(f"step {step}: loss {loss.item():.3f}, {right:.1%} of {len(coords)} voxels right")

    # A crop around the first voxel is small enough to hold densely.
    corner = (indices[0, 1:] - 8).clamp(min=0)
    moved = indices - F.pad(corner, (1, 0))
    inside = ((moved >= 0) & (moved < 16)).all(1)
    crop = nn.SparseConvTensor(x.features[inside], moved[inside], (16, 16, 16), 1)
    conv = model[0].before[0]
    dense = F.conv3d(crop.dense().double(), conv.weight.movedim(-1, 1).double(), padding=1)
    expected = dense.movedim(1, -1)[tuple(crop.indices.long().T)].float()
    torch.testing.assert_close(conv(crop).features, expected, rtol=1e-4, atol=1e-4)
    print("the first layer matches torch's dense convolution")


if __name__ == "__main__":
    main(
        path=sys.argv[1] if sys.argv[1:] else None, size=float(sys.argv[2]) if sys.argv[2:] else 0.2
    )

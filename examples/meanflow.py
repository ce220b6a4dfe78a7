"""Trains a tiny MeanFlow model, which turns noise into a sample in one step.

The model u(z, r, t) is the mean velocity of a flow between the times r and t. Its target holds its
own derivative along that flow, which is a JVP through the whole transformer.

    python examples/meanflow.py [--math]
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import trueattn.torch

POINTS, WIDTH, HEADS, BATCH = 16, 32, 2, 64

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def math_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.MATH):
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def circles(count: int) -> Tensor:
    """Points on a circle of any radius. Only attention lets them agree on it."""
    angles = 2 * math.pi * torch.rand(count, POINTS)
    return torch.stack([angles.cos(), angles.sin()], -1) * (0.5 + 1.5 * torch.rand(count, 1, 1))


def roughness(clouds: Tensor) -> float:
    """How much the points of one cloud disagree on its radius."""
    return float(clouds.norm(dim=-1).std(-1).mean())


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + self.mix(self.attention(q, k, v).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class MeanVelocity(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, WIDTH), Block(attention), Block(attention), nn.Linear(WIDTH, 2)
        )

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([z, torch.cat([t, t - r], -1).expand_as(z)], -1))  # type: ignore[no-any-return]


def loss_of(model: MeanVelocity, x: Tensor) -> Tensor:
    r, t = torch.rand(2, len(x), 1, 1).sort(0).values
    r = torch.where(torch.rand_like(r) < 0.5, t, r)
    velocity = torch.randn_like(x) - x
    u, du_dt, *_ = torch.func.jvp(
        model, (x + t * velocity, r, t.clone()), (velocity, torch.zeros_like(r), torch.ones_like(t))
    )
    return nn.functional.mse_loss(u, (velocity - (t - r) * du_dt).detach())


def train(attention: Attention, steps: int) -> tuple[MeanVelocity, list[float]]:
    torch.manual_seed(0)
    model, losses = MeanVelocity(attention), []
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        loss = loss_of(model, circles(BATCH))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return model, losses


@torch.no_grad()
def sample(model: MeanVelocity, noise: Tensor) -> Tensor:
    one = noise.new_ones(len(noise), 1, 1)
    return noise - model(noise, 0 * one, one)  # type: ignore[no-any-return]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--math", action="store_true", help="use PyTorch's math attention")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    model, losses = train(math_attention if args.math else trueattn.torch.attention, args.steps)
    noise, last = torch.randn(256, POINTS, 2), losses[-50:]
    print(f"loss: {losses[0]:.3f} at first, {sum(last) / len(last):.3f} at last")
    before, after = roughness(noise), roughness(sample(model, noise))
    print(f"spread of a cloud's radii: {before:.3f} in noise, {after:.3f} after one step")


if __name__ == "__main__":
    main()

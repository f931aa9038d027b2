"""Transformer blocks as people write them in torch. Nothing here knows of npuc."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, KV_HEADS, HEAD = 64, 4, 2, 16


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.Sequential(
            nn.Linear(WIDTH, 96), nn.GELU(), nn.Dropout(0.1), nn.Linear(96, WIDTH)
        )

    def forward(self, x):
        return x + self.layers(self.norm(x))


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.up, self.down = nn.Linear(WIDTH, 2 * 96), nn.Linear(96, WIDTH, bias=False)

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, dim=-1)
        out = self.down(F.silu(gate) * up)
        out += x
        return out


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.out = nn.Linear(WIDTH, HEADS * HEAD), nn.Linear(HEADS * HEAD, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, KV_HEADS * HEAD), nn.Linear(WIDTH, KV_HEADS * HEAD)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (
            project(x).view(batch, length, -1, HEAD).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = self.attend(q, k, v).transpose(1, 2).contiguous().view(batch, length, -1)
        return x + self.out(mixed)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class RotaryAttention(Attention):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(32), 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD))
        self.register_buffer("cos", angles.cos().repeat(1, 2))
        self.register_buffer("sin", angles.sin().repeat(1, 2))

    def rotate(self, x):
        turned = torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), dim=-1)
        return x * self.cos[: x.shape[2]] + turned * self.sin[: x.shape[2]]

    def attend(self, q, k, v):
        q, k, v = self.rotate(q), repeat_kv(self.rotate(k)), repeat_kv(v)
        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(HEAD)
        future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, float("-inf"))
        return F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype) @ v


def repeat_kv(x):
    batch, heads, length, size = x.shape
    x = x[:, :, None, :, :].expand(batch, heads, HEADS // KV_HEADS, length, size)
    return x.reshape(batch, HEADS, length, size)

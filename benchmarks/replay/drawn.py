"""Random programs, drawn once and kept as text so that every commit meets the same ones."""

import torch
import torch.nn.functional as F
from torch.nn import Buffer

from benchmarks.replay.case import bf16, case, f16, f32, flags, rows


@case(
    f16(12, 2, 64, 1, 8),
    f16(8, 1),
    Buffer(f16(1, 192)),
    Buffer(f16(1, 1, 8)),
    cores=7,
    lx_bytes=4096,
    lx_planning=False,
)
def drawn_00(x0, x1, x2, x3):
    v0 = x0[:, :, 32:64:2, :, :].copy_(x1.transpose(0, 1).clone())
    v1 = v0.amin([1], False)
    v2 = x1 @ x2
    v3 = v0[1:11:2, 1:2:3, 0:2:64, :, :].copy_(x3.clone())
    v4 = v2.reshape([8, 192, 1])
    return v1, v3, v4


@case(bf16(3, 2, 256, 2, 2, 2, 2), rows(70), Buffer(bf16(3, 512, 6, 2)), cores=1, lx_planning=False)
def drawn_01(x0, x1, x2):
    v0 = x0 + x0
    v1 = v0.reshape([3, 2, 512, 2, 2, 2])
    v2 = v1.reshape([3, 2, 512, 4, 2])
    v3 = v2.amin([1], False)
    v4 = torch.cat([x2, v3], 2)
    return v0, v4


@case(bf16(8, 2, 16, 12), rows(40), cores=1, lx_bytes=65536, planner="baseline")
def drawn_02(x0, x1):
    v0 = x0.clamp(-3, 5)
    v1 = F.layer_norm(v0, (12,), eps=1.0)
    v2 = torch.cat([v1, v1, x0], 2)
    v3 = v2[2:4:2, :, :, 11:12:2]
    return v0, v2, v3


@case(f32(509, 16, 1), Buffer(f32(1, 32, 1)), cores=7, planner="baseline")
def drawn_03(x0, x1):
    v0 = x0.mean([2, 1], False)
    v0[:]
    v2 = F.conv1d(x0, x1.transpose(1, 0), None, 3, [0], 2, 16)
    v3 = v2.amin([2, 0], False)
    return v0, v3


@case(f16(6, 31, 37), f16(37, 31), cores=3, lx_bytes=4096, planner="baseline")
def drawn_04(x0, x1):
    v0 = x1 @ x0
    v1 = v0.mean([2], True)
    return v1.reshape([6, 37, 1])


@case(
    f16(4, 96, 2, 2, 2, 4, 2),
    Buffer(f16(7, 96, 2, 2, 16)),
    f16(4, 96, 2, 2, 16),
    Buffer(f16(67, 1, 16)),
    cores=12,
    lx_bytes=1024,
)
def drawn_05(x0, x1, x2, x3):
    v0 = x0.reshape([4, 96, 2, 2, 16])
    v1 = v0.softmax(0)
    v2 = x2 + 1
    v3 = torch.maximum(x3.narrow(0, 64, 1), v2)
    return v1, v3


@case(bf16(1024, 3), flags(1, 1), cores=5, planner="baseline")
def drawn_06(x0, x1):
    v0 = x0.mean([1, 0], True)
    v1 = v0.to(torch.bfloat16, copy=True)
    v2 = torch.where(x1.transpose(1, 0), v1, x1)
    v3 = F.max_pool1d(v1, [1], 3, [0])
    return v2, v3


@case(f32(100, 12, 6), lx_bytes=4096, planner="baseline")
def drawn_07(x0):
    v0 = x0.softmax(0)
    v1 = x0.reshape([100, 12, 6])
    v2 = v1.sum([2, 0], True)
    v3 = x0[:, :, :]
    return v0, v2, v3


@case(f32(1, 256, 4, 2), rows(21), cores=12, numerics="dl16")
def drawn_08(x0, x1):
    v0 = x0.bool().any(1)
    v1 = v0.index_select(1, x1)
    v2 = v1.tril(0)
    return v1, v2


@case(bf16(256, 16), bf16(5, 16), cores=5, numerics="dl16")
def drawn_09(x0, x1):
    v0 = x0.permute([1, 0])
    v1 = x1 @ v0
    return torch.maximum(v1, v1)


@case(bf16(64, 37), cores=12, lx_bytes=1024, lx_planning=False)
def drawn_10(x0):
    v0 = x0.reshape([64, 37, 1, 1])
    v1 = x0.softmax(-1)
    v2 = v1.reshape([2368])
    return v0, v2


@case(f16(31, 16, 8), cores=3, lx_bytes=1024, span_bytes=262144)
def drawn_11(x0):
    v0 = x0.argmax(-1)
    v1 = x0[:, 8:16:3, 4:5:3]
    v2 = v1.to(torch.float32, copy=True)
    return v0, v2


@case(bf16(8, 5, 63), flags(8, 5, 63), bf16(21, 1), cores=1, lx_planning=False, numerics="dl16")
def drawn_12(x0, x1, x2):
    v0 = torch.where(x1, x0, x0)
    v1 = F.max_pool1d(x0, [3], 3, [0])
    v2 = v1[1:4:1, :, :].copy_(x2.transpose(1, 0).clone())
    return v0, v2


@case(f32(96), lx_bytes=1024)
def drawn_13(x0):
    v0 = x0.reshape([6, 16])
    v1 = v0.relu()
    v2 = v1.relu()
    return v2.permute([0, 1])


@case(f32(63, 5, 65), f32(63, 33, 2), f32(63, 33, 2, 3), cores=4, lx_planning=False)
def drawn_14(x0, x1, x2):
    v0 = F.max_pool2d(x0, [2, 1], 3, [1, 0])
    v1 = x1 @ v0
    v2 = x1.unsqueeze(3).expand([63, 33, 2, 3])
    v3 = torch.maximum(v2, x2)
    return v1, v3


@case(f32(3, 6, 4, 8, 1, 5, 8), rows(5), f32(3, 5, 4, 8, 1, 5, 8), cores=31, lx_bytes=65536)
def drawn_15(x0, x1, x2):
    v0 = F.gelu(x0)
    v1 = v0.softmax(5)
    v2 = v1.index_copy_(1, x1, x2.clone())
    return v0, v2


@case(f32(1, 63, 32, 2, 6), Buffer(f32(1008, 1, 2, 6)), cores=7, lx_bytes=4096, span_bytes=16384)
def drawn_16(x0, x1):
    v0 = x0.flip(3)
    v1 = v0.reshape([1, 4, 1008, 6])
    v2 = F.layer_norm(v1, (6,), eps=1.0)
    v3 = v2 + v2
    v4 = v3.permute([2, 1, 0, 3])
    return v1, v2, v4


@case(f32(96, 64, 3), Buffer(f16(1, 96, 34, 1)), cores=7, planner="baseline")
def drawn_17(x0, x1):
    v0 = x0.to(torch.float16, copy=True)
    v1 = v0[:, 32:63:1, 1:2:1]
    v2 = F.conv2d(v1, x1.narrow(2, 32, 2), None, 2, [1, 0], 1, 1)
    v3 = v2.reshape([1, 1, 1, 16, 1])
    return v3.tanh()


@case(
    f16(1, 96, 6, 2, 1, 2, 5),
    f16(1, 96, 6, 2, 1, 4, 5),
    Buffer(f16(1, 32, 6, 2, 1, 1, 1)),
    f16(1, 1, 1),
    cores=31,
    lx_bytes=65536,
    span_bytes=16384,
)
def drawn_18(x0, x1, x2, x3):
    v0 = torch.cat([x0, x0, x1], 5)
    v1 = v0[:, 0:96:3, :, :, :, 5:8:64, 2:5:3].add_(x2.clone())
    return v1[:, 1:31:1, :, :, :, :, :].copy_(x3.transpose(1, 2).clone())


@case(
    f16(1, 5, 64, 1, 5, 4, 4),
    f16(1, 5, 64, 1, 5, 4, 4),
    cores=12,
    lx_bytes=4096,
    span_bytes=65536,
    lx_planning=False,
)
def drawn_19(x0, x1):
    v0 = x0 + x1
    v1 = v0.relu()
    return v1.reshape([25600])


@case(f16(128, 5, 5, 2), f16(128, 1, 3, 5), Buffer(f16(5, 3)), cores=2)
def drawn_20(x0, x1, x2):
    v0 = x0.to(torch.float16, copy=True)
    v1 = v0.reshape([128, 5, 5, 1, 1, 2])
    v2 = x1 @ v0
    v3 = x2 @ v2
    v4 = v3[:, :, :, 1:2:64]
    return v1, v3, v4


@case(
    f32(2, 256, 2, 1, 3, 6, 1),
    rows(4),
    f32(2, 256, 2, 1, 3, 4, 1),
    f32(1, 1, 3, 1, 2, 1),
    cores=2,
    lx_bytes=65536,
    planner="baseline",
)
def drawn_21(x0, x1, x2, x3):
    v0 = x0.index_copy_(5, x1, x2.clone())
    v1 = v0[1:2:1, 255:256:64, 0:1:1, :, :, 3:5:1, :].add_(x3.transpose(3, 2).clone())
    v2 = x2.bool().any(6)
    return v1, v2


@case(f16(33, 2), cores=2, lx_planning=False)
def drawn_22(x0):
    v0 = x0[:, 1:2:1]
    v1 = x0 == x0.amax(1, True)
    v2 = v0.mean([1], False)
    return v1, v2


@case(
    bf16(65, 2, 6, 1, 1),
    bf16(1, 2, 6, 32, 35),
    Buffer(bf16(33, 2, 6, 1, 1)),
    cores=7,
    lx_bytes=16384,
    span_bytes=262144,
)
def drawn_23(x0, x1, x2):
    v0 = x0 == x0.amax(2, True)
    v1 = torch.cat([x1.transpose(0, 3).narrow(4, 32, 1), x2, v0], 0)
    v2 = x2.reshape([396])
    return v1, v2


@case(f16(1, 192, 1, 1, 6, 2, 4), f16(1, 192, 1, 1, 1, 2, 4), span_bytes=65536)
def drawn_24(x0, x1):
    v0 = x0[:, :, :, :, 5:6:64, :, :].add_(x1.clone())
    v1 = v0.reshape([1, 192, 1, 1, 1, 2, 4])
    v2 = x0 * x0
    return v1, v2


@case(f16(7, 37, 7), f16(194, 7), cores=16, span_bytes=262144, lx_planning=False, numerics="dl16")
def drawn_25(x0, x1):
    v0 = x0.mean([2, 1], False)
    v1 = x0 @ x1.transpose(0, 1).narrow(1, 1, 192)
    v2 = F.layer_norm(v1, (192,), eps=1.0)
    return v0, v2


@case(bf16(64, 320), Buffer(bf16(6, 1)), bf16(100, 21), cores=3, lx_bytes=1024, numerics="dl16")
def drawn_26(x0, x1, x2):
    v0 = x0[:, 1:64:3].add_(x1.transpose(1, 0).narrow(1, 3, 1).clone())
    v1 = v0 @ x2.transpose(1, 0)
    v2 = v1.tanh()
    v3 = x0.permute([0, 1])
    return v2, v3


@case(f16(1, 1024), f16(2, 1024), cores=7, lx_bytes=1024)
def drawn_27(x0, x1):
    v0 = x0.to(torch.float32, copy=True)
    v1 = v0.permute([1, 0])
    v2 = torch.cat([x1.transpose(0, 1), v1], 1)
    v3 = v2.sum([1, 0], False)
    return v3.to(torch.float32, copy=True)


@case(f16(8, 4, 6, 1, 64), flags(3, 64), Buffer(f16(70, 6, 1, 1)), cores=16)
def drawn_28(x0, x1, x2):
    v0 = torch.where(x1.narrow(0, 1, 1), x0, x0)
    v1 = v0.mean([1], False)
    F.conv2d(v1, x2, None, 2, [0, 0], 2, 1)
    return x1.tril(-1)


@case(bf16(1, 16, 33), bf16(6, 1, 2, 3), cores=4)
def drawn_29(x0, x1):
    v0 = F.conv2d(x0, x1.narrow(0, 1, 3), None, 1, [0, 0], 2, 1)
    v1 = v0[:, :, 0:28:3]
    v2 = x0.reshape([1, 528, 1])
    return v1, v2


@case(f32(96, 3, 31), rows(43), cores=2, lx_bytes=65536, numerics="dl16")
def drawn_30(x0, x1):
    v0 = x0 > 0
    v1 = v0[64:95:3, :, 0:5:1]
    v2 = v1.index_select(0, x1)
    v3 = v2.to(torch.float32, copy=True)
    return v1, v3


@case(bf16(8, 1024, 2), bf16(2, 4), bf16(1, 30, 1), f16(30, 1))
def drawn_31(x0, x1, x2, x3):
    v0 = torch.stack([x0, x0], 1)
    v1 = v0 @ x1.narrow(1, 3, 1)
    v2 = v1[7:8:2, :, 2:32:1, :].add_(x2.clone())
    v3 = v2 * v2
    return torch.maximum(x3, v3)

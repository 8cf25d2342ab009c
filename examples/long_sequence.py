"""Trains on a sequence that is divided among the ranks, and compares the result with one process.

torchrun --standalone --nproc-per-node 2 -m examples.long_sequence
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import attnrewrite

LENGTH, WIDTH, HEADS, WINDOW = 2048, 128, 2, 256


def attention(q: Tensor, k: Tensor, v: Tensor, at: Tensor) -> Tensor:
    behind = at[:, None] - at
    scores = q @ k.transpose(-2, -1) / q.size(-1) ** 0.5
    return scores.masked_fill((behind < 0) | (behind >= WINDOW), -torch.inf).softmax(-1) @ v


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, mesh: DeviceMesh | None = None) -> Tensor:
        """With a mesh, `x` holds only this rank's tokens."""
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        at = torch.arange(LENGTH, device=x.device)
        if mesh is None:
            mixed = attention(q, k, v, at)
        else:
            q, k, v = (DTensor.from_local(part.contiguous(), mesh, [Shard(2)]) for part in (q, k, v))
            k, v = (part.redistribute(placements=[Replicate()]) for part in (k, v))
            mixed = attention(q, k, v, DTensor.from_local(at, mesh, [Replicate()]))
            mixed = mixed.redistribute(placements=[Shard(2)]).to_local()
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def main() -> None:
    if "RANK" not in os.environ:
        raise SystemExit(f"Start it with: {__doc__.splitlines()[-1]}")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    layer, x = Layer().to(device), torch.randn(1, LENGTH, WIDTH, device=device)
    alone = copy.deepcopy(layer)
    alone(x).square().mean().backward()

    model = DistributedDataParallel(torch.compile(layer, backend="attnrewrite"))
    with attnrewrite.record() as report:
        model(x.chunk(mesh.size(), 1)[dist.get_rank()], mesh).square().mean().backward()

    pairs = zip(layer.parameters(), alone.parameters(), strict=True)
    error = max(float((ours.grad - theirs.grad).norm() / theirs.grad.norm()) for ours, theirs in pairs)
    if dist.get_rank() == mesh.size() - 1:
        print(f"{report}\n\nLargest relative error of a gradient, against one process: {error:.1e}")
    dist.barrier()  # or a rank could exit while its backend still holds tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

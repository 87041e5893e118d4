"""Expert parallelism on plain torch.distributed: tokens go to the ranks that hold their experts, and sums come back.

    torchrun --nproc-per-node 2 examples/expert_parallel.py CHECKPOINT --layer 1

It uses one GPU for each rank if there are enough, and otherwise the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import tetrad


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows, received, sent)
    return result


def run_layer(experts: tetrad.Experts, owners: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """`owners` holds each expert's rank. A token goes to a rank once, however many of its experts are there."""
    size = dist.get_world_size()
    wanted = (owners[ids] == torch.arange(size, device=x.device)[:, None, None]).any(2)  # [ranks, tokens]
    tokens, counts = wanted.nonzero()[:, 1], wanted.sum(1)
    sent, received = counts.tolist(), exchange(counts, [1] * size, [1] * size).tolist()
    shares = experts(*(exchange(each[tokens], sent, received) for each in (x, ids, weights)))  # skips others' experts
    total = torch.zeros_like(x, dtype=torch.float32)
    return total.index_add_(0, tokens, exchange(shares, received, sent).float()).to(x.dtype)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint")
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--top-k", type=int, default=2)
    args = parser.parse_args()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, size = dist.get_rank(), dist.get_world_size()

    experts = tetrad.load_experts(args.checkpoint, args.layer, ep=(rank, size), device=device)
    mine = torch.ones(experts.num_experts, device=device) if experts.expert_map is None else experts.expert_map >= 0
    dist.all_reduce(owners := mine.long() * rank)

    torch.manual_seed(rank)  # each rank has its own tokens; random scores stand in for the model's router
    x = torch.randn(16 + rank, experts.hidden_size, dtype=torch.bfloat16, device=device)
    weights, ids = torch.rand(len(x), len(owners), device=device).topk(args.top_k)
    y = run_layer(experts, owners, x, ids, weights)

    whole = tetrad.load_experts(args.checkpoint, args.layer, device=device)(x, ids, weights).float()
    error = ((y - whole).norm(dim=1) / whole.norm(dim=1)).max()
    print(f"rank {rank}: {len(x)} tokens, worst row {error:.4f} from the whole layer on one device\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

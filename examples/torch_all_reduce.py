"""Add up one number from each process. Run it on every worker, under torchrun."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"process {dist.get_rank()} of {dist.get_world_size()}: sum {total.item()}")
dist.destroy_process_group()

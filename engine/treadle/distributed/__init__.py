"""Several ranks on torch.distributed: NCCL on GPUs, gloo on CPUs."""

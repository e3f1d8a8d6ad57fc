"""CUDA, NCCL and Megatron's GPU kernels, stood in for on a machine that has only CPUs."""

"""Where the weights, gradients and optimiser state live: one device, DDP, DeepSpeed or FSDP2."""

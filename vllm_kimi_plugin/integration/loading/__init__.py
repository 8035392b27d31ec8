"""What happens to a layer's tensors between the checkpoint and the kernels."""

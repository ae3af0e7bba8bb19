"""The forward pass on a prefix tree: layout, attention, the head, and kernels."""

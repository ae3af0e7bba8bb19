"""What ``rlkit doctor`` does: it tries a device, with plain ``transformers`` as the oracle."""

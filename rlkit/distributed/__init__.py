"""Several learners under ``torchrun``: ranks, sharding, and dealing out passes."""

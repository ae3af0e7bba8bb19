"""Reinforcement learning on language models, in small parts."""

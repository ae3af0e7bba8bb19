"""Envs of other packages, as rlkit tasks."""

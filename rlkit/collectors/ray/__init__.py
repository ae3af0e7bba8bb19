"""Collecting on Ray actors."""

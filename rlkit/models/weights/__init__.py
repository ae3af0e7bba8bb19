"""The weights that a model computes with, as opposed to those that it stores."""

"""The commands that are not recipes: one script each."""

"""How pictures reach a vision-language model."""

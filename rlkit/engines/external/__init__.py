"""Engines that other projects run: vLLM in this process, and vLLM and SGLang as servers."""

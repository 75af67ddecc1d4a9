"""Runs a GGUF model in llama.cpp, with its routed experts in an expert cache.

`load` is for llama-cpp-python. For llama.cpp's own programs there is `moeplace run`.
"""

from moeplace.llama.loading import load, stats

__all__ = ["load", "stats"]

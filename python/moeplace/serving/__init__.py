"""Runs an engine's own OpenAI server over an expert cache, for `moeplace serve` and `chat`.

`server` supervises the engine from outside. `mlx_server` and `transformers_server` run inside it.
"""

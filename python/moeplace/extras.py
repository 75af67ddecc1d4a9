"""Optional dependencies."""

from importlib.util import find_spec

_PACKAGES = {
    "hub": ["huggingface_hub"],
    "plot": ["matplotlib"],
    "torch": ["torch"],
    "llama": ["llama_cpp"],
    "hf": ["torch", "transformers"],
    "mlx": ["mlx", "mlx_lm"],
    "serve": ["torch", "transformers", "fastapi", "uvicorn", "pydantic", "openai"],
}


def require(extra: str, purpose: str) -> None:
    """Raises an ImportError with the command that installs the `extra`, unless it is installed."""
    if missing := [package for package in _PACKAGES[extra] if find_spec(package) is None]:
        raise ImportError(
            f"{purpose} needs {' and '.join(missing)}: install it with "
            f"pip install 'moeplace[{extra}]'"
        )

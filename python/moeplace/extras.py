"""Optional dependencies."""

from importlib.util import find_spec

_PACKAGES = {
    "hub": ["huggingface_hub"],
    "plot": ["matplotlib"],
    "torch": ["torch"],
    "llama": ["llama_cpp"],
    "hf": ["torch", "transformers"],
}


def require(extra: str, purpose: str) -> None:
    """Raises an ImportError that names the `extra`, unless it is installed."""
    if missing := [package for package in _PACKAGES[extra] if find_spec(package) is None]:
        raise ImportError(
            f"{purpose} needs {' and '.join(missing)}: install moeplace with its extra, "
            f"moeplace[{extra}]"
        )

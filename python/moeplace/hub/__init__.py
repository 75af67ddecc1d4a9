"""Models on the Hugging Face Hub: a profile from their headers alone, or a copy of the weights."""

from moeplace.hub.address import Address, is_remote
from moeplace.hub.download import config_file, local_copy
from moeplace.hub.headers import load_mlx_profile, load_profile

__all__ = ["Address", "config_file", "is_remote", "load_mlx_profile", "load_profile", "local_copy"]

"""The file in the user's cache folder from which a restart begins warm."""

import hashlib
import os
import sys
import warnings
from pathlib import Path

from moeplace import Checkpoint, CheckpointError, ExpertCache


def state_file(checkpoint: Checkpoint) -> Path | None:
    """It is only a cache, so one that does not fit the model any more is removed, and a folder
    that cannot be written gives none.
    """
    model = checkpoint.shards[0].parent.resolve() / checkpoint.shards[0].name
    try:
        path = _folder() / f"{hashlib.sha256(os.fsencode(model)).hexdigest()[:32]}.moecache"
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not _fits(path, checkpoint):
            path.unlink()
            warnings.warn(
                "the saved state does not fit this model, so it starts cold", stacklevel=1
            )
    except (OSError, RuntimeError) as error:
        warnings.warn(f"no state is kept, so a restart begins cold: {error}", stacklevel=1)
        return None
    return path


def _folder() -> Path:
    usual = "Library/Caches" if sys.platform == "darwin" else ".cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / usual, "moeplace").absolute()


def _fits(path: Path, checkpoint: Checkpoint) -> bool:
    try:
        ExpertCache(checkpoint, slots=1, state=path).close()
    except CheckpointError:
        raise
    except ValueError:
        return False
    return True

"""The file in the user's cache folder from which a restart begins warm."""

import hashlib
import os
import sys
import warnings
from pathlib import Path

from moeplace import Checkpoint, CheckpointError, ExpertCache, _native

UNFIT = "the saved state does not fit this model, so it starts cold"


def state_file(checkpoint: Checkpoint) -> Path | None:
    """It is only a cache, so one that does not fit the model any more is removed, and a folder
    that cannot be written gives none.
    """
    model = checkpoint.shards[0].parent.resolve() / checkpoint.shards[0].name
    try:
        path = _folder() / f"{hashlib.sha256(os.fsencode(model)).hexdigest()[:32]}.moecache"
        _native.create_private_folder(path.parent)
        if path.exists() and not (path.is_file() and _fits(path, checkpoint)):
            path.unlink()
            warnings.warn(UNFIT, stacklevel=1)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"no state is kept, so a restart begins cold: {error}", stacklevel=1)
        return None
    return path


def make_states_private() -> None:
    """Closes the folder, and every model's state in it, to other users. A state that was saved
    with its history reveals prompts.
    """
    try:
        folder = _folder()
    except RuntimeError:  # The user has no home.
        return
    # The pattern also finds the draft that a killed server left.
    for path in (folder, *folder.glob("*.moecache*")):
        try:
            if (mode := path.stat().st_mode) & 0o077:
                path.chmod(mode & 0o700)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            warnings.warn(f"{path} cannot be made private: {error.strerror}", stacklevel=1)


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

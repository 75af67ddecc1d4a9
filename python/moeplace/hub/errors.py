"""Translates the errors of `huggingface_hub` into one-line messages that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from moeplace._native import CheckpointError
from moeplace.hub.address import Address


class UnreachableError(CheckpointError):
    """The Hub failed or was unreachable, so the caller may fall back on an earlier download."""


@contextmanager
def translate_errors(model: Address) -> Iterator[None]:
    from httpx2 import HTTPError
    from huggingface_hub import errors

    try:
        try:
            yield
        except errors.LocalEntryNotFoundError as error:
            # The client reports a missing local copy, and keeps the Hub's answer as the cause.
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise error.__cause__ from None
            raise
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if isinstance(error, errors.GatedRepoError):
            cause = "it is gated: accept its terms on its page, then run `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"it has no revision {model.revision}"
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            cause = "the Hub has that model, but not this file or folder of it"
        elif status in (401, 403, 404):
            cause = (
                f"it is not a local path, and the Hub has no such model for you ({status}): check "
                "the name; if it is private, run `hf auth login`"
            )
        else:
            raise UnreachableError(f"{model}: the Hub answered {status}; try again") from error
        raise CheckpointError(f"{model}: {cause}") from error
    except (HTTPError, ConnectionError, errors.LocalEntryNotFoundError) as error:
        cause = next(iter(str(error).splitlines()), "")[:100] or type(error).__name__
        raise UnreachableError(
            f"{model}: it is not a local path, and the Hub cannot be reached ({cause}): check "
            "the network, or give a local copy"
        ) from error

"""The key that clients must send."""

import hmac
import json
import os

VARIABLE = "MOEPLACE_API_KEY"
REFUSAL = json.dumps(
    {"error": {"message": "Invalid API key", "type": "authentication_error", "code": 401}}
).encode()


def chosen(flag: str | None) -> str | None:
    """From `--api-key`, or else from the environment. No message repeats it."""
    name, key = (VARIABLE, os.environ.get(VARIABLE)) if flag is None else ("--api-key", flag)
    if key == "":
        raise ValueError(f"{name} is empty: give a key, or leave it out to serve without one")
    # llama-server would take commas and quotes for a list of keys.
    if key and not all("!" <= letter <= "~" and letter not in ',"' for letter in key):
        raise ValueError(f"{name} must be printable ASCII, without spaces, commas or double quotes")
    return key


def admits(key: str | None, method: str, path: str, authorization: str) -> bool:
    """Whether a request may go on. Health checks carry no key."""
    if key is None or (method, path) == ("GET", "/health"):
        return True
    scheme, _, sent = authorization.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(sent.strip().encode(), key.encode())

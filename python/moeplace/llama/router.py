"""llama-server's router mode, in which it starts a process for each model."""

import configparser
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from moeplace.llama import flags, plugin


def variables(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Limits the models that a router holds at once, and has each take its share of the memory.

    By default it holds one, which gets all. The variables mean nothing to any other program.
    """
    given = flags.value(command, environment, flags.MODELS_MAX)
    count = flags.number(command, environment, flags.MODELS_MAX)
    if given is not None and not count:
        raise ValueError(
            f"--models-max {given} sets no limit, so the memory cannot be divided: give a number "
            "of models"
        )
    # The router refuses a limit below the number that it loads at the start.
    models = presets(command, environment)[1:]
    count = count or sum(flags.is_on(own.get("load-on-startup", "0")) for own in models) or 1
    return {flags.MODELS_MAX.variable: str(count), f"{plugin.PREFIX}MODELS": str(count)}


def presets(command: Sequence[str], environment: Mapping[str, str]) -> list[Mapping[str, str]]:
    """The settings for all models, and then each one's. The router reports a faulty file."""
    path = flags.value(command, environment, flags.PRESETS)
    parser = configparser.ConfigParser(
        default_section="*", strict=False, interpolation=None, inline_comment_prefixes=("#", ";")
    )
    with suppress(OSError, ValueError, configparser.Error):
        parser.read_string("[*]\n" + (Path(path).read_text("utf-8-sig") if path else ""))
    return list(parser.values())

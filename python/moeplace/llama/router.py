"""llama-server's router mode, in which it starts a process for each model."""

import configparser
from collections.abc import Mapping, Sequence
from pathlib import Path

from moeplace.llama import flags, plugin


def variables(command: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Limits the models that a router holds at once, and has each take its share of the memory.

    By default it holds one, which gets all. The variables mean nothing to any other program.
    """
    count = flags.number(command, environment, flags.MODELS_MAX)
    if count == 0:
        raise ValueError(
            "--models-max 0 sets no limit, so the memory cannot be divided: give a number of models"
        )
    count = count or max(_loaded_at_start(flags.value(command, environment, flags.PRESETS)), 1)
    return {flags.MODELS_MAX.variable: str(count), f"{plugin.PREFIX}MODELS": str(count)}


def _loaded_at_start(presets: str | None) -> int:
    """The router refuses a lower limit. It also says what is wrong with a file."""
    parser = configparser.ConfigParser(
        default_section="*", strict=False, interpolation=None, inline_comment_prefixes=("#", ";")
    )
    try:
        parser.read_string("[*]\n" + (Path(presets).read_text("utf-8-sig") if presets else ""))
    except (OSError, ValueError, configparser.Error):
        return 0
    return sum(flags.is_on(parser[name].get("load-on-startup", "0")) for name in parser.sections())

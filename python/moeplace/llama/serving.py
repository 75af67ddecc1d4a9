"""What `serve` and `chat` choose for llama-server."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from moeplace import Checkpoint, Hardware, ModelProfile, _native
from moeplace.llama import flags


def planned(
    profile: ModelProfile, hardware: Hardware, cap: int | None, command: Sequence[str]
) -> tuple[int, list[str]]:
    """Returns the cap on weights in host memory, and the flags to add to the user's `command`.

    They place nothing on a GPU: `--fit` knows better what fits there.
    """

    def given(option: flags.Option) -> int | None:
        return flags.number(command, os.environ, option)

    context = profile.max_context_tokens if given(flags.CONTEXT) == 0 else given(flags.CONTEXT)
    batch = given(flags.MICRO_BATCH)
    # Without flash attention, a batch's scores take far more than its other buffers.
    if batch is None and not flags.is_on(
        flags.value(command, os.environ, flags.FLASH_ATTENTION) or "auto"
    ):
        batch = 0
    request: dict[str, object] = {
        "hardware": asdict(hardware),
        "context_tokens": context,
        "batch_tokens": batch,
        "worker": "regular",
        "fill_spare": True,
        "prior_runs": [],
    }
    memory, context, chosen = _native.llama_limits(profile, json.dumps(request), cap)
    wanted = {
        flags.CONTEXT: context,
        flags.MICRO_BATCH: chosen,
        flags.BATCH: chosen if chosen > flags.DEFAULT_BATCH else 0,
    }
    words = []
    for option, value in wanted.items():
        if value and flags.value(command, os.environ, option) is None:
            words += [option.flags[-1], str(value)]
    return memory, words


def checkpoint_with_shards(model: str, command: Sequence[str]) -> Checkpoint | None:
    """If llama.cpp's `--shard` names some of a `model`'s files: those, and its others beside it."""
    if not (named := flags.values(command, os.environ, flags.SHARD)):
        return None
    first = Path(model)
    stem = re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", first.name)
    own = re.compile(rf"{re.escape(stem)}-\d{{5}}-of-\d{{5}}\.gguf")
    beside = sorted(path for path in first.parent.iterdir() if own.fullmatch(path.name))
    more = [Path(name) for listed in named for name in listed.split(",")]
    return Checkpoint._of_files(list(dict.fromkeys([first, *beside, *more])))

"""A model's tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from moeplace import hub


def load_tokenizer(source: str) -> Any:
    missing = ValueError(f"{source}: it has no tokenizer that transformers can read")
    try:
        tokenizer = AutoTokenizer.from_pretrained(hub.local_copy(source), trust_remote_code=False)
    except (OSError, TypeError, ValueError) as error:
        raise missing from error
    # Without its files, a tokenizer may be made all the same, with no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise missing
    return tokenizer

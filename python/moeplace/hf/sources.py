"""Which tensors on disk make each of a model's weights, by transformers' own renaming rules."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


@dataclass
class Source:
    """The tensors on disk and the conversion that make one weight, or several weights at once."""

    targets: list[str]
    converter: Any
    tensors: list[tuple[str, Any]] = field(default_factory=list)
    """Each tensor's name on disk, and the converter's pattern that it matches."""

    def realize(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Reads the tensors with `read` and converts them. Returns the weights by name."""
        if self.converter is None:
            return {self.targets[0]: read(self.tensors[0][0])}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.tensors:
            converter.add_tensor(self.targets[0], name, pattern, read(name))
        made = converter.convert(self.targets[0], model=model, config=model.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in made.items()
        }

    def pieces(self) -> list[str] | None:
        """For a weight that stacks all experts: the tensors that, concatenated, make expert 0.

        None if the conversion does more than stack and concatenate.
        """
        if self.converter is None:
            return [self.tensors[0][0]]
        if not _only_joins(self.converter):
            return None
        first = {pattern: name for name, pattern in reversed(self.tensors)}
        return [first[pattern] for pattern in self.converter.source_patterns if pattern in first]


def are_experts_only_joined(model: Any, modules: list[str]) -> bool:
    """Whether transformers only stacks and concatenates tensors to load these expert `modules`."""
    names = [name for name in model.state_dict() if name.rpartition(".")[0] in modules]
    return all(
        _only_joins(rule)
        for rule in get_model_conversion_mapping(model)
        if isinstance(rule, WeightConverter)
        and any(name.endswith(tuple(rule.target_patterns)) for name in names)
    )


def _only_joins(converter: Any) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def find_sources(model: Any, names: list[str]) -> dict[str, Source]:
    """Maps each weight's name to its source among the tensor `names`. Ignores unused tensors."""
    rules, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    sources: dict[str, Source] = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if target not in wanted and name in wanted:
            target, pattern = name, None
        if target not in wanted:
            continue
        if target not in sources:
            converter = by_pattern[pattern] if pattern else None
            ends = converter.target_patterns if converter else [target]
            source = Source([target.replace(ends[0], end) for end in ends], converter)
            sources |= dict.fromkeys(source.targets, source)
        sources[target].tensors.append((name, pattern))
    return sources

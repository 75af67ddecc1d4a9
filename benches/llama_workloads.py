"""The models and prompts of the llama.cpp benchmarks."""

import replay_model
from moeplace import ModelProfile
from moeplace.cli.demo import bundled_trace
from support import PUBLIC_TRACES, ROOT, public_trace

QUESTIONS = [
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Plan a three-day trip to Lisbon.",
    "What caused the fall of the Roman Republic?",
    "Write a short story about a lighthouse keeper.",
    "Compare TCP and UDP.",
]


def sizes(model):
    """The bytes of its experts, and of its other weights."""
    profile = ModelProfile.load(model)
    experts = sum(profile.expert_bytes) * profile.num_experts
    return experts, profile.total_bytes - experts


def replay_model_and_trace():
    """A GGUF file that routes as Qwen3-30B-A3B did, or without the public traces, as Granite."""
    name = "qwen3-30b-wiki" if PUBLIC_TRACES.exists() else "granite"
    trace = public_trace(name) if PUBLIC_TRACES.exists() else bundled_trace()
    if not (path := ROOT / "target" / "models" / f"replay-{name}.gguf").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        replay_model.write(trace, draft := path.with_suffix(".part"))
        draft.rename(path)
    return path, trace

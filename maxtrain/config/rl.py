"""How the keys of reinforcement learning bear on the run's others."""

from collections.abc import Iterator
from typing import Any

from maxtrain.api import Config
from maxtrain.config.schema import all_keys, default_values
from maxtrain.data.prompts import TAG_KEYS

Values = dict[str, Any]
_TINY_PROMPT_TOKENS = 256
_TINY_COMPLETION_TOKENS = 32
_BUILT_IN_REWARDS = "reward_exact_format_match reward_exact_answer"


def implied_values(merged: Values, asked: Values) -> Values:
    """What GRPO makes of the keys that the user left unset."""
    if merged["objective"] != "grpo":
        return {}
    implied = {
        "steps": merged["num_batches"] * merged["rl.num_iterations"] * merged["num_epoch"],
        "decode_sampling_strategy": "composite",
    }
    implied = {key: value for key, value in implied.items() if key not in asked}
    if [stop.lower() for stop in merged["stop_strings"]] in (["null"], ["none"]):  # MaxText's way to set none
        implied["stop_strings"] = []
    if merged["num_test_batches"] == 0 and not merged["tasks"]:
        implied["eval_interval"] = -1
    return implied


def tiny_lengths(above: Values) -> Values:
    """Room for real questions, and short completions. A length in `above`, the command line, is kept."""
    if length := above.get("max_target_length"):
        completion = min(above.get("max_new_tokens", -1), length // 2)
        if completion < 1:
            completion = min(_TINY_COMPLETION_TOKENS, length // 2)
        return {"max_prefill_predict_length": max(length - completion, 1)}
    prompt = above.get("max_prefill_predict_length", _TINY_PROMPT_TOKENS)
    completion = max(above.get("max_new_tokens", -1), _TINY_COMPLETION_TOKENS)
    return {"max_prefill_predict_length": prompt, "max_target_length": prompt + completion}


def completion_limit(config: Config) -> int:
    """The most tokens in a completion, however short its prompt is."""
    room = config.max_target_length - config.max_prefill_predict_length
    return min(room, config.max_new_tokens) if config.max_new_tokens > 0 else room


def problems(c: Config) -> Iterator[str]:
    if c.objective != "grpo":
        return
    if completion_limit(c) < 1:
        yield (
            f"max_prefill_predict_length={c.max_prefill_predict_length}, the longest prompt, leaves no room "
            f"for a completion in max_target_length={c.max_target_length}."
        )
    if c.gradient_accumulation_steps > c.batch_size * c.rl.num_generations:
        yield (
            f"gradient_accumulation_steps={c.gradient_accumulation_steps} cannot split a step of "
            f"{c.batch_size * c.rl.num_generations} completions: batch_size times rl.num_generations."
        )
    if c.dataset_name != default_values()["dataset_name"] and not (c.dataset_path or c.hf_path):
        yield (
            f"dataset_name={c.dataset_name} would be a TFDS dataset under dataset_path. Name one on the "
            "Hugging Face hub as in dataset_path=hf:openai/gsm8k:main."
        )
    for name in TAG_KEYS:
        if not c[name]:
            yield f"{name} must not be empty."
    if "" in c.stop_strings:
        yield "stop_strings holds an empty string, which would end every completion at once."


def switched_off(c: Config) -> list[tuple[object, str, str]]:
    """Rows for `notices.py`: whether a feature is off, the words for that, and its keys."""
    is_grpo = c.objective == "grpo"
    own_keys = [key.name for key in all_keys().values() if key.section == "Reinforcement learning"]
    strategy = c.decode_sampling_strategy
    with_strategy = f"with decode_sampling_strategy={strategy}"
    implied_steps = c.num_batches * c.rl.num_iterations * c.num_epoch
    return [
        (not is_grpo, "without objective=grpo", " ".join(own_keys)),
        (is_grpo, "in GRPO", "packing max_segments_per_seq add_eos z_loss_multiplier use_sft"),
        (is_grpo and strategy in ("weighted", "nucleus"), with_strategy, "decode_sampling_top_k"),
        (is_grpo and strategy in ("weighted", "topk"), with_strategy, "decode_sampling_nucleus_p"),
        (c.steps != implied_steps, "beside steps", "num_batches"),
        (c.eval_steps > 0 and c.num_test_batches != 0, "beside eval_steps", "num_test_batches"),
        (c.reward_functions_path, "unless your own rewards read them", _BUILT_IN_REWARDS),
        (c.rl.num_iterations == 1, "with rl.num_iterations=1", "rl.grpo_epsilon rl.epsilon_high"),
    ]

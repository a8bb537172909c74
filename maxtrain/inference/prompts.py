"""Reads prompts, and turns them into token ids."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maxtrain.data.messages import spells_messages
from maxtrain.data.readers.files import open_file
from maxtrain.data.readers.shards import reading
from maxtrain.data.shapes import Conversation, read_prompt
from maxtrain.data.tokenizers import Tokenizer, with_special_tokens
from maxtrain.data.tokenizers.chat import ChatTemplate
from maxtrain.errors import ConfigError, DataError
from maxtrain.runtime.paths import absolute
from maxtrain.settings import Settings

Prompt = str | Conversation

_HAS_RECORDS = re.compile(r"\.(jsonl?|ndjson|parquet)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
# How Python holds the bytes of a command line that are not UTF-8.
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class PromptSettings(Settings):
    use_chat_template: bool
    add_bos: bool | None
    vocab_size: int
    max_target_length: int


def read_prompts(path: str) -> list[Prompt]:
    """One from each line of a text file, or from each record of a JSON or Parquet file."""
    name = f"prompts_file={path}"
    prompts = _read_records(path) if _HAS_RECORDS.search(path) else _read_lines(path)
    if not prompts:
        raise DataError(f"{name} holds no prompt. Write one a line.")
    return prompts


def _read_lines(path: str) -> list[Prompt]:
    try:
        text = absolute(path).read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read prompts_file={path} as UTF-8 text: {error}") from None
    return [line for line in re.split(r"\r?\n", text) if line.strip()]


def _read_records(path: str) -> list[Prompt]:
    file = absolute(path)
    if not file.is_file():
        raise DataError(f"prompts_file={path} does not exist")
    shard = open_file(file, choose_columns=list)
    with reading(f"prompts_file={path}"):
        records = [record for block in range(shard.blocks) for record in shard.records(block)]
    prompts = []
    for record in records:
        try:
            prompts.append(_prompt_in(shard.parse(record.content)))
        except (ValueError, RecursionError) as error:
            raise shard.error_at(record.offset, error) from None
    return prompts


def _prompt_in(record: Mapping[str, Any]) -> Prompt:
    """Text under `prompt` is the whole prompt, whatever other columns the record has."""
    prompt = record.get("prompt")
    if isinstance(prompt, str) and not spells_messages(prompt):
        return prompt
    if isinstance(prompt, int | float):
        raise ValueError(f"prompt must be text or a list of messages, not {prompt}")
    return read_prompt(record)


def as_text(prompt: Prompt) -> str:
    """The prompt as it is shown: a conversation has each message after its role."""
    if isinstance(prompt, str):
        return prompt
    lines = []
    for message in prompt.messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        lines.append(f"{message['role']}: {message['content']}{' '.join(calls)}")
    return "\n".join([*lines, "assistant: "])


def check_unicode(prompt: str) -> None:
    if _SURROGATE.search(prompt):
        raise DataError(f"The prompt {prompt[:40]!r} is not valid UTF-8.")


def encode_prompt(settings: PromptSettings, tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """A conversation always goes through the chat template, and text does with `use_chat_template`."""
    start = as_text(prompt)[:40]
    check_unicode(as_text(prompt))
    if isinstance(prompt, Conversation):
        ids = ChatTemplate(tokenizer).prompt_ids(prompt.messages, prompt.tools, prompt.variables)
    elif settings.use_chat_template:
        ids = ChatTemplate(tokenizer).prompt_ids([{"role": "user", "content": prompt}])
    else:
        ids = with_special_tokens(tokenizer, tokenizer.encode(prompt), settings.add_bos, add_eos=False)
    if not ids:
        ids = with_special_tokens(tokenizer, ids, add_bos=True, add_eos=False)
    if not ids:
        raise DataError("The prompt is empty, and the tokenizer has no BOS to start from. Set prompt.")
    if max(ids) >= settings.vocab_size:
        raise DataError(
            f"The tokenizer has {tokenizer.vocab_size} ids and gives {max(ids)} for this prompt, but "
            f"vocab_size={settings.vocab_size}. Use the model's own tokenizer."
        )
    if len(ids) >= settings.max_target_length:
        raise ConfigError(
            f"The prompt {start!r} has {len(ids)} tokens, which leaves no room in "
            f"max_target_length={settings.max_target_length}. Raise that key, or shorten the prompt."
        )
    return ids

"""A `tokenizer.json`, taken as it is. `resolving.py` has already applied what its side files change."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from maxtrain.data.tokenizers import exporting, json_format
from maxtrain.data.tokenizers.kinds import GENERATION_CONFIG, Tokenizer, as_ids, templates_by_name

_USUAL_TOKENS = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
}


class HuggingFaceTokenizer(Tokenizer):
    """With `is_resolved`, transformers wrote the settings. Otherwise what they leave out is guessed."""

    kind = "huggingface"

    def __init__(self, files: Mapping[str, bytes], is_resolved: bool = False) -> None:
        self._files = dict(files)
        self.is_resolved = is_resolved
        self._settings = json.loads(files.get("tokenizer_config.json", b"{}"))
        self._backend, self._encode = json_format.load(files["tokenizer.json"], self._settings)
        self._vocabulary = self._backend.get_vocab()
        self.vocab_size = max(self._vocabulary.values()) + 1

        if is_resolved:
            self.special_tokens = _tokens_by_role(self._settings)
        else:
            token_map = json.loads(files.get("special_tokens_map.json", b"{}"))
            self.special_tokens = self._guess_special_tokens(token_map | self._settings)
        special_ids = {role: self._vocabulary.get(text) for role, text in self.special_tokens.items()}
        self.bos_id = special_ids.get("bos_token")
        self.eos_id = special_ids.get("eos_token")
        self.pad_id = special_ids.get("pad_token")
        self.stop_ids = frozenset([*as_ids(self.eos_id), *as_ids(special_ids.get("eot_token"))])
        super().adopt({}, files.get(GENERATION_CONFIG))

        # Its own rule shows in what it adds to any text.
        marked = self._backend.encode("a")
        plain = self.encode("a")
        adds_tokens = len(marked.ids) > len(plain)
        self.adds_bos = adds_tokens and marked.ids[0] == self.bos_id
        self.adds_eos = adds_tokens and marked.ids[-1] == self.eos_id
        if is_resolved and plain:
            start = list(marked.special_tokens_mask).index(0)
            self._marks = marked.ids[:start], marked.ids[start + len(plain) :]

        template = files.get("chat_template.jinja", b"").decode() or self._settings.get("chat_template")
        self._own_templates = templates_by_name(template)

    def _guess_special_tokens(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """Where the settings say nothing of BOS or EOS, it goes by their usual spellings."""
        tokens = _tokens_by_role(settings)
        for role, spellings in _USUAL_TOKENS.items():
            known = [text for text in spellings if text in self._vocabulary]
            special = [text for text in known if self._decode([self._vocabulary[text]]) == ""]
            if special and role not in settings:
                tokens[role] = special[0]
        return tokens

    def adopt(self, model_ids: Mapping[str, Any], generation_config: bytes | None) -> None:
        super().adopt(model_ids, generation_config)
        if self.eos_id is None and self.is_resolved:  # A document then ends with what stops the model.
            stops = [*as_ids(self.model_ids.get("eos_token_id")), *sorted(self.stop_ids)]
            self.eos_id = next((stop for stop in stops if stop in self._vocabulary.values()), None)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encode(texts, add_special_tokens=False)]

    @functools.cached_property
    def _chat_backend(self) -> Any:
        if not self._settings.get("split_special_tokens"):
            return self._backend
        backend, _ = json_format.load(self._files["tokenizer.json"], {})
        return backend

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids)

    def used_ids(self) -> list[int]:
        return list(self._vocabulary.values())

    def _note(self) -> dict[str, Any]:
        return super()._note() | {"is_resolved": self.is_resolved}

    def _exported(self, before: list[int], after: list[int]) -> dict[str, bytes]:
        description = json.loads(self._files["tokenizer.json"]) | {"truncation": None, "padding": None}
        if [*before, *self.encode("a"), *after] != self._backend.encode("a").ids:
            texts = {index: text for text, index in self._vocabulary.items()}
            description["post_processor"] = json_format.marking(
                [(texts[index], index) for index in before], [(texts[index], index) for index in after]
            )
        settings = self._settings | self._rule_as_settings(before, after)
        if "chat_template.jinja" in self._files:
            settings["chat_template"] = self.chat_template
        settings |= self._chat_as_settings()
        known = {role: text for role, text in self.special_tokens.items() if text in self._vocabulary}
        originals = {
            name: content for name, content in self._files.items() if not name.startswith("chat_template.")
        }
        return {
            **(originals if self.chat.templates else self._files),
            **exporting.frozen_files(description, settings, known),
        }


def _tokens_by_role(settings: Mapping[str, Any]) -> dict[str, str]:
    """The text of each special token, by a role such as `eos_token`."""
    texts = {role: json_format.text_of(value) for role, value in settings.items() if role.endswith("_token")}
    return {role: text for role, text in texts.items() if isinstance(text, str)}

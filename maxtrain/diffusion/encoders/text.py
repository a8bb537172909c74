"""How the pipelines of FLUX and of WAN turn prompts into what their transformers take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxtrain.diffusion.encoders.clip import Clip, ClipEncoder
from maxtrain.diffusion.encoders.interface import EncodedText
from maxtrain.diffusion.encoders.part import StoredModel
from maxtrain.diffusion.encoders.prompts import CutNotice, clean_for_wan
from maxtrain.diffusion.encoders.t5 import T5, T5Encoder
from maxtrain.diffusion.encoders.tokenizer import PromptTokenizer, TokenizerFiles


class WanTextParts(NamedTuple):
    t5: StoredModel[T5]
    t5_tokenizer: TokenizerFiles


class FluxTextParts(NamedTuple):
    t5: StoredModel[T5]
    t5_tokenizer: TokenizerFiles
    clip: StoredModel[Clip]
    clip_tokenizer: TokenizerFiles


class FluxTextEncoder:
    """T5 gives the text, and sees its padding. CLIP gives the pooled vector."""

    def __init__(self, parts: FluxTextParts, dtype: str):
        t5 = parts.t5.architecture
        clip = parts.clip.architecture
        clip_notice = CutNotice("CLIP, which gives the pooled vector, reads only {length}")
        self._clip_tokenizer = PromptTokenizer(parts.clip_tokenizer, clip.vocab_size, clip_notice)
        self._clip_length = self._clip_tokenizer.own_length(clip.max_position_embeddings)
        self._t5_tokenizer = PromptTokenizer(parts.t5_tokenizer, t5.vocab_size, CutNotice())
        self._clip = ClipEncoder(clip, parts.clip.tensors(), dtype)
        self._t5 = T5Encoder(t5, parts.t5.tensors(), dtype)

    def encode(self, prompts: Sequence[str], length: int) -> EncodedText:
        text = []
        pooled = []
        for prompt in prompts:
            ids, _ = self._t5_tokenizer(prompt, length)
            text.append(self._t5(ids, visible=np.ones(length, bool)))
            ids, _ = self._clip_tokenizer(prompt, self._clip_length)
            pooled.append(self._clip(ids))
        return EncodedText(np.stack(text), np.stack(pooled))


class WanTextEncoder:
    """The prompt is cleaned. Its padding is hidden from the encoder, and is zero in the result."""

    def __init__(self, parts: WanTextParts, dtype: str):
        t5 = parts.t5.architecture
        self._tokenizer = PromptTokenizer(parts.t5_tokenizer, t5.vocab_size, CutNotice())
        self._t5 = T5Encoder(t5, parts.t5.tensors(), dtype)

    def encode(self, prompts: Sequence[str], length: int) -> EncodedText:
        text = []
        for prompt in prompts:
            ids, is_token = self._tokenizer(clean_for_wan(prompt), length)
            encoded = np.array(self._t5(ids, visible=is_token))
            encoded[is_token.sum() :] = 0
            text.append(encoded)
        return EncodedText(np.stack(text), None)

"""Short digests that tell encoders apart, however their files are named, sharded or placed."""

import hashlib
import json

import numpy as np

from maxtrain.checkpoints.huggingface.files import Tensor
from maxtrain.diffusion.encoders.part import StoredModel
from maxtrain.diffusion.encoders.tokenizer import TokenizerFiles

_SAMPLES = 4
_SAMPLE_VALUES = 16_384


def fingerprint(*parts: StoredModel | TokenizerFiles) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, TokenizerFiles):
            digest.update(_vocabulary(part))
            digest.update(json.dumps(part.settings()).encode())
            continue
        digest.update(json.dumps(vars(part.architecture), sort_keys=True).encode())
        for _, tensor in sorted(part.tensors().items()):
            digest.update(_sample(tensor))
    return digest.hexdigest()[:16]


def _sample(tensor: Tensor) -> bytes:
    """All of a small tensor, and a few stretches of a large one, since a text encoder has 10 GB or more."""
    item = np.dtype(tensor.dtype).itemsize
    stride = max(_SAMPLE_VALUES, tensor.size // item // _SAMPLES) * item
    stretches = []
    with tensor.file.open("rb") as file:
        for start in range(0, tensor.size, stride):
            file.seek(tensor.offset + start)
            stretch = file.read(min(_SAMPLE_VALUES * item, tensor.size - start))
            stretches.append(np.frombuffer(stretch, tensor.dtype))  # type: ignore[call-overload]
    return np.concatenate(stretches).astype("<f4").tobytes()


def _vocabulary(tokenizer: TokenizerFiles) -> bytes:
    """The rest of a tokenizer.json changes when it is saved again, as it records the last call's padding."""
    files = tokenizer.vocabularies()
    if "tokenizer.json" in files:
        description = tokenizer.part.read_json("tokenizer.json")
        return json.dumps(description.get("model"), sort_keys=True).encode()
    return b"".join(files.values())

"""Pins a model on the Hugging Face hub to one commit."""

import functools
from pathlib import Path


@functools.cache
def commit_of(name: str, revision: str, token: str) -> str:
    """The commit that a branch, tag or commit means; an empty one is the default branch.

    A process asks once, so a push between two downloads cannot mix the files of two commits.
    """
    from huggingface_hub import errors, hf_hub_download

    download = functools.partial(hf_hub_download, name, revision=revision or None, token=token or None)
    try:
        file = download("config.json")
    except errors.EntryNotFoundError:  # A diffusers pipeline has none at its top.
        file = download("model_index.json")
    return Path(file).parent.name  # The hub's cache keeps files in snapshots/<commit>/.

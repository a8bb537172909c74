"""Where a checkpoint keeps what.

checkpoints/<step>/      the state after that step; Orbax renames the folder when it is whole
    about/metadata       JSON: format_version, step, config, data_position, loss, and perhaps own_code,
                         companions, origin and base
    about/checksums      JSON, as `checksums.py` describes it; the first release wrote none
    weights/             Orbax arrays, by the names of `layers/layout.py`; in format 2, all but those
                         that are as in the base
    optimizer/           Orbax arrays, named as `training/optimizer.py` says; absent if there are none.
                         With `ema_decay`, `ema.<weight>` is a trained weight's moving average
    tokenizer/           the tokenizer's files; absent if the run had no text
"""

from etils import epath

from maxtrain.runtime.paths import is_remote

ABOUT, WEIGHTS, OPTIMIZER, TOKENIZER = "about", "weights", "optimizer", "tokenizer"


def finished_steps(folder: epath.Path) -> list[epath.Path]:
    """The checkpoints in a `checkpoints` folder that were written to their end, oldest first."""
    steps = [path for path in folder.iterdir() if path.name.isdigit()] if folder.is_dir() else []
    # An object store cannot rename, so there Orbax marks a whole checkpoint with a file.
    finished = [path for path in steps if not is_remote(path) or (path / "commit_success.txt").exists()]
    return sorted(finished, key=lambda path: int(path.name))

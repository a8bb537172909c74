"""Measure the input pipeline on a dataset and a tokenizer.

    python -m benchmarks.data_rate DATA TOKENIZER [rate] [scale] [step]

rate:  tokens/s of reading, tokenizing and packing, against the tokenizer alone on the same cores.
scale: seconds to the first batch and peak memory, with DATA repeated to 100 MB and to 1 GB of JSON Lines.
step:  seconds per step of the dense workload on DATA, against synthetic data.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ml_collections import FrozenConfigDict

from maxtrain import pyconfig
from maxtrain.data.loader import TrainingData, prepare_tokenizer
from maxtrain.data.order import Cursor, Stream
from maxtrain.data.sources import Selection
from maxtrain.data.tokenizers import load_tokenizer

ROWS, LENGTH = 8, 2048
SAMPLE_CHARACTERS = 24 << 20
REPEATS = 3


def configure(data: str, tokenizer: str) -> FrozenConfigDict:
    keys = {
        "dataset_path": data,
        "tokenizer_path": tokenizer,
        "max_target_length": LENGTH,
        "num_epoch": 10**6,
    }
    return pyconfig.initialize(
        ["data_rate", "base.yml"], vocab_size=load_tokenizer(tokenizer).vocab_size, **keys
    )


def sample(config: FrozenConfigDict) -> list[str]:
    """The first documents that training would see, starting over if the data is small."""
    texts, size = [], 0
    for _, text in Stream(0, 1, seed=0).read(Selection(config, evaluation=False).open()[0][0], Cursor()):
        texts.append(text)
        if (size := size + len(text)) > SAMPLE_CHARACTERS:
            break
    return texts


def rate(data: str, tokenizer_path: str) -> None:
    config = configure(data, tokenizer_path)
    tokenizer, texts = prepare_tokenizer(config), sample(config)
    alone, pipeline = [], []
    for _ in range(REPEATS):
        start = time.perf_counter()
        chunks = (texts[at : at + 1000] for at in range(0, len(texts), 1000))
        tokens = sum(len(ids) for chunk in chunks for ids in tokenizer.encode_batch(chunk))
        alone.append(tokens / (time.perf_counter() - start))

        start, steps = time.perf_counter(), tokens // (ROWS * LENGTH)
        with contextlib.closing(
            TrainingData(config, tokenizer, batch_size=ROWS, rows=range(ROWS))
        ) as batches:
            tokens = sum((batch["segment_ids"] > 0).sum() for batch in itertools.islice(batches, steps))
            pipeline.append(tokens / (time.perf_counter() - start))
    ours, theirs = statistics.median(pipeline), statistics.median(alone)
    print(f"rate: pipeline {ours:,.0f} tokens/s, tokenizer alone {theirs:,.0f}: {ours / theirs:.0%}")


def first_batches(data: str, tokenizer_path: str) -> str:
    import grain  # noqa: F401  It imports JAX, which a run has done by now.

    config, position, seconds = configure(data, tokenizer_path), None, []
    for _ in "fresh", "resumed":
        start = time.perf_counter()
        batches = TrainingData(
            config, prepare_tokenizer(config), batch_size=ROWS, rows=range(ROWS), position=position
        )
        next(batches)
        seconds.append(time.perf_counter() - start)
        for _ in range(300):
            next(batches)
        position = batches.position()
        batches.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return f"first batch in {seconds[0]:.2f} s, on resuming in {seconds[1]:.2f} s, peak memory {peak} MB"


def scale(data: str, tokenizer_path: str) -> None:
    lines = "".join(
        json.dumps({"text": text}) + "\n" for text in sample(configure(data, tokenizer_path))[:1000]
    )
    for megabytes in 100, 1000:
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(itertools.repeat(lines, round(megabytes * 10**6 / len(lines))))
            file.flush()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(
                    f"scale: {megabytes} MB:",
                    process.submit(first_batches, file.name, tokenizer_path).result(),
                )


def step_seconds(*keys: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        run = ["dense.yml", "steps=35", f"base_output_directory={folder}", f"metrics_file={metrics}"]
        command = [sys.executable, "-m", "maxtrain.train", *run, *keys]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = metrics.read_text().splitlines()[5:]
    # The mean, since the median would hide the steps during which a chunk is tokenized.
    return statistics.mean(json.loads(row)["perf/step_time_seconds"] for row in rows)


def step(data: str, tokenizer_path: str) -> None:
    vocabulary = f"vocab_size={-(-load_tokenizer(tokenizer_path).vocab_size // 128) * 128}"
    kinds = ["dataset_type=", f"dataset_path={data}", f"tokenizer_path={tokenizer_path}"], []
    runs = [[step_seconds(vocabulary, *keys) for keys in kinds] for _ in range(2)]
    real, synthetic = map(min, zip(*runs, strict=True))
    print(f"step: real text {real:.4f} s, synthetic {synthetic:.4f} s: {real / synthetic - 1:+.1%}")


def main() -> None:
    measures = {"rate": rate, "scale": scale, "step": step}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="as dataset_path")
    parser.add_argument("tokenizer", help="as tokenizer_path")
    parser.add_argument("measures", nargs="*", default=list(measures), help="all of them by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(measures):
        parser.error(f"there is no measure {unknown.pop()}")
    for name in arguments.measures:
        measures[name](arguments.data, arguments.tokenizer)


if __name__ == "__main__":
    main()

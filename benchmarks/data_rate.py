"""Measure the input pipeline on a dataset and a tokenizer.

    python -m benchmarks.data_rate DATA TOKENIZER [rate] [read] [scale] [step]

rate:  tokens/s of reading, tokenizing and packing, against the tokenizer alone on the same cores.
read:  MB of text a CPU second, read and shuffled but not tokenized, from 50 MB of DATA in each format.
scale: seconds to the first batch and peak memory, with DATA repeated to 100 MB and to 1 GB of JSON Lines.
step:  seconds per step of a tiny model on DATA, against synthetic data.
"""

import argparse
import contextlib
import csv
import gzip
import itertools
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from ml_collections import FrozenConfigDict

from maxtrain import cli, pyconfig
from maxtrain.data.batches import count_streams
from maxtrain.data.loader import TrainingData, open_sources, prepare_tokenizer
from maxtrain.data.order import Cursor, Stream, host_streams
from maxtrain.data.tokenizers import load_tokenizer
from maxtrain.runtime import allocator

ROWS, LENGTH = 8, 2048
SAMPLE_CHARACTERS = 24 << 20
REPEATS = 3
STEPS = 120
STEP_BYTES = 512 << 20  # Ample for the temporaries of a tiny step.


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
    for _, text in Stream(0, 1, seed=0).read(open_sources(config)[0], Cursor()):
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


def write_formats(folder: Path, texts: list[str]) -> None:
    import pyarrow
    from pyarrow import parquet

    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode(), compresslevel=1))
    parquet.write_table(pyarrow.table({"text": texts}), folder / "a.parquet", row_group_size=1000)
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])


def read(data: str, tokenizer_path: str) -> None:
    import grain  # noqa: F401  It imports JAX, which a run has done by now.

    texts = sample(configure(data, tokenizer_path)) * 2
    megabytes = sum(map(len, texts)) / 1e6
    with tempfile.TemporaryDirectory() as folder:
        write_formats(Path(folder), texts)
        for path, batch_size in itertools.product(sorted(Path(folder).iterdir()), (8, 512)):
            (source,) = open_sources(configure(str(path), tokenizer_path))
            count = count_streams([source], batch_size)
            streams = host_streams(range(count), count, 0, [source], wide=True)
            start = time.process_time()
            for _ in itertools.zip_longest(*(stream.read(source, Cursor(), 1) for stream in streams)):
                pass
            speed = megabytes / (time.process_time() - start)
            print(f"read: {path.name}, batch {batch_size}, {count} streams: {speed:.0f} MB/s")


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
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                print(
                    f"scale: {megabytes} MB:",
                    worker.submit(first_batches, file.name, tokenizer_path).result(),
                )


def step_times(**keys: object) -> Iterator[float]:
    """The seconds of each step of a tiny model, the wait for its batch included."""
    config = pyconfig.initialize(["data_rate", "base.yml"], tiny=True, **keys)
    cli.start(config)
    import jax

    from maxtrain.config.building import mesh_for
    from maxtrain.training.assembly import build_step
    from maxtrain.training.feeds import LoaderFeed
    from maxtrain.training.prefetch import Prefetcher

    step = build_step(config, mesh_for(config))
    compiled = step.lower().compile()
    state = step.fresh_state(step.blueprint.initialize(0))
    feed = LoaderFeed(config, step.objective.format, prepare_tokenizer(config), step.batch, position=None)
    with contextlib.closing(feed):
        batches = Prefetcher(step.batch, step.objective, step.blueprint.run)
        batches.start(feed.read)
        for index in itertools.count():
            began = time.perf_counter()
            batch = batches.take(read_ahead=True).batch
            state, _ = jax.block_until_ready(compiled(state, {}, batch, np.int32(index), np.float32(1e-3)))
            yield time.perf_counter() - began


def step(data: str, tokenizer_path: str) -> None:
    """The two runs take turns, step by step, so that the machine's drift falls on both."""
    vocab_size = load_tokenizer(tokenizer_path).vocab_size
    runs = zip(
        step_times(vocab_size=vocab_size, dataset_path=data, tokenizer_path=tokenizer_path, num_epoch=10**6),
        step_times(vocab_size=vocab_size, dataset_type="synthetic"),
        strict=True,
    )
    next(runs)  # Compiles both.
    with allocator.reusing_memory(STEP_BYTES):
        # The mean, since the median would hide the steps during which a chunk is tokenized.
        real, synthetic = np.mean(list(itertools.islice(runs, 5, 5 + STEPS)), axis=0)
    print(f"step: real text {real:.4f} s, synthetic {synthetic:.4f} s: {real / synthetic - 1:+.1%}")


def main() -> None:
    measures = {"rate": rate, "read": read, "scale": scale, "step": step}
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

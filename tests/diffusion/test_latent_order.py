"""Which examples the steps get: across epochs, buckets, hosts and resumes."""

import collections
import json
import types

import numpy as np
import pytest

from maxtrain.data.latents.order import Order, Shuffling
from maxtrain.data.latents.sizes import Size
from maxtrain.data.position import OtherData, OtherOrder
from tests.diffusion.data_support import open_data, read_steps, wan, wan_record, write_records

SIZES = [(3, 8, 8)] * 7 + [(1, 4, 12)] * 3 + [(2, 8, 4)]


def numbered(numbers):
    """A record's latents all hold its number, plus one."""
    records = [wan_record(number, SIZES[number % len(SIZES)]) for number in numbers]
    for number, record in zip(numbers, records, strict=True):
        record["latents"][:] = number + 1
    return records


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("records") / "a.tfrec", numbered(range(len(SIZES))))


def numbers_in(steps):
    return [[int(row) - 1 for row in batch["latents"][:, 0, 0, 0, 0] if row] for batch, _ in steps]


def test_every_example_comes_once_an_epoch_and_a_step_holds_one_size(path):
    data = open_data(wan(dataset_path=path, num_epoch=3))
    steps = read_steps(data, 4)
    numbers = numbers_in(steps)
    assert collections.Counter(np.concatenate(numbers)) == dict.fromkeys(range(11), 3)
    assert len(steps) == 6 + 3 + 1  # 21, 9 and 3 examples, in fours
    assert {SIZES[step[0]] for step in numbers[:6]} == set(SIZES)
    for (batch, _), step in zip(steps, numbers, strict=True):
        assert [tuple(size) for size in batch["size"][: len(step)]] == [SIZES[step[0]]] * len(step)
        assert np.count_nonzero(batch["latents"]) == len(step) * 3 * np.prod(SIZES[step[0]])
        assert len(set(batch["example"][: len(step)])) == len(step)


def test_the_seed_and_the_epoch_change_the_order_and_their_number_does_not(path):
    def largest_bucket(**keys):
        steps = read_steps(open_data(wan(dataset_path=path, **keys)), 7)
        return [step for step in numbers_in(steps) if step[0] < 7]

    first, second = largest_bucket(num_epoch=2)
    assert largest_bucket() == [first]
    assert first != second
    assert largest_bucket(data_shuffle_seed=1)[0] not in (first, second)
    assert largest_bucket(enable_data_shuffling=False) == [list(range(7))]


def test_data_without_end_fills_batches_that_are_larger_than_it(path):
    steps = read_steps(open_data(wan(dataset_path=path, num_epoch=-1)), 16, most=22)
    assert all(len(set(batch["example"])) == 16 for batch, _ in steps)
    assert collections.Counter(np.concatenate(numbers_in(steps))) == dict.fromkeys(range(11), 32)


def test_hosts_read_their_own_rows_of_the_same_batches(path, monkeypatch):
    data = open_data(wan(dataset_path=path, num_epoch=2, caption_dropout_rate=0.5))
    whole = read_steps(data, 4)
    read = []
    reader = data._dataset.read
    monkeypatch.setattr(data._dataset, "read", lambda *draw: read.append(draw) or reader(*draw))
    hosts = [read_steps(data, 4, rows) for rows in (range(1), range(1, 4))]
    assert len(read) == 22
    for (batch, position), *shares in zip(whole, *hosts, strict=True):
        assert all(own == position for _, own in shares)
        for name, values in batch.items():
            np.testing.assert_array_equal(np.concatenate([rows[name] for rows, _ in shares]), values)


def test_a_resume_goes_on_exactly_and_misses_nothing_at_another_batch_size(path):
    data = open_data(wan(dataset_path=path, num_epoch=2))
    steps = read_steps(data, 3)
    position = json.loads(json.dumps(steps[3][1]))
    np.testing.assert_equal(read_steps(data, 3, position=position), steps[4:])
    others = numbers_in(steps[:4] + read_steps(data, 5, position=position))
    assert collections.Counter(np.concatenate(others)) == dict.fromkeys(range(11), 2)


def test_a_resume_tells_mended_data_from_other_data_and_another_order(path, tmp_path, caplog):
    _, position = read_steps(open_data(wan(dataset_path=path)), 2)[2]

    def resumed(numbers, **keys):
        other = write_records(tmp_path / "other.tfrec", numbered(numbers))
        return read_steps(open_data(wan(dataset_path=other, **keys)), 2, position=position)

    assert len(resumed(range(11))) == 4
    assert "The data changed" not in caplog.text
    assert len(resumed([11, *range(1, 11)])) == 4
    assert "mended" in caplog.text
    with pytest.raises(OtherData, match="other data"):
        resumed(range(11, 22))
    with pytest.raises(OtherOrder, match="data_shuffle_seed=0, not 5"):
        resumed(range(11), data_shuffle_seed=5)


def test_dropped_captions_are_zeros_in_records_and_evaluation_keeps_all(path):
    config = wan(dataset_path=path, num_epoch=-1, caption_dropout_rate=0.25)
    texts = np.concatenate([batch["text"] for batch, _ in read_steps(open_data(config), 100, most=4)])
    assert 70 < np.count_nonzero(~texts.any(axis=(1, 2))) < 130  # 100, with a deviation of 8.7

    batches = list(open_data(config, evaluation=True).evaluation_batches(None, 4, range(4)))
    rows = {
        name: np.concatenate([batch[name][batch["documents"]] for batch in batches]) for name in batches[0]
    }
    assert sorted(rows["example"]) == list(range(11))
    np.testing.assert_array_equal(rows["example"] + 1, rows["latents"][:, 0, 0, 0, 0])
    assert rows["text"].any(axis=(1, 2)).all()


def test_synthetic_rows_are_standard_normals_that_no_step_repeats():
    steps = read_steps(open_data(wan(dataset_type="synthetic", text_dim=4096)), 40, most=3)
    for name in ("latents", "text"):
        rows = np.concatenate([batch[name] for batch, _ in steps])
        assert len({row.tobytes() for row in rows}) >= (120 if name == "latents" else 115)
        assert abs(rows.mean()) < 0.03
        assert abs(rows.std() - 1) < 0.03


def test_one_picture_of_a_rare_shape_does_not_fill_an_early_step():
    sizes = [Size(1, 2, 2)] * 80 + [Size(1, 1, 2)]
    dataset = types.SimpleNamespace(sizes=sizes, buckets=(sizes[0], sizes[-1]))
    order = Order(dataset, Shuffling(True, 0), None, batch_size=8)
    drawn, turns = [0, 0], []
    for _ in range(81):
        draws, drawn = order.next_step(drawn, range(8))
        turns.append(draws[0].example == 80)
    assert (turns.index(True), drawn, order.late_examples()) == (40, [640, 8], 1)

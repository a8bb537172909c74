"""The loop runs a step ahead, and loses nothing by it. Events are compared by order, never by time."""

import json
import os
import signal
import threading

import jax
import numpy as np
import pytest
from etils import epath

from maxtrain import load_model
from maxtrain.api import Callback
from maxtrain.checkpoints.format import open_checkpoint
from maxtrain.errors import CheckpointError, ConfigError, DataError, Diverged, Interrupted
from maxtrain.runtime import process
from maxtrain.training.batches import BatchLayout
from maxtrain.training.callbacks import metrics
from maxtrain.training.loop import Loop
from tests.extending.support import ROWS, Numbered, fit, points, regression, saved_steps
from tests.support import read_metrics

EMPTY = points(0) | {"weight": np.zeros(ROWS, "f")}
NOT_A_NUMBER = points(0) | {"y": np.full(ROWS, np.nan, "f")}


@pytest.fixture
def events(monkeypatch):
    """Notes when a batch goes to the devices, a step is dispatched, and anything waits for its results."""
    noted, steps_of = [], {}
    to_devices, run = BatchLayout.to_devices, Loop.run

    def place(layout, rows):
        noted.append(f"place {sum(event.startswith('place') for event in noted)}")
        return to_devices(layout, rows)

    def run_noting(loop, steps):
        def dispatch(state, ready, step, real=loop.dispatch):
            assert all(isinstance(x, jax.Array) for x in ready.batch.values())
            noted.append(f"dispatch {step}")
            results = real(state, ready, step)
            steps_of.update({id(x): (step, x) for x in jax.tree.leaves(results)})
            return results

        loop.dispatch = dispatch
        return run(loop, steps)

    def noting(wait):
        def noted_wait(tree):
            steps = {steps_of[id(x)][0] for x in jax.tree.leaves(tree) if id(x) in steps_of}
            noted.extend(f"wait {step}" for step in steps)
            return wait(tree)

        return noted_wait

    monkeypatch.setattr(BatchLayout, "to_devices", place)
    monkeypatch.setattr(Loop, "run", run_noting)
    for name in ("device_get", "block_until_ready"):
        monkeypatch.setattr(jax, name, noting(getattr(jax, name)))
    return noted


class Noting(Callback):
    def __init__(self, events, holds=()):
        self.events, self.holds = events, holds

    def on_step(self, step, metrics):
        self.events.append(f"report {step}")

    def wants_state(self, step):
        return step in self.holds

    def on_state(self, step, state, position):
        assert not any(x.is_deleted() for x in jax.tree.leaves(state))
        self.events.append(f"state {step} at {position['next']}")


def test_the_next_step_is_dispatched_with_its_batch_in_place_before_a_step_is_waited_for(tmp_path, events):
    config = regression(tmp_path, steps=4, enable_checkpointing=False)
    fit(config, feed=Numbered(events=events), callbacks=[Noting(events)])
    assert events == [
        *("fetch 0", "place 0", "fetch 1", "place 1", "dispatch 0"),
        *("fetch 2", "place 2", "dispatch 1", "wait 0", "report 0"),
        *("fetch 3", "place 3", "dispatch 2", "wait 1", "report 1"),
        *("dispatch 3", "wait 2", "report 2"),
        *("wait 3", "report 3"),
    ]


def test_only_a_step_whose_state_is_wanted_is_waited_for_at_once(tmp_path, events):
    config = regression(tmp_path, steps=4, enable_checkpointing=False)
    fit(config, feed=Numbered(events=events), callbacks=[Noting(events, holds=[1])])
    assert [event for event in events if not event.startswith(("place", "wait"))] == [
        *("fetch 0", "fetch 1", "dispatch 0", "fetch 2", "dispatch 1", "report 0"),
        *("fetch 3", "report 1", "state 1 at 2"),
        *("dispatch 2", "dispatch 3", "report 2", "report 3"),
    ]


def test_a_feed_that_must_not_be_read_ahead_sees_each_state_first(tmp_path):
    events = []
    feed = Numbered(events=events)
    feed.read_ahead = False
    fit(regression(tmp_path, steps=2), feed=feed, callbacks=[Noting(events, holds=range(2))])
    assert events == ["fetch 0", "report 0", "state 0 at 1", "fetch 1", "report 1", "state 1 at 2"]


def test_the_processes_wait_for_each_other_no_more_often_in_a_longer_run(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(process, "gather", lambda value: calls.append(value) or [value])
    counts = []
    for steps in (3, 12):
        fit(regression(tmp_path / str(steps), steps=steps))
        counts.append(len(calls))
        calls.clear()
    assert counts[0] == counts[1]


def test_steps_go_on_while_an_upload_hangs_and_its_checkpoint_waits_for_it(tmp_path, monkeypatch):
    """The folder is taken for an object store, whose uploads hang until the last step has been reported."""
    released, write_bytes, seen = threading.Event(), type(epath.Path(tmp_path)).write_bytes, {}

    def hang(path, data):
        assert path.suffix == ".draft" or released.wait(timeout=600)  # A draft is a local file.
        return write_bytes(path, data)

    class Release(Callback):
        def on_step(self, step, row):
            if step == 5:
                seen.update(saved=saved_steps(tmp_path), uploaded=(tmp_path / "run/metrics.jsonl").exists())
                released.set()

    monkeypatch.setattr(metrics, "is_remote", lambda path: True)
    monkeypatch.setattr(type(epath.Path(tmp_path)), "write_bytes", hang)
    fit(regression(tmp_path, steps=6, log_period=1), callbacks=[Release()])
    assert seen == {"saved": [], "uploaded": False}
    assert saved_steps(tmp_path) == [0, 5]
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == list(range(6))


def test_a_row_that_cannot_be_written_fails_the_run(tmp_path, monkeypatch):
    def full(writer, row):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(metrics.MetricsWriter, "_write", full)
    with pytest.raises(CheckpointError, match=r"metrics\.jsonl: No space left"):
        fit(regression(tmp_path, steps=2, enable_checkpointing=False))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_the_losses_are_those_of_a_plain_loop(tmp_path, microbatches):
    keys = {"per_device_batch_size": ROWS // microbatches, "gradient_accumulation_steps": microbatches}
    config = regression(tmp_path, steps=5, opt_type="sgd", enable_checkpointing=False, **keys)
    uneven = {n: points(n) | {"weight": np.float32([0.1, 0.2, 0, 0.3])} for n in range(5)}
    model = load_model(config)
    kernel, bias, expected = np.array(model.kernel[...])[:, 0], 0.0, []
    for batch in uneven.values():
        errors = batch["x"] @ kernel + bias - batch["y"]
        shares = batch["weight"] / 0.6
        expected.append([shares @ errors**2, shares @ errors, 0.6])
        kernel, bias = kernel - 0.05 * 2 * (shares * errors) @ batch["x"], bias - 0.05 * 2 * shares @ errors

    rows = fit(config, feed=Numbered(uneven)).rows
    found = [[row[f"learning/{name}"] for name in ("loss", "error", "total_weights")] for row in rows]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert rows == read_metrics(tmp_path / "run")
    assert rows[0]["perf/per_device_tflops"] == pytest.approx(3 * 2 * 3 * ROWS / 1e12)


@pytest.mark.parametrize("step", [3, 4])
def test_a_state_that_is_not_finite_is_never_saved_or_handed_out(tmp_path, step):
    events = []
    with pytest.raises(Diverged, match=f"nan at step {step}.*last good checkpoint is step 2"):
        config = regression(tmp_path, steps=9, checkpoint_period=2)
        fit(config, feed=Numbered({step: NOT_A_NUMBER}), callbacks=[Noting(events, holds=[4])])
    assert saved_steps(tmp_path) == [0, 2]
    assert events == [f"report {number}" for number in range(step + 1)]
    assert read_metrics(tmp_path / "run")[-1]["step"] == step


def test_without_abort_on_nan_loss_the_run_goes_on_and_still_saves_nothing_broken(tmp_path, caplog):
    config = regression(tmp_path, steps=4, checkpoint_period=2, abort_on_nan_loss=False)
    assert fit(config, feed=Numbered({1: NOT_A_NUMBER})).results["steps"] == 4
    assert saved_steps(tmp_path) == [0]
    assert "Step 2 is not saved" in caplog.text and "Step 3 is not saved" in caplog.text


def test_a_batch_with_nothing_to_count_changes_nothing(tmp_path):
    batches = [points(number) for number in range(3)]
    plain = fit(regression(tmp_path / "a", steps=9), feed=batches)
    with_gaps = fit(regression(tmp_path / "b", steps=9), feed=[EMPTY, batches[0], EMPTY, *batches[1:], EMPTY])
    assert with_gaps.losses == plain.losses and plain.results["steps"] == 3
    jax.tree.map(np.testing.assert_array_equal, with_gaps.state, plain.state)
    with pytest.raises(DataError, match="100 batches in a row"):
        fit(regression(tmp_path / "c", steps=9), feed=[EMPTY] * 200)


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, step, metrics):
        if step == self.step:
            self.action()


class MeasuresText(Callback):
    def wants_state(self, step):
        return step == 2

    def measure(self, step, state):
        return {"sample": "hello"}


def interrupt():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("own", "error", "last"),
    [
        ({"callbacks": [At(2, interrupt)]}, Interrupted, 3),  # step 3 was under way
        ({"callbacks": [At(2, lambda: 1 / 0)]}, ZeroDivisionError, 3),
        ({"callbacks": [At(2, lambda: open_checkpoint("absent"))]}, CheckpointError, 3),
        ({"callbacks": [MeasuresText()]}, ConfigError, 2),
        ({"feed": Numbered({3: KeyError("lost")})}, KeyError, 2),
    ],
    ids=[
        "a signal",
        "a failing callback",
        "one that fails as a save would",
        "a wrong figure",
        "a failing feed",
    ],
)
def test_however_a_run_stops_its_steps_are_saved_and_it_resumes_exactly(tmp_path, own, error, last):
    with pytest.raises(error):
        fit(regression(tmp_path, steps=7), **own)
    assert saved_steps(tmp_path) == [0, last]
    about = json.loads((tmp_path / f"run/checkpoints/{last}/about/metadata").read_text())
    assert about["data_position"]["feeds"] == [{"next": last + 1}]
    fit(regression(tmp_path, steps=7))
    unbroken = fit(regression(tmp_path / "unbroken", steps=7, enable_checkpointing=False))
    assert [row["learning/loss"] for row in read_metrics(tmp_path / "run")] == unbroken.losses


def test_a_callback_adds_a_figure_to_the_row_and_stops_the_run_on_it(tmp_path):
    class EarlyStop:
        done = False

        def wants_state(self, step):
            return step % 2 == 1

        def measure(self, step, state):
            return {"eval/bias": state.trained["bias"][0]}

        def on_step(self, step, metrics):
            self.done = step >= 3 and "eval/bias" in metrics

        def wants_stop(self):
            return self.done

    watch = fit(regression(tmp_path, steps=99), callbacks=[EarlyStop()])
    assert watch.results["steps"] == 4 and saved_steps(tmp_path) == [0, 3]
    assert read_metrics(tmp_path / "run")[3]["eval/bias"] == watch.state.trained["bias"][0] != 0


def test_what_is_no_callback_is_refused(tmp_path):
    class NeverCalled(Callback):
        def on_state(self, step, state, position):
            raise AssertionError

    for wrong, words in (print, "not a callback"), (Noting, "not a callback"), (NeverCalled(), "wants_state"):
        with pytest.raises(ConfigError, match=words):
            fit(regression(tmp_path, steps=1), callbacks=[wrong])

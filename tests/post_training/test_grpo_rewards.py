"""The built-in rewards, and how a user's own are called and checked."""

import random
from fractions import Fraction

import pytest

from maxtrain.config.saving import to_yaml
from maxtrain.data.prompts import Prompt
from maxtrain.errors import ConfigError, DataError
from maxtrain.objectives.rl.answers import is_same_answer, value_of
from maxtrain.objectives.rl.rewards import Completion, Rewards
from tests.post_training.grpo_support import rl

OWN = """
import numpy as np

def for_maxtext(prompts, completions, tmvp_config, **kwargs):
    assert prompts == ["<user>Hi"] * 2 and kwargs["level"] == [3, 3]
    return [tmvp_config.reward_exact_answer * len(text) for text in completions]

def for_trl(prompts, completions, level, log_metric, **kwargs):
    assert prompts[0] == [{"role": "user", "content": "Hi"}]
    log_metric("seen", 2)
    return [None if reply[0]["content"] == "a" else one for reply, one in zip(completions, level)]

async def waits(completion_ids):
    return np.array([10 * ids[0] for ids in completion_ids], np.float32)

def raises(**kwargs): return {}["key"]
def nan(**kwargs): return [0, float("nan")]
def short(**kwargs): return [1]
def forgets(**kwargs): pass
def words(**kwargs): return ["1", "2"]
def abstains(**kwargs): return [1, None]
def wants_more(completions, truth): return [1, 1]
"""
CHAT = Prompt([1], "<user>Hi", [{"role": "user", "content": "Hi"}], {"level": 3})
COMPLETIONS = [Completion(CHAT, "a", [1]), Completion(CHAT, "bc", [2, 3])]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    file = tmp_path_factory.mktemp("rewards") / "own.py"
    file.write_text(OWN)
    return lambda names: Rewards(rl(reward_functions_path=file, reward_functions=names))


def test_the_built_in_rewards():
    cases = [
        ("<reasoning>5 and 6</reasoning>\n<answer>1,072</answer>", "So 3 + 4.\n#### 1072", 1.1),
        ("<reasoning>72</reasoning><answer>71</answer> or 72", "#### 72", 0.1),
        ("<answer>72</answer><reasoning>so</reasoning>", "72", 1),
        ("<reasoning>so</reasoning><answer> </answer>", "72", 0),
        ("<answer>1</answer><answer>$18.00 a day</answer>", 18, 1),
        ("<answer>17 or 18</answer>", 18, 0),
        ("<answer>2\\pi</answer>", 2, 0),
        ("<answer>x = \N{MINUS SIGN}3</answer>", "-3", 1),
        ("<answer>3</answer>", "-3", 0),
        ("<answer>1/0</answer>", "1", 0),
        ("<answer>6*7</answer>", "42", 0),
        ("<answer>Paris.</answer>", ["Lutetia", "paris"], 1),
        ("So \\boxed{-\\frac{3}{4}}, by step 2", -0.75, 1),
        ("\\boxed{\\sqrt{2}}", "It is \\boxed{ \\sqrt{2} }.", 1),
        ("#### 0\nQuestion 2", 0, 1),
        ("It costs 10-4, which is 6.", "6", 1),
        ("0.00001", 1e-5, 1),
        ("9" * 5000, "9", 0),
        ("<answer>CO2</answer>", "H2O", 0),
        ("<answer>5</answer>", "5 million", 0),
        ("<answer>3 PM</answer>", "3 pm", 1),
        ("", "0", 0),
    ]
    completions = [Completion(Prompt([1], "", None, {"answer": truth}), text, []) for text, truth, _ in cases]
    scores = Rewards(rl(reward_functions_path="", reward_functions=""))(completions, 0)
    assert scores.totals() == [reward for _, _, reward in cases]


def test_every_spelling_of_a_number_has_its_value_and_no_text_raises():
    draw = random.Random(0)
    for _ in range(300):
        cents = draw.randrange(-(10**9), 10**9)
        for spelling in (
            f"{cents / 100:,.2f}",
            f" {cents / 100:.3f}.",
            f"{cents}/100",
            f"\\frac{{{cents}}}{{100}}",
        ):
            assert value_of(spelling) == Fraction(cents, 100), spelling
        noise = "".join(draw.choices("0019,./- =$\\{}x٣", k=draw.randrange(9)))
        assert is_same_answer(noise, noise)


def test_functions_written_for_maxtext_and_for_trl_add_up(own):
    scores = own("for_maxtext, for_trl,waits")(COMPLETIONS, 0)
    assert scores.rewards == {"for_maxtext": [1, 2], "for_trl": [None, 3], "waits": [10, 20]}
    assert scores.totals() == [11, 25] and scores.figures == {"seen": 2}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", r"raises failed at .*own.py, line 16: KeyError"),
        ("nan", "gave nan, which is no finite number, for the completion 'bc'"),
        ("short", "gave 1 numbers for 2 completions"),
        ("forgets", "must give a number for each completion, not None"),
        ("words", "gave '1', which is no finite number"),
        ("abstains", "gave None for the completion 'bc'"),
        ("wants_more", "missing a required argument: 'truth'"),
    ],
)
def test_a_bad_reward_is_named(own, name, message):
    with pytest.raises(DataError, match=message):
        own(name)(COMPLETIONS, 0)


def test_a_reward_that_cannot_be_found_is_named(own):
    with pytest.raises(ConfigError, match=r"has no function absent\. It has: abstains"):
        own("absent")
    with pytest.raises(ConfigError, match="needs reward_functions,"):
        own("")
    with pytest.raises(ConfigError, match=r"reward_functions_path \S*absent\.py does not exist"):
        Rewards(rl(reward_functions_path="absent.py"))


def test_a_stored_run_does_not_import_its_rewards(tmp_path):
    from maxtrain import pyconfig

    (tmp_path / "config.yml").write_text(to_yaml(rl()))
    with pytest.raises(ConfigError, match="A stored run never imports code"):
        Rewards(pyconfig.initialize(["test", tmp_path / "config.yml"]))

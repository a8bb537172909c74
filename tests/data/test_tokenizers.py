import io
import json
import subprocess
import sys

import pytest
import sentencepiece
from ml_collections import FrozenConfigDict

from maxtrain.data.loader import prepare_tokenizer
from maxtrain.data.readers import builtin
from maxtrain.data.tokenizers import TokenizerSettings, load_tokenizer, with_special_tokens
from maxtrain.data.tokenizers.chat import ChatTemplate
from maxtrain.errors import ConfigError, DataError
from tests.data import support
from tests.data.support import configure, pairs_in, train, write_jsonl
from tests.data.tokenizer_files import VOCABULARY, auto_tokenizer, write_hugging_face, write_ranks
from tests.support import ROOT, tiny

TEXTS = [
    "the cat sat",
    "  two\n\n\tlines \r\n",
    "naïve 日本語 🙂 12345",
    "<s> is text </s>",
    "it's THE end.  ",
    "",
]
KINDS = ["trained", "unigram", "tiktoken", "bytes"]


@pytest.fixture(scope="module")
def prose():
    return [record.content for record in builtin.corpus(held_out=True).records(0)]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory, prose):
    folder, model = tmp_path_factory.mktemp("tokenizers"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(prose[:9]).splitlines()),
        model_writer=model,
        vocab_size=500,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "unigram").write_bytes(model.getvalue())
    ranks = write_ranks(folder / "tiktoken")
    config = configure(write_jsonl(folder / "a.jsonl", prose), tokenizer_type="", vocab_size=700)
    loaded = {
        "unigram": load_tokenizer(folder / "unigram"),
        "tiktoken": TokenizerSettings(str(ranks), "", "", tiktoken_encoding="llama3").load(),
    }
    auto_tokenizer()
    return {"trained": prepare_tokenizer(config), "bytes": load_tokenizer("", "bytes"), **loaded}


@pytest.mark.parametrize("kind", ["trained", "tiktoken", "bytes"])
def test_text_survives_encoding(tokenizers, kind):
    tokenizer = tokenizers[kind]
    for text in TEXTS:
        ids = with_special_tokens(tokenizer, tokenizer.encode(text), True, True)
        assert tokenizer.decode([*ids, tokenizer.vocab_size, 10**6]) == text


def test_llama_3s_special_tokens_follow_the_ranks(tokenizers):
    tokenizer = tokenizers["tiktoken"]
    assert tokenizer.encode("the cat") == [258, 261]
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (263, 264, 263 + 256)
    assert tokenizer.stop_ids == {264, 263 + 8, 263 + 9}


@pytest.mark.parametrize("way", ["save", "export"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_written_tokenizer_loads_as_it_was(tokenizers, kind, way, tmp_path):
    tokenizer = tokenizers[kind]
    getattr(tokenizer, way)(tmp_path / "new")
    loaded = load_tokenizer(str(tmp_path / "new"))
    assert loaded.encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS)
    for name in "vocab_size", "bos_id", "eos_id", "adds_bos", "adds_eos", "special_tokens":
        assert getattr(loaded, name) == getattr(tokenizer, name)


def test_a_hugging_face_folder_brings_its_rules(tmp_path):
    settings = {
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "<end>",
        "pad_token": None,
        "chat_template": "hi",
    }
    write_hugging_face(
        tmp_path, ["<s>", "A"], tokenizer_config=settings, generation_config={"eos_token_id": [2]}
    )
    load_tokenizer(tmp_path / "tokenizer.json").save(tmp_path / "saved")
    tokenizer = load_tokenizer(tmp_path / "saved")
    assert tokenizer.encode("a b a b <end>") == [4, 5, 4, 5, 3]
    assert (tokenizer.vocab_size, tokenizer.stop_ids, tokenizer.chat_template) == (6, {2, 3}, "hi")
    assert tokenizer.special_tokens == {"bos_token": "<s>", "eos_token": "<end>"}
    assert with_special_tokens(tokenizer, [4], None, None) == [1, 4]
    assert with_special_tokens(tokenizer, [4], False, True) == [4, 3]


@pytest.mark.parametrize("bos", ["<s>", "</s>"])
def test_n_tokens_become_n_plus_two(tmp_path, bos):
    write_hugging_face(tmp_path, [bos, "A"], tokenizer_config={"bos_token": bos, "eos_token": "</s>"})
    path = write_jsonl(tmp_path / "a.jsonl", ["a b", f"{bos} a b </s>", ""])
    config = configure(path, tokenizer_type="", tokenizer_path=str(tmp_path), enable_data_shuffling=False)
    first = VOCABULARY[bos]
    assert pairs_in(train(config)[0]) == [(first, 4), (4, 5), (5, 2)] * 2 + [(first, 2)]


@pytest.mark.parametrize("text", ["a", "\t", "".join(map(chr, range(0x4E00, 0x5E00))), "x" * 50_000], ids=len)
def test_training_is_quiet_repeatable_and_takes_any_text(tmp_path, capfd, text):
    config = configure(write_jsonl(tmp_path / "a.jsonl", [text]), tokenizer_type="", vocab_size=300)
    for name in "one", "two":
        (tokenizer := prepare_tokenizer(config)).save(tmp_path / name)
    assert (tmp_path / "one/tokenizer.model").read_bytes() == (tmp_path / "two/tokenizer.model").read_bytes()
    assert tokenizer.vocab_size <= 300 and tokenizer.decode(tokenizer.encode(text)) == text
    assert capfd.readouterr() == ("", "")


def test_the_built_in_corpus_outlasts_a_tiny_run():
    config = tiny()
    batches, _ = train(config, batch_size=config.per_device_batch_size, steps=config.steps)
    assert len(batches) == config.steps and batches[-1]["segment_ids"].all()


def test_a_tokenizer_larger_than_the_vocabulary_is_refused():
    with pytest.raises(DataError, match="258 tokens but vocab_size is 256"):
        prepare_tokenizer(configure(vocab_size=256))


def test_with_stored_weights_only_an_id_that_they_lack_is_refused(tmp_path):
    def read(text):
        config = configure(
            write_jsonl(tmp_path / "a.jsonl", [text]), vocab_size=128, add_bos=False, add_eos=False
        )
        return support.train(FrozenConfigDict(config.to_dict() | {"hf_model": "published"}))

    assert read("plain")
    with pytest.raises(DataError, match="258 tokens but vocab_size is 128"):
        read("café")


def test_token_rows_open_no_tokenizer(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [[1, 2]])
    assert prepare_tokenizer(configure(path, tokenizer_type="", tokenizer_path="/missing")) is None


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("missing", "", "no such file"),
        ("", "", "holds no tokenizer.json"),
        ("pointer", "", "not a SentencePiece model"),
        ("ranks", "sentencepiece", "of type tiktoken"),
        ("ranks", "", "neither its pattern nor its special tokens.*tiktoken_encoding"),
    ],
)
def test_a_bad_tokenizer_is_named(tmp_path, name, kind, message):
    (tmp_path / "pointer").write_text("version of a large file")
    (tmp_path / "ranks").write_text("YQ== 0\n")
    with pytest.raises(DataError, match=message):
        load_tokenizer(tmp_path / name, kind)


def test_the_settings_say_whether_a_tokenizer_is_named_and_hide_the_token(tmp_path):
    def settings(**keys):
        return TokenizerSettings.of(configure(**{"tokenizer_type": "", **keys}))

    assert not settings().named and not settings(tokenizer_type="sentencepiece").named
    as_bytes = settings(tokenizer_type="bytes")
    assert as_bytes.named and as_bytes.load().encode("a") == [97]
    by_path = settings(tokenizer_path=str(write_hugging_face(tmp_path, ["A"])), hf_access_token="hf_secret")
    assert by_path.named and by_path.load().encode("a") == [4]
    assert "hf_secret" not in repr(by_path)


CHAT = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def with_template(folder, template):
    settings = {"bos_token": "<s>", "chat_template": template}
    return load_tokenizer(write_hugging_face(folder, ["A"], tokenizer_config=settings))


def test_a_chat_template_gets_the_messages_and_the_special_tokens(tmp_path):
    template = """{{ bos_token }}{% for message in messages %}
      {% generation %}{{ message.role }}={{ message.content | tojson }};{% endgeneration %}
    {% endfor %}{% if add_generation_prompt and tools is none %}next={% endif %}"""
    tokenizer = with_template(tmp_path, template)
    assert ChatTemplate(tokenizer).render(CHAT).text == '<s>user="<é>";assistant="b";'
    assert ChatTemplate(tokenizer).render(CHAT[:1], add_generation_prompt=True).text == '<s>user="<é>";next='


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, ConfigError, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", DataError, "template failed: roles must alternate"),
        ("{% if", DataError, "template failed"),
        ("{{ ''.__class__.__mro__ }}", DataError, "template failed: .*unsafe"),
    ],
)
def test_a_chat_template_that_is_missing_or_fails_is_reported(tmp_path, template, error, message):
    with pytest.raises(error, match=message):
        ChatTemplate(with_template(tmp_path, template)).render(CHAT)


def test_importing_is_light_and_a_folder_with_a_chat_template_loads_neither_pytorch_nor_jax(tmp_path):
    write_hugging_face(tmp_path, ["A"], tokenizer_config={"chat_template": "hi"})
    code = """
import sys, maxtrain.data.loader
from maxtrain.data.tokenizers import chat, load_tokenizer
print(*sys.modules)
tokenizer = load_tokenizer(sys.argv[1])
assert chat.ChatTemplate(tokenizer).render([], add_generation_prompt=True).text == "hi"
print(*sys.modules)
"""
    line = [sys.executable, "-c", code, tmp_path]
    done = subprocess.run(line, capture_output=True, text=True, check=True, cwd=ROOT)
    on_import, on_chat = (set(line.split()) for line in done.stdout.splitlines())
    assert not {"jax", "grain", "pyarrow", "tokenizers", "tensorflow_datasets", "transformers"} & on_import
    assert not {"jax", "torch"} & on_chat
    assert done.stderr == ""


@pytest.mark.torch
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "mixtral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_gives_the_same_ids_from_an_export(tokenizers, prose, kind, model_type, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = tokenizers[kind]
    tokenizer.export(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS + (prose[:9] if kind != "unigram" else []):
        ids = with_special_tokens(tokenizer, tokenizer.encode(text), None, None)
        assert theirs(text).input_ids == ids
        assert theirs.decode(ids, skip_special_tokens=True) == tokenizer.decode(ids)


@pytest.mark.torch
@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_tokenizer_agrees_with_transformers(name, prose):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(name), AutoTokenizer.from_pretrained(name)
    assert (ours.eos_id, ours.chat_template) == (theirs.eos_token_id, theirs.chat_template)
    if ours.chat_template:
        expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
        assert ChatTemplate(ours).render(CHAT, add_generation_prompt=True).text == expected
    for text in TEXTS + prose:
        assert with_special_tokens(ours, ours.encode(text), None, None) == theirs(text).input_ids

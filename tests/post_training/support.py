"""Chat templates of several shapes, and tiny Hugging Face folders that come with them."""

import functools
import json
import re

from maxtrain import pyconfig

SPECIAL_TOKENS = ["<s>", "</s>", "<|start|>", "<|stop|>", "<turn>", "<end_turn>", "<|final|>"]
VOCAB_SIZE = 384

# Each has generation tags around just what is to be trained. `untagged` takes them out.
TEMPLATES = {
    # A default system turn, and a newline after the end of each turn.
    "chatml": (
        "{% if messages[0].role != 'system' %}{{ '<|start|>system\\nBe brief.<|stop|>\\n' }}{% endif %}"
        "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content + '<|stop|>' }}{% endgeneration %}"
        "{% else %}{{ m.content + '<|stop|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
    ),
    # Writes BOS, trims, renames the assistant, and ends a turn with a token that no config file names.
    "trimming": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'assistant' %}{{ '<turn>model\\n' }}"
        "{% generation %}{{ m.content | trim }}<end_turn>{% endgeneration %}"
        "{% else %}{{ '<turn>' + m.role + '\\n' + m.content | trim }}<end_turn>{% endif %}{{ '\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<turn>model\\n' }}{% endif %}"
    ),
    # Only the last reply keeps its reasoning, and it ends with a token of its own.
    "reasoning": (
        "{% for m in messages %}{{ '<|start|>' + m.role + '\\n' }}"
        "{% if m.role != 'assistant' %}{{ m.content }}<|stop|>"
        "{% elif loop.last %}{% generation %}<think>{{ m.reasoning_content }}</think>"
        "{{ m.content }}<|final|>{% endgeneration %}"
        "{% else %}{% generation %}{{ m.content.split('</think>')[-1] }}<|stop|>{% endgeneration %}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    ),
    # Lists the tools, and drops any content beside a call.
    "tools": (
        "{{ bos_token }}{% if tools %}{{ '<turn>tools\\n' + tools | tojson }}<end_turn>{% endif %}"
        "{% for m in messages %}{{ '<turn>' + m.role + '\\n' }}"
        "{% if m.role != 'assistant' %}{{ m.content }}<end_turn>"
        "{% else %}{% generation %}{% for call in m.tool_calls or [] %}"
        "{{ call.function.name }}({{ call.function.arguments | tojson }})"
        "{% else %}{{ m.content }}{% endfor %}"
        "<end_turn>{% endgeneration %}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
    ),
}


def untagged(template):
    return re.sub(r"\{% (end)?generation %\}", "", template)


def turns(*contents):
    """Messages in which the user and the assistant take turns."""
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@functools.cache
def _tokenizer_json():
    """Byte-level BPE that adds BOS to any text, with merges that reach across spaces."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "system\nuser\nassistant\nmodel\nBe brief. What is the answer to this question? It is one or two."
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str()


def write_tokenizer(folder, template=TEMPLATES["chatml"], **settings):
    """A folder for `tokenizer_path`. Its padding is its EOS. With `template=None` it is a base model's."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_tokenizer_json())
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokens, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def chat_tokenizer(template=TEMPLATES["chatml"], **settings):
    """The tokenizer of `write_tokenizer`, made at once: loading a folder asks transformers, for seconds."""
    from maxtrain.data.tokenizers.huggingface import HuggingFaceTokenizer

    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    settings = json.dumps({**tokens, "chat_template": template, **settings})
    files = {"tokenizer.json": _tokenizer_json().encode(), "tokenizer_config.json": settings.encode()}
    return HuggingFaceTokenizer(files, is_resolved=True)


def write_model(folder, template=TEMPLATES["chatml"], seed=0, **settings):
    """A two-layer Llama with random weights and that tokenizer, for `hf_model` and for transformers."""
    import numpy as np
    from safetensors.numpy import save_file

    width, mlp, key_width = 32, 48, 16
    options = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "vocab_size": VOCAB_SIZE,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    layer = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (key_width, width),
        "self_attn.v_proj": (key_width, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    shapes = {
        "model.embed_tokens": (VOCAB_SIZE, width),
        "model.norm": (width,),
        "lm_head": (VOCAB_SIZE, width),
    }
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.15, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    write_tokenizer(folder, template, **settings)
    (folder / "config.json").write_text(json.dumps(options))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def sft_config(**keys):
    """For tests of the data alone."""
    keys = {"max_target_length": 128, "vocab_size": VOCAB_SIZE, **keys}
    return pyconfig.initialize(["test", "sft.yml"], **keys)

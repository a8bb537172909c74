"""Which chat template a command uses: the user's, the tokenizer's own, or a plain one.

The choice is kept on the tokenizer, which a run stores. So a resume, `decode` and `export_hf` get it too.
"""

import dataclasses
import datetime
import json
from collections.abc import Mapping
from typing import Any

from maxtrain.data.tokenizers.chat import ChatTemplate
from maxtrain.data.tokenizers.encoding import EncodingSettings
from maxtrain.data.tokenizers.kinds import ChatChoice, Tokenizer, templates_by_name
from maxtrain.errors import ConfigError
from maxtrain.runtime.paths import absolute
from maxtrain.settings import Settings

__all__ = ["ChatSettings", "choose_for_decoding", "choose_for_training"]

PLAIN_TEMPLATE = """\
{{ bos_token }}{% if tools %}tools:
{{ tools | tojson }}
{% endif %}
{% for message in messages %}
{{ message.role }}:
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}
{{ eos_token if message.role == "assistant" }}
{% endfor %}
{% if add_generation_prompt %}assistant:
{% endif %}"""


@dataclasses.dataclass(frozen=True)
class ChatSettings(Settings):
    """The keys that choose a chat template. The last two say whether a plain one may stand in."""

    chat_template: str
    chat_template_path: str
    chat_template_kwargs: Any
    tiny: bool
    encoding: EncodingSettings

    @property
    def variables(self) -> dict[str, Any]:
        return dict(self.chat_template_kwargs.items())


def choose_for_training(settings: ChatSettings, tokenizer: Tokenizer) -> None:
    """Gives the tokenizer its template, and the day that the template sees for as long as the run lasts."""
    templates = _named_templates(settings) or tokenizer.chat.templates
    is_published = settings.encoding.has_stored_weights and tokenizer.kind != "bytes"
    may_be_plain = settings.tiny or tokenizer.is_invented or not is_published
    if not templates and not tokenizer.chat_templates and may_be_plain:
        templates = {"default": PLAIN_TEMPLATE}
    reads_clock = any("strftime_now" in text for text in (templates or tokenizer.chat_templates).values())
    date = tokenizer.chat.date or datetime.date.today().isoformat()
    _adopt(settings, tokenizer, templates, date if reads_clock else "")


def choose_for_decoding(settings: ChatSettings, tokenizer: Tokenizer) -> None:
    """Gives the tokenizer the template that the keys name, if any, and stops replies at its end of turn."""
    _adopt(settings, tokenizer, _named_templates(settings) or tokenizer.chat.templates, date="")


def is_choice_of(settings: ChatSettings, tokenizer: Tokenizer) -> bool:
    """Whether the tokenizer already has the template and the extras that the keys name."""
    templates = _named_templates(settings) or tokenizer.chat_templates
    return (
        templates == tokenizer.chat_templates
        and settings.variables.items() <= tokenizer.chat.variables.items()
    )


def _adopt(settings: ChatSettings, tokenizer: Tokenizer, templates: Mapping[str, str], date: str) -> None:
    variables = {**tokenizer.chat.variables, **settings.variables}
    tokenizer.adopt_chat(ChatChoice(templates, variables, date))
    if tokenizer.chat_template:
        tokenizer.adopt_chat(tokenizer.chat._replace(stop_ids=ChatTemplate(tokenizer).stop_ids()))


def _named_templates(settings: ChatSettings) -> dict[str, str]:
    """By name. Empty if the keys give none."""
    if settings.chat_template:
        return {"default": _checked(settings.chat_template, "chat_template")}
    if not settings.chat_template_path:
        return {}
    origin = f"chat_template_path={settings.chat_template_path}"
    try:
        text = absolute(settings.chat_template_path).read_bytes().decode("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Cannot read {origin} as UTF-8 text: {error}") from None
    if not settings.chat_template_path.lower().endswith(".json"):
        return {"default": _checked(text, origin)}
    try:
        templates = templates_by_name(json.loads(text)["chat_template"])
    except (ValueError, KeyError, TypeError):
        templates = {}
    if not templates:
        raise ConfigError(f'{origin} must hold a JSON object such as {{"chat_template": "..."}}.')
    return {name: _checked(template, origin) for name, template in templates.items()}


def _checked(template: Any, origin: str) -> str:
    """A file's name or a template's, such as `chatml`, would otherwise be the text of every conversation."""
    if not isinstance(template, str) or "messages" not in template or "{" not in template:
        raise ConfigError(
            f"{origin} must give the Jinja text of a template that reads `messages`, not {template!r:.60}. "
            "chat_template takes that text, and chat_template_path a file."
        )
    return template

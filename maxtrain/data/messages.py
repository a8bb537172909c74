"""The messages of a conversation, from the ways in which files spell them to the one that templates read.

Every function raises `ValueError` for what is malformed.
"""

import contextlib
import json
import re
from typing import Any

Message = dict[str, Any]  # `role` and `content`; perhaps `tool_calls`, `reasoning_content` and others.

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "environment")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
# What pandas writes for a list of messages in a CSV cell. It is refused, or it would be trained as text.
_PYTHON_MESSAGES = re.compile(
    r"\[\{(?=.*'(role|from)': '(system|user|assistant|human|gpt)')'.*\}\]", re.DOTALL
)


def read_messages(value: Any, column: str) -> list[Message]:
    """A list of messages, or the JSON text of one, as a table's cell holds it."""
    listed = from_json(value, column)
    if not isinstance(listed, list) or not listed:
        raise ValueError(f"{column} must be a list of messages, not {value!r:.60}")
    return [_read_message(item, f"{column}[{index}]") for index, item in enumerate(listed)]


def read_text_or_messages(value: Any, column: str) -> str | list[Message]:
    """For a column that may hold either, such as `prompt` or `chosen`."""
    if isinstance(value, dict):
        return [_read_message(value, column)]
    is_python = isinstance(value, str) and _PYTHON_MESSAGES.fullmatch(value)
    if isinstance(value, list) or spells_messages(value) or is_python:
        return read_messages(value, column)
    return read_text(value, column)


def spells_messages(value: Any) -> bool:
    """Whether it is the JSON text of a list whose items each have a known role, and content or calls."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return False
    try:
        listed = json.loads(value)
    except json.JSONDecodeError:
        return False
    return bool(listed) and all(_is_message(item) for item in listed)


def read_text(value: Any, column: str) -> str:
    """Text. A number is taken for its digits, since JSON and Parquet keep a numeric answer as one."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise ValueError(f"{column} must be text, not {value!r:.60}")
    return str(value)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """The JSON schemas of the tools that a conversation offers, or None if it offers none."""
    listed = from_json(value, "tools") if value else None
    if not listed:
        return None
    tools = [from_json(tool, "tools") for tool in listed] if isinstance(listed, list) else [listed]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"tools must be a list of JSON schemas, not {value!r:.60}")
    return tools


def from_json(value: Any, name: str) -> Any:
    """The value that a string spells. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} must be JSON ({error.msg}), not {value!r:.60}") from None


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    speaker = str(value.get("role") or value.get("from")).strip().lower()
    has_body = any(name in value for name in ("content", "value", "tool_calls", "function_call"))
    return has_body and speaker in (*_ROLES, *_SHAREGPT_ROLES)


def _read_message(value: Any, name: str) -> Message:
    if isinstance(value, str):
        with contextlib.suppress(json.JSONDecodeError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a message with a role and a content, not {value!r:.60}")
    message = {key: item for key, item in value.items() if item is not None}
    if "role" not in message and "from" in message:
        message["role"] = message.pop("from")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if "role" not in message:
        raise ValueError(f"{name} has no role, only {sorted(message)}")

    speaker = str(message["role"]).strip().lower()
    role = _SHAREGPT_ROLES.get(speaker, speaker)
    if role not in _ROLES:
        raise ValueError(f"{name} has the role {message['role']!r:.40}, not system, user, assistant or tool")
    if speaker == "function_call":
        message["tool_calls"] = message.pop("content", None)
    if "function_call" in message and not message.get("tool_calls"):  # OpenAI's older spelling.
        message["tool_calls"] = message.pop("function_call")

    if calls := _read_tool_calls(message.pop("tool_calls", None), f"{name}.tool_calls"):
        message["tool_calls"] = calls
        message.setdefault("content", "")
    if "content" not in message:
        raise ValueError(f"{name} has no content")
    return message | {"role": role, "content": _read_content(message["content"], role, f"{name}.content")}


def _read_content(value: Any, role: str, name: str) -> str:
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if role == "tool" and isinstance(value, dict | list) and not (value and is_parts):
        return json.dumps(value, ensure_ascii=False)
    if not is_parts:
        return read_text(value, name)
    for part in value:
        if part["type"] != "text":
            raise ValueError(f"{name} has a part of type {part['type']!r:.40}, and only text can be read")
    return "".join(read_text(part.get("text"), name) for part in value)


def _read_tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    listed = from_json(value, name) if value else None
    if not listed:
        return []
    calls = listed if isinstance(listed, list) else [listed]
    return [_read_tool_call(call, f"{name}[{index}]") for index, call in enumerate(calls)]


def _read_tool_call(value: Any, name: str) -> dict[str, Any]:
    """A call as `{type, function: {name, arguments}}`, whose arguments are a mapping."""
    call = from_json(value, name)
    if isinstance(call, dict) and "function" not in call:  # ShareGPT gives the function alone.
        function = {key: item for key, item in call.items() if key not in ("id", "type")}
        call = {key: item for key, item in call.items() if key == "id"} | {"function": function}
    return _with_arguments(call, name)


def _with_arguments(call: Any, name: str) -> dict[str, Any]:
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{name} must give a function's name and arguments, not {call!r:.60}")
    arguments = from_json(function.get("arguments") or {}, f"{name}'s arguments")
    if not isinstance(arguments, dict):
        raise ValueError(f"{name}'s arguments must be a JSON object, not {arguments!r:.60}")
    return {"type": "function", **call, "function": function | {"arguments": arguments}}

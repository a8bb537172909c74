"""Configs from the words of a command line, and from the text of a file."""

import pytest

from maxtrain import pyconfig
from maxtrain.errors import ConfigError


def parse(*arguments, **keywords):
    return pyconfig.resolve(["test", *arguments], **keywords)[0]


def notices(*arguments):
    return pyconfig.resolve(["test", *arguments])[1]


def refusal(*arguments, **keywords):
    with pytest.raises(ConfigError) as caught:
        parse(*arguments, **keywords)
    return str(caught.value)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path

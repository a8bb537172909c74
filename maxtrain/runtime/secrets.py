"""Which environment variables must never be printed or saved."""

import re

_SECRET_NAME = re.compile(r"TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL|AUTH|KEY|COOKIE", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value))

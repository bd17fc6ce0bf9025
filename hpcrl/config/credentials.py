"""Decides which values of a config are credentials, and keeps them out of what others get to see.

The rule must not hide too much either: runs that differ only in hidden values are pooled as seeds.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "***"

# Whatever these hold is private, under any name.
_POD_SECRETS = re.compile(r"kubernetes\.(\w+\.)?(env|volumes|pull_secret)(\.|$)")

# The next patterns match a key in lower case, with one underscore between its words.
_FILLER = re.compile(r"(_(value|str|string|header|id|hash|base))+$")
_ALWAYS = re.compile(
    r"(passw(or)?ds?|passphrase|credentials?|authorization|(^|_)(pwd|creds)"
    r"|(api|access|secret|private|licen[cs]e|auth|client|session|refresh|bearer|wandb)_?(key|token|secret)s?)$"
)
_IF_TEXT = re.compile(r"(token|secrets?|(^|_)(o?auth|authentication|bearer|cookies?|jwt))$")
_IF_OBSCURE = re.compile(r"(^|_)(keys?|tokens|pass|pat|sig|signature)$")
_ORDINARY = re.compile(
    r"(^|_)((pad|bos|eos|sep|cls|unk|mask|start|end|stop|special)_tokens?"
    r"|(obs|observation|state|image|pixel|camera|goal|reward|action|info|mask|input|output|filter)s?_keys?)$"
)
_PLAIN_NAME = re.compile(r".{,7}|([a-z]{1,15}|[A-Z]{1,15})([_./]([a-z]{1,15}|[A-Z]{1,15}))*_?\d{,2}")

# In each of these, the group is the credential.
_SHAPES = [
    re.compile(r"://([^/\s:@]*:[^/\s]*|[^/\s:@]{16,})@"),
    re.compile(r"\b(?:Bearer|Basic) ((?![a-z]+\b)[\w.~+/=-]{8,})"),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----.*)", re.DOTALL),
    re.compile(r"hooks\.slack\.com/services/([\w/]+)"),
    re.compile(
        r"(?<![A-Za-z0-9])((?:hf_|gh[pousr]_|[sr]k_live_)[A-Za-z0-9]{16,}"
        r"|(?:sk-|github_pat_|glpat-|xox[abprs]-|wandb_v1_|pypi-|AIza|ya29\.)[\w-]{20,}"
        r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    ),
]
# As in a URL's query, a connection string, a header, JSON or a command line.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=(--[\w-]+(?= )|[\w-]+(?=["']?(?: ?=|: |:["'])))"""
    r"""["']?(?: ?[=:] ?| )["']?([^\s&;,"']+))"""
)
_SHORTEST_IN_A_NAME = 4  # a shorter credential would also match a seed's number


def hidden(value: Any, key: str = "") -> Any:
    """Returns a copy of a config's value, in which `HIDDEN` stands for each credential, at any depth.

    `key` is the value's dotted key. Without one, the value is a whole config or maps dotted keys to values.
    """
    return _hide(value, key, [])


def shareable(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a dumped config with its credentials hidden, and without its pods' variables and volumes."""
    return {
        hidden(name): (
            shareable(value, f"{prefix}{name}.")
            if isinstance(value, Mapping) and f"{prefix}{name}".startswith("kubernetes")
            else hidden(value, f"{prefix}{name}")
        )
        for name, value in config.items()
        if not _POD_SECRETS.match(f"{prefix}{name}")
    }


def hidden_in(name: str, config: Mapping[str, Any]) -> str:
    """Hides a dumped config's credentials in a folder's name of the form KEY=VALUE, as sweeps make it."""
    start, equals, values = name.partition("=")
    found: list[str] = []
    _hide(config, "", found)
    for credential in sorted(found, key=len, reverse=True):
        if len(credential) >= _SHORTEST_IN_A_NAME:
            # A folder's name has underscores in place of unsafe characters.
            parts = re.findall(r"[A-Za-z0-9]+", credential) or [re.escape(credential)]
            values = re.sub(r"[\W_]+".join(parts), HIDDEN, values)
    return hidden(start) + equals + values


def _hide(value: Any, key: str, found: list[str], *, is_private: bool = False) -> Any:
    """Does the work of `hidden`, and adds what it hides to `found`."""
    if isinstance(value, Mapping):
        return {
            _hide(name, "", found): _hide(item, f"{key}.{name}" if key else str(name), found)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(
            _hide(item, key, found, is_private=index > 0 and _introduces(value[index - 1], item))
            for index, item in enumerate(value)
        )
    if is_private or _is_credential(key, value):
        found.append(str(value))
        return HIDDEN
    if isinstance(value, str):
        for credential in sorted(_credentials_in(value), key=len, reverse=True):
            found.append(credential)
            value = re.sub(rf"(?<![A-Za-z0-9]){re.escape(credential)}(?![A-Za-z0-9])", HIDDEN, value)
    return value


def _introduces(flag: Any, value: Any) -> bool:
    """Returns whether two neighbours in a list are an option, such as --token, and its credential."""
    return isinstance(flag, str) and flag.startswith("--") and "=" not in flag and _is_credential(flag, value)


def _is_credential(key: str, value: Any) -> bool:
    """Returns whether a single value is a credential by its dotted key, or by a section that holds it."""
    if isinstance(value, bool) or value in (None, ""):
        return False
    if _POD_SECRETS.search(key):
        return True
    for part in key.split("."):
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", part)
        name = _FILLER.sub("", "_".join(words).lower())
        if _ALWAYS.search(name):
            return True
        is_suspect = isinstance(value, str) and not _ORDINARY.search(name)
        if is_suspect and _IF_TEXT.search(name):
            return True
        if is_suspect and _IF_OBSCURE.search(name) and not _PLAIN_NAME.fullmatch(value):
            return True
    return False


def _credentials_in(text: str) -> Iterator[str]:
    for shape in _SHAPES:
        yield from shape.findall(text)
    for name, value in _ASSIGNMENT.findall(text):
        if _is_credential(name, value):
            yield value

"""Decides which values of a config are credentials, and keeps them out of what others get to see.

A value that is surely one may differ between the seeds of a method, and may change in mid-run. One that only
may be a credential is hidden too, but still tells runs apart.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from hpcrl.config.forms import KEY, REFERENCE_KEYS

HIDDEN = "***"

Certainty = Literal["sure", "likely"]
Mask = Callable[[Any, Certainty], Any]  # gives what stands in place of a credential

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
_COUNT = re.compile(r"(n|num|max|min)_")
_ORDINARY = re.compile(
    r"(^|_)((pad|bos|eos|sep|cls|unk|mask|start|end|stop|special)_tokens?"
    r"|(obs|observation|state|image|pixel|camera|goal|reward|action|info|mask|input|output|filter)s?_keys?)$"
)
_SHORT_WORD = re.compile(r"[A-Za-z]{,5}")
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
_OPTION = re.compile(r"--[\w-]+")
SHORTEST = 4  # a shorter credential would also match a seed's number


def _stars(_value: Any, _certainty: Certainty) -> str:
    return HIDDEN


def hidden(value: Any, key: str = "", mask: Mask = _stars) -> Any:
    """Returns a copy of a config's value, in which `HIDDEN` stands for each credential, at any depth.

    `key` is the value's dotted key. Without one, the value is a whole config or maps dotted keys to values.
    """
    return _hide(value, key, mask)


def without_sure_credentials(value: Any, key: str = "") -> Any:
    """Returns the value in a form that stays the same when a token in it is replaced. It is not for show."""
    return _hide(value, key, lambda found, certainty: HIDDEN if certainty == "sure" else found)


def credentials_of(config: Mapping[str, Any]) -> list[str]:
    """Returns a dumped config's credentials, longest first, less those too short to search a text for."""
    found = []

    def note(value: Any, _certainty: Certainty) -> str:
        found.append(str(value))
        return HIDDEN

    _hide(config, "", note)
    return sorted((text for text in found if len(text) >= SHORTEST), key=len, reverse=True)


def shareable(config: Mapping[str, Any], mask: Mask = _stars, prefix: str = "") -> dict[str, Any]:
    """Returns a dumped config with its credentials hidden, and without its pods' variables and volumes."""
    return {
        hidden(name): (
            shareable(value, mask, f"{prefix}{name}.")
            if isinstance(value, Mapping) and f"{prefix}{name}".startswith("kubernetes")
            else hidden(value, f"{prefix}{name}", mask)
        )
        for name, value in config.items()
        if not _POD_SECRETS.match(f"{prefix}{name}")
    }


def hidden_in(name: str, config: Mapping[str, Any]) -> str:
    """Hides a dumped config's credentials in a folder's name of the form KEY=VALUE, as sweeps make it."""
    start, equals, values = name.partition("=")
    for credential in credentials_of(config):
        # A folder's name has underscores in place of unsafe characters.
        parts = re.findall(r"[A-Za-z0-9]+", credential) or [re.escape(credential)]
        values = re.sub(r"[\W_]+".join(parts), HIDDEN, values)
    return hidden(start) + equals + values


def _hide(value: Any, key: str, mask: Mask) -> Any:
    if isinstance(value, Mapping):
        # Neither the word "key" that marks a stored key, nor the name of a class, says "credential".
        return {
            _hide(name, "", mask): (
                item
                if name in REFERENCE_KEYS
                else _hide(item, f"{key}.{str(name).removeprefix(KEY)}".removeprefix("."), mask)
            )
            for name, item in value.items()
        }
    if isinstance(value, bytes):  # as --sweep gives them, before they are stored
        return str(_hide(value.decode("latin-1"), key, mask)).encode("latin-1")
    if isinstance(value, list | tuple | set):
        # In a command line, an option such as --token names the item after it.
        options = [item if isinstance(item, str) and _OPTION.fullmatch(item) else "" for item in value]
        return type(value)(
            _hide(item, f"{key}.{option}" if option else key, mask)
            for item, option in zip(value, ["", *options], strict=False)
        )
    if certainty := _certainty(key, value):
        is_known = isinstance(value, str) and any(shape.search(value) for shape in _SHAPES)
        return mask(value, "sure" if is_known else certainty)
    if isinstance(value, str):
        for credential, certainty in sorted(_credentials_in(value), key=lambda found: -len(found[0])):
            pattern = rf"(?<![A-Za-z0-9]){re.escape(credential)}(?![A-Za-z0-9])"
            value = mask(credential, certainty).join(re.split(pattern, value))
    return value


def _certainty(key: str, value: Any) -> Certainty | None:
    """Returns whether a single value is a credential by its dotted key, or by a section that holds it."""
    if isinstance(value, bool) or value in (None, ""):
        return None
    names = [_name(part) for part in key.split(".")]
    if _POD_SECRETS.search(key) or any(_ALWAYS.search(name) and not _COUNT.match(name) for name in names):
        return "sure"
    for name in names if isinstance(value, str) else []:
        is_named = _IF_TEXT.search(name) and not _is_short_setting(name, value)
        is_obscure = _IF_OBSCURE.search(name) and not _PLAIN_NAME.fullmatch(value)
        if (is_named or is_obscure) and not _ORDINARY.search(name):
            return "likely"
    return None


def _is_short_setting(name: str, value: str) -> bool:
    """Returns whether this is like pool_token="cls"."""
    return name.endswith("_token") and bool(_SHORT_WORD.fullmatch(value))


def _name(key: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)
    return _FILLER.sub("", "_".join(words).lower())


def _credentials_in(text: str) -> Iterator[tuple[str, Certainty]]:
    for shape in _SHAPES:
        yield from ((credential, "sure") for credential in shape.findall(text))
    for name, value in _ASSIGNMENT.findall(text):
        if certainty := _certainty(name, value):
            yield value, certainty

"""Tells a tool's plain settings from its credentials, in the files that can hold either.

Such a file can protect a project, as `ignore-scripts=true` does, so it is not withheld for its
name alone. Comments are judged too: an old token is often kept in one. The files are hostile, so
the patterns run on RE2, in linear time.
"""

import unicodedata

import re2

from orchestrator.guard.verdict import ALLOW, Verdict

MAX_SIZE = 2**16

_NAME = (
    r"(?:(?:pass(?:word|wd|phrase|code|[._-])|secret|token)[\w.-]*"
    r"|auth|authident|authorization|pass|pwd?|key\d*|key_?id|otp|cookie|credentials?)"
)
# What follows `name =` or `"name":`, on that line or indented on the next, or follows `<name>`.
_VALUES = [
    re2.compile(rf"(?i){_NAME}(?:\[\])?[\"']?\s*[=:](?:\s*\n[ \t])?([ \t]*\"\",|[^\r\n]*)"),
    re2.compile(rf'(?i){_NAME}"\s*:\s*("[^"]*)'),
    re2.compile(rf"(?i)<(?:[\w.-]*{_NAME}|value)(?:\s[^>]*)?>([^<]*(?:<!)?)"),
]
_NO_VALUE = re2.compile(r"(?i)[\s\"']*(?:true|false)?[\s\"',}]*")
_VARIABLE = re2.compile(r"\$\{[\w.]+(?:\?|:?-)?\}")
_LOGIN_IN_URL = re2.compile(r"//[^\s/]+@|=\s*[^\s/:=]+:[^\s/:@]+@")
# $NAME, and the version of a package such as jsonwebtoken. Elsewhere either could be a password.
_SELDOM_SECRET = re2.compile(r'\$[A-Za-z_]\w*|"\*"|[\^~]\d[\d.]*|\d+\.\d+\.\d+')
# A URL's query, a login in any syntax, a command's option, and the places for free-form values.
_MAY_BE_SECRET = re2.compile(
    rf"(?i)//[^\s?]+\?[^\s=]*=|\w:\S*[^\s/]@|\s-[\w-]*{_NAME}[ \t]+\S"
    r"|credential_process|httpheaders|\svalue=[\"']"
)
_WORD = re2.compile(r"[A-Za-z0-9]{12,}")
_WORDS = re2.compile(r"(?:[a-z]{1,20}|[A-Z]{1,20})?(?:[A-Z]{1,4}[a-z]{2,20})*[0-9]{0,4}|[0-9]{12}")
_SETTING = re2.compile(r"\s*(?:[#;!].*|\[.*\]|[^\s=]+\s*=.*|[\w.-]+\s*:\s.*|[a-z_-]+|\s\S+|)\s*")


def judge(data: bytes, *, wary: bool, lines: bool) -> Verdict:
    """Whether this file may go in.

    Be `wary` of a file that is a usual place for credentials: there, anything that could be a
    token is one. With `lines`, every line must be a setting, a section or a comment.
    """
    if len(data) > MAX_SIZE:
        return Verdict("deny", "too large to check for credentials", "withheld")
    if b"\0" in data:
        return Verdict("deny", "cannot be checked for credentials: save it as UTF-8", "withheld")
    # A tool may take a pasted no-break space for a space.
    text = _VARIABLE.sub("", unicodedata.normalize("NFKC", data.decode("utf-8-sig", "replace")))
    if not wary:
        text = _SELDOM_SECRET.sub("", text)
    values = [value for pattern in _VALUES for value in pattern.findall(text)]
    if not all(map(_NO_VALUE.fullmatch, values)) or _LOGIN_IN_URL.search(text.replace("//:@", "")):
        return Verdict("deny", "it holds a credential", "withheld")
    odd_word = not all(map(_WORDS.fullmatch, _WORD.findall(text)))
    if wary and (odd_word or _MAY_BE_SECRET.search(text)):
        return Verdict("deny", "it may hold a credential", "withheld")
    if lines and not all(map(_SETTING.fullmatch, text.splitlines())):
        return Verdict(
            "deny", "cannot be checked for credentials: a line is not a setting", "withheld"
        )
    return ALLOW

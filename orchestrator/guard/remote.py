"""Reads a git URL. What comes out is no option or transport helper to git, and shows no login."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote

from orchestrator.errors import ConfigError
from orchestrator.text import one_line

_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*)://(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)"
)
_HOST = re.compile(r"(?:\w[\w.-]*|\[[0-9A-Fa-f:.]+\])(?::\d+)?")
_SCP = re.compile(r"(?:\w[\w.-]*@)?\w[\w.-]+:(?![:-])[^\s\\]+")
# As git has it, less what a refspec would read as an instruction.
_NO_REF = re.compile(r"^[-+./]|[\s~^:?*[\\]|\.\.|@\{|//|/\.|(?:[./]|\.lock)$")


def is_ref(name: str) -> bool:
    return name.isprintable() and name not in ("", "@") and not _NO_REF.search(name)


@dataclass(frozen=True)
class Remote:
    url: str
    ref: str | None = None
    """A branch, a tag or a commit's whole id. None for the default branch."""
    login: tuple[str, str] | None = field(default=None, repr=False, compare=False)
    """The name and password that were written in an http(s) URL. Either may be a token."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """None if it is not written like a URL. No error repeats a login."""
        if text.startswith("/"):
            return None
        url, _, ref = text.strip().partition("#")
        if not (found := _URL.fullmatch(url)):
            if "://" in url:
                raise _unfit("git cannot be given it")
            return cls(url, _checked(ref)) if _SCP.fullmatch(url) and url.isprintable() else None
        scheme, login, host, path = found.groups()
        if (scheme := scheme.lower()) not in ("https", "http", "ssh", "git", "file"):
            raise _unfit("it must start with https://, http://, ssh://, git:// or file://")
        if not (_HOST.fullmatch(host) or (scheme, host) == ("file", "")) or not path.strip("/"):
            raise _unfit("it needs a host and a path; in a password, write / as %2F and # as %23")
        if "?" in path or not url.isprintable():
            raise _unfit("it has a query or a control character")
        if login is None or scheme not in ("https", "http"):
            if login is not None and not re.fullmatch(r"\w[\w.@-]*", login):
                raise _unfit(f"{scheme}:// takes a plain user name, and no password")
            return cls(scheme + url[len(scheme) :], _checked(ref))
        name, _, password = map(unquote, login.partition(":"))
        if not (name + password).isprintable():
            raise _unfit("its login has a control character")
        return cls(f"{scheme}://{host}{path}", _checked(ref), (name, password))

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")

    def __str__(self) -> str:
        return f"{self.url}#{self.ref}" if self.ref else self.url


def _checked(ref: str) -> str | None:
    if ref and not is_ref(ref):
        what = "what follows its #" if "@" in ref else repr(one_line(ref, 80))
        raise _unfit(f"{what} is not a branch, a tag or a commit's id")
    return ref or None


def _unfit(why: str) -> ConfigError:
    return ConfigError(f"The git URL cannot be used: {why}.")

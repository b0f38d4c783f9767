"""Which variables look like secrets, and which of an image's own a sandbox's processes get."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"(?i)(?<![a-z])(api_?key|key|token|secret|passw(or)?d|credentials?|authorization|cookie)"
    r"(?![a-z])"
)
_SECRET_VALUE = re.compile(
    r"(?<![\w-])(sk-|gh[pousr]_|github_pat_|glpat-|xox[abps]-|AKIA|eyJ)[\w-]{12}"
    r"|Bearer \S|-----BEGIN [A-Z ]*PRIVATE KEY|://[^/\s:@]*:[^/\s@]+@"
)
# Nobody is asked about an image's variables, so more is doubted: PGPASSWORD, https://TOKEN@host.
_DOUBTFUL_NAME = re.compile(
    r"(?i)passw|passphrase|secret|token(?!iz)|(api|access|private)key|sshpass"
    r"|_(auth(_config)?|pass|pat|pwd?)$"
)
_DOUBTFUL_VALUE = re.compile(r"https?://[^/\s@]+@")
# These would steer Claude Code, or describe the machine that built the image.
_NOT_THE_IMAGES = re.compile(
    r"(ANTHROPIC_|CLAUDE).*|(?i:(HTTPS?|FTP|ALL|NO)_PROXY)|HOME|HOSTNAME|LOGNAME|USER"
)


def looks_secret(name: str, value: str) -> bool:
    return bool(value and (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value)))


def kept_of_image(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if not (looks_secret(name, value) or _NOT_THE_IMAGES.fullmatch(name))
        and not (_DOUBTFUL_NAME.search(name) or _DOUBTFUL_VALUE.search(value))
    }

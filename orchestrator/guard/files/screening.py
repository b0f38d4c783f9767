"""Decides which changes are held back, because they could act on the host before anyone asks.

A change to source code runs when the user chooses to run it. The files named here run when a
folder is entered, opened in an editor, committed, pushed or shown to an agent. What is not held
can be applied without what is.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from orchestrator.guard.files import links, names
from orchestrator.guard.files.links import Reasons
from orchestrator.guard.files.tree import LINK, Change, ancestors, folders_above, join
from orchestrator.guard.verdict import ALLOW, Verdict
from orchestrator.text import one_line

_MEND = "--include-held"
# Each is a file, or a folder with all that is in it, at any depth.
_RUNS_ON_THE_HOST = {
    "git's own files name programs that git runs": (
        r"\.git|\.gitconfig|\.gitmodules|\.gitattributes|\.lfsconfig"
    ),
    "other version control systems run programs named here": r"\.hg|\.jj|\.svn|\.sl",
    "a coding agent on the host would obey it": (
        r"\.claude|\.claude\.json|\.claude-plugin|claude(\.local)?\.md|agents\.md|gemini\.md"
        r"|\.?mcp\.json|\.cursor|\.cursorrules|\.codex|\.gemini|\.windsurf|\.windsurfrules"
        r"|\.continue|\.roo|\.clinerules|\.kiro|\.agents|\.aider\.conf\.yml|\.?opencode(\.jsonc?)?"
        r"|\.github/(copilot-instructions\.md|instructions|hooks)"
    ),
    "an editor would run it": (
        r"\.vscode|[^/]*\.code-workspace|\.idea|\.run|\.vs|\.fleet|\.zed|\.helix|\.devcontainer"
        r"|\.devcontainer\.json|\.dir-locals(-2)?\.el|\.(ex|vim|nvim|lvim)rc|\.(nvim|lazy)\.lua"
        r"|[^/]*\.sublime-(project|build)|\.gitpod\.yml"
    ),
    "it is run by a git hook": (
        r"\.husky|\.huskyrc[^/]*|\.?git-?hooks|\.hooks|\.pre-commit-(config|hooks)\.ya?ml"
        r"|prek\.toml|\.?lefthook[^/]*|\.overcommit\.yml|\.?simple-git-hooks[^/]*"
        r"|\.lintstagedrc[^/]*|lint-staged\.config\.[^/]*"
    ),
    "a shell would load it": (
        r"\.envrc[^/]*|\.direnv|\.env|\.env\.local|\.autoenv[^/]*|\.?mise(\.[^/]*)?\.toml|\.mise"
        r"|\.config/(mise|fish|git)|\.(bash|zsh)rc|\.(bash_|z)?profile|\.zshenv|\.zlogin|\.ssh"
    ),
    "a tool would load it unasked": (
        r"\.npmrc|\.yarnrc(\.yml)?|\.yarn/(plugins|releases)|\.pnpmfile\.[cm]js|node_modules/\.bin"
        r"|\.cargo/config(\.toml)?|\.mvn|(site|user)customize\.py|site-packages/[^/]*\.pth"
        r"|__pycache__|\.(gdb|lldb)init|\.pdbrc|\.ripgreprc|\.rprofile"
        r"|\.pypirc|\.aws/config|\.boto|\.s3cfg|\.my\.cnf|\.terraformrc|\.docker/config\.json"
        r"|\.m2/settings\.xml"
    ),
    "CI would run it": (
        r"\.(github|gitea|forgejo)/(workflows|actions)|\.gitlab-ci\.ya?ml|\.gitlab/ci|\.circleci"
        r"|\.buildkite|\.ci|\.travis\.yml|\.drone\.yml|\.woodpecker(\.ya?ml)?|jenkinsfile"
        r"|\.?(azure|bitbucket)-pipelines\.ya?ml|\.?appveyor\.yml|\.cirrus\.yml|cloudbuild\.ya?ml"
        r"|buildspec\.ya?ml|\.teamcity|\.tekton"
    ),
    "it would pass for your own files, set aside by an apply": (
        f"{re.escape(names.STAGING_PREFIX)}[^/]*"
    ),
    # Windows gives ".claude" a second name like "CLAUDE~1".
    "Windows may take it for another file's short name": r"[^/.~]{1,6}~[1-9](\.[^/.]{1,3})?",
}
_PATTERNS = {why: re.compile(rf"/(?:{each})/") for why, each in _RUNS_ON_THE_HOST.items()}
# A link of this name would decide what is in the folders above that have two names.
_LEADS_THERE = re.compile(
    r"/(\.(github|gitea|forgejo|gitlab|cargo|config|yarn|aws|docker|m2)|node_modules)\Z"
)


class WentIn(NamedTuple):
    """The user's folder as the host saw it when the run began."""

    spellings: Mapping[str, Sequence[str]]  # the files and their `parents`, by folded path
    parents: Collection[str]  # the folders that have files in or below them
    folders: Sequence[str]  # empty ones too
    unseen: Sequence[str]  # withheld or ignored
    links: Mapping[str, str]  # each with its target
    pointers: Mapping[str, str]  # hooks and the like, each with the path that it leads to


def by_name(path: str) -> Verdict:
    """On a change at this path, whatever its content."""
    plain = f"/{names.plain(path)}/"
    for why, pattern in _PATTERNS.items():
        if pattern.search(plain):
            return Verdict("ask", why, "name", _MEND)
    return ALLOW


def steers(link: str) -> bool:
    """Whether what a link at this path leads to would be held, were it there itself."""
    return not by_name(link).allowed or bool(_LEADS_THERE.search(f"/{names.plain(link)}"))


def screen(
    went_in: WentIn,
    changes: Mapping[str, Change],
    new_links: Mapping[str, str],
    secrets: Mapping[str, str] | None = None,
) -> dict[str, Verdict]:
    """The changes to hold. `new_links` has their links' targets, unless past `links.MAX_LINKS`.

    `secrets` are the files that gain one. That is said even of a file that is held anyway, which
    its owner might otherwise let through.
    """
    secrets = secrets or {}
    held = {path: verdict for path in changes if not (verdict := by_name(path)).allowed}

    def hold(rule: str, reasons: Reasons) -> None:
        for path, why in list(reasons):
            held.setdefault(path, Verdict("ask", why, rule, _MEND))

    added = [path for path, change in changes.items() if change.old is None]
    made = {path for path, (_, new) in changes.items() if new and new.mode == LINK}
    relinked = [path for path in changes if path in made or path in went_in.links]
    unseen = set(map(names.fold, went_in.unseen))
    before = links.LinkMap(went_in.links, unseen, steers)
    why = "you have a file or folder there that the sandbox was not given"
    hold("unseen", ((path, why) for path in added if _within(names.fold(path), unseen)))
    why = "a link here would stand in for files that are held"
    hold("stand-in", ((path, why) for path in made if steers(path)))
    hold("repository", _in_bare_repositories(went_in, changes, added))
    hold("look-alike", _look_alikes(went_in, changes, added))
    hold("link", links.leading_astray(before, relinked, new_links, {*held, *secrets}))
    hold("behind a link", links.behind_held_names(before, relinked, went_in.pointers, changes))
    for path, why in secrets.items():
        both = f"{held[path].reason}, and {why}" if path in held else why
        held[path] = Verdict("ask", both, "secret", _MEND)
    hold("entangled", entangled(changes, held))
    return dict(sorted(held.items()))


def _within(path: str, places: set[str]) -> bool:
    return bool(places) and not places.isdisjoint([path, *ancestors(path)])


def _in_bare_repositories(went_in: WentIn, changed: Collection[str], added: list[str]) -> Reasons:
    """Git takes a folder with a file HEAD, and refs or a pointer to some, for a repository."""
    plain = {path: names.plain(path) for path in changed}
    new_files = {plain[path] for path in added}
    there = new_files | folders_above(new_files) | set(map(names.fold, went_in.folders))
    parts: set[str] = set()
    for folder in {""} | folders_above(plain.values()):
        old = went_in.spellings.get(head := join(folder, "head"), ())
        if head in new_files or any(each not in went_in.parents for each in old):
            signs = [join(folder, name) for name in ("refs", "objects", "commondir")]
            if any(sign in there or sign in went_in.spellings for sign in signs):
                parts.update([folder] if folder else ["head", "config", "commondir", "hooks"])
    why = "it is part of a bare git repository, whose settings git would obey"
    return ((path, why) for path in changed if _within(plain[path], parts))


def _look_alikes(went_in: WentIn, changes: Mapping[str, Change], added: list[str]) -> Reasons:
    """New paths that another path would be mistaken for. Two folders may share a name."""
    new_folders = folders_above(added)
    spellings = defaultdict(set)
    for path in [*added, *new_folders]:
        spellings[names.fold(path)].add(path)
    clashes = {}
    for key, new in spellings.items():
        staying = {p for p in went_in.spellings.get(key, ()) if p not in changes or changes[p].new}
        every = sorted(new | staying)
        files = [p for p in every if p not in new_folders and p not in went_in.parents]
        for path in new - staying if len(every) > 1 and files else ():
            clashes[path] = next(other for other in [*files[:2], *every[:2]] if other != path)
    for path in added if clashes else ():
        for at in filter(clashes.__contains__, reversed([path, *ancestors(path)])):
            yield path, f"macOS and Windows would confuse it with {one_line(clashes[at], 80)}"


def entangled(changes: Mapping[str, Change], held: Collection[str]) -> Reasons:
    """Where a file becomes a folder or the reverse, the new needs the old out of the way."""
    staying = {path for path in held if changes[path].new is None}
    blocked = folders_above(staying)
    for path, change in changes.items() if staying else ():
        if change.new and (path in blocked or _within(path, staying)):
            yield path, "it takes the place of a file whose deletion is held"

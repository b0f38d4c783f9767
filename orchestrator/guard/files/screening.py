"""Decides which changes are held back, because they could act on the host before anyone asks.

A change to source code runs when the user chooses to run it. The files named here run when a
folder is entered, opened in an editor, committed, pushed or shown to an agent.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from orchestrator.guard.files import links, names
from orchestrator.guard.files.tree import LINK, Change, Entry, ancestors, folders_above, join
from orchestrator.store.baseline import Baseline
from orchestrator.text import one_line

_GIT = "git's own files name programs that git runs"
# Each is a file, or a folder with all that is in it, at any depth.
_RUNS_ON_THE_HOST = {
    _GIT: r"\.git|\.gitconfig|\.gitmodules|\.gitattributes|\.lfsconfig",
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
    "it would pass for your own files, set aside by an apply": r"\.orchestrator-apply-[^/]*",
    # Windows gives ".claude" a second name like "CLAUDE~1".
    "Windows may take it for another file's short name": r"[^/.~]{1,6}~[1-9](\.[^/.]{1,3})?",
}
_PATTERNS = {why: re.compile(rf"/(?:{each})/") for why, each in _RUNS_ON_THE_HOST.items()}
# A link of this name would decide what is in the folders above that have two names.
_LEADS_THERE = re.compile(
    r"/(\.(github|gitea|forgejo|gitlab|cargo|config|yarn|aws|docker|m2)|node_modules)\Z"
)


def by_name(path: str) -> str | None:
    """Why a change at this path is held, whatever it holds."""
    plain = f"/{names.plain(path)}/"
    return next((why for why, pattern in _PATTERNS.items() if pattern.search(plain)), None)


def steers(link: str) -> bool:
    """Whether what a link at this path leads to would be held, were it there itself."""
    return bool(by_name(link) or _LEADS_THERE.search(f"/{names.plain(link)}"))


def screen(
    baseline: Baseline, changes: Mapping[str, Change], read: Callable[[Entry], bytes]
) -> dict[str, str]:
    """The changes to hold, each with its reason. The rest can be applied without them."""
    if not changes:
        return {}
    held = {path: why for path in changes if (why := by_name(path))}
    added = [path for path, change in changes.items() if change.old is None]
    left_out = {names.fold(path) for path in [*baseline.withheld, *baseline.ignored]}
    for path in added:
        folded = names.fold(path)
        if not left_out.isdisjoint([folded, *ancestors(folded)]):
            held.setdefault(path, "you have a file or folder there that the sandbox was not given")
    for path, (_, new) in changes.items():
        if new and new.mode == LINK and steers(path):
            held.setdefault(path, "a link here would stand in for files that are held")
    held = _bare_repositories(baseline, changes, added) | held
    held = _collisions(baseline, changes, added) | held
    held = links.screen(baseline, changes, held, read, left_out, steers) | held
    return dict(sorted((_entangled(changes, held) | held).items()))


def _bare_repositories(
    baseline: Baseline, changes: Mapping[str, Change], added: list[str]
) -> dict[str, str]:
    """Git takes a folder with a file HEAD, and refs or a pointer to some, for a repository."""
    folded = {path: names.plain(path) for path in changes}
    new_files = {folded[path] for path in added}
    folders = folders_above(new_files) | set(map(names.fold, baseline.folders))  # empty ones too

    def is_file(path: str) -> bool:
        old = baseline.spellings.get(path, ())
        return path in new_files or any(each in baseline.files for each in old)

    def exists(path: str) -> bool:
        return path in new_files or path in folders or path in baseline.spellings

    bare = {
        folder
        for folder in {""} | folders_above(folded.values())
        if is_file(join(folder, "head"))
        and any(exists(join(folder, name)) for name in ("refs", "objects", "commondir"))
    }
    parts = {join(f, name) for f in bare for name in ("head", "config", "commondir", "hooks")}
    inside = parts | (bare - {""})
    return {
        path: "it is part of a bare git repository, whose settings git would obey"
        for path, plain in folded.items()
        if inside and not inside.isdisjoint([plain, *ancestors(plain)])
    }


def _collisions(
    baseline: Baseline, changes: Mapping[str, Change], added: list[str]
) -> dict[str, str]:
    """New paths that another path would be mistaken for. Two folders may share a name."""
    if not added:
        return {}
    new_folders = folders_above(added)
    spellings = defaultdict(set)
    for path in [*added, *new_folders]:
        spellings[names.fold(path)].add(path)
    clashes = {}
    for key, new in spellings.items():
        staying = {p for p in baseline.spellings.get(key, ()) if p not in changes or changes[p].new}
        every = new | staying
        files = sorted(p for p in every if p not in new_folders and p not in baseline.parents)
        if len(every) > 1 and files:
            two = sorted(every)[:2]
            for path in new - staying:
                clashes[path] = next(other for other in [*files[:2], *two] if other != path)
    return {
        path: f"macOS and Windows would confuse it with {one_line(clashes[at], 80)}"
        for path in (added if clashes else ())
        for at in [path, *ancestors(path)]
        if at in clashes
    }


def _entangled(changes: Mapping[str, Change], held: Mapping[str, str]) -> dict[str, str]:
    """Where a file becomes a folder or the reverse, the new needs the old out of the way."""
    staying = {path for path in held if changes[path].new is None}
    blocked = folders_above(staying)
    return {
        path: "it takes the place of a file whose deletion is held"
        for path, change in (changes.items() if staying else ())
        if change.new and (path in blocked or not staying.isdisjoint(ancestors(path)))
    }

"""Follows docs/tutorial.md in the current folder, from a wheel: `follow_tutorial.py WHEEL`.

Every command must succeed, and print each line that the page shows. CI cannot reach GitHub, so git
is pointed at a repository made here from the same release's source archive.
"""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"
URL, PROJECT, RELEASE = "https://github.com/dbader/schedule", "schedule", "1.2.2"


def stand_in():
    """The variables that make git clone it in place of `URL`."""
    download = ["download", "--quiet", "--no-deps", "--no-binary", PROJECT, f"{PROJECT}=={RELEASE}"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(f"{PROJECT}-{RELEASE}.tar.gz") as archive:
        archive.extractall(filter="data")
    folder = Path(f"{PROJECT}-{RELEASE}").absolute()
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", RELEASE], ["tag", RELEASE]):
        subprocess.run([*git, *command], check=True)
    key = f"url.{folder}.insteadOf"
    return {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": key, "GIT_CONFIG_VALUE_0": URL}


def shapes(text):
    """Its lines, less the ids, hashes and figures that differ from run to run."""
    return [
        " ".join(re.sub(r"[0-9a-f.]*\d[0-9a-f.]*", "#", line).split()) for line in text.split("\n")
    ]


def main(wheel):
    def blocks(language):
        return "".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE.read_text()))

    commands = blocks("sh").replace("./sandbox-orchestrator", wheel)
    how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-ec", commands], env=os.environ | stand_in(), text=True, **how)
    missing = [line for line in shapes(blocks("text")) if line not in shapes(done.stdout + "\n...")]
    if done.returncode or missing:
        sys.exit(f"{done.stdout}\nExit code {done.returncode}. Not printed: {missing}")
    print("The tutorial works.")


if __name__ == "__main__":
    main(*sys.argv[1:])

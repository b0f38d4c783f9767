"""Copies this Python into a folder, with all that it needs to run the guest in any other image.

That is the interpreter, the few modules that the guest and a pod's first process import, their
libraries and the loader: about 12 MB. It must run on Python 3.8.
"""

import os
import sys

MODULES = "array encodings.ascii encodings.unicode_escape fcntl json resource socket struct"


def main(kit: str) -> None:
    for name in MODULES.split():
        __import__(name)
    described = [vars(module) for module in sys.modules.values()]
    files = {each.get(key) or "" for each in described for key in ("__file__", "__cached__")}
    files = set(filter(os.path.exists, files))
    import re
    import shutil
    import subprocess

    python = os.path.realpath(sys.executable)
    places = {os.path.relpath(file, sys.base_prefix): file for file in files}
    for program in [python, *(file for file in files if file.endswith(".so"))]:
        listed = subprocess.check_output(["/usr/bin/ldd", program], text=True)
        for name, file in re.findall(r"(?m)^\s*(?:(\S+) => )?(/\S+)", listed):
            places[f"libraries/{name}" if name and "/" not in name else "loader"] = file
    for place, file in {**places, "bin/python": python}.items():
        os.makedirs(os.path.dirname(f"{kit}/{place}"), exist_ok=True)
        shutil.copy2(file, f"{kit}/{place}")
    # Python finds its home by this folder and os.py.
    library = os.path.relpath(os.path.dirname(os.__file__), sys.base_prefix)
    os.makedirs(f"{kit}/{library}/lib-dynload", exist_ok=True)
    # A pod needs a place for a file of the kubelet's that its processes cannot reach.
    os.mkdir(f"{kit}/closed")
    os.close(os.open(f"{kit}/closed/termination-log", os.O_CREAT))
    os.chmod(f"{kit}/closed", 0)


if __name__ == "__main__":
    main(sys.argv[1])

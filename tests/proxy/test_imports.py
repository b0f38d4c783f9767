"""Importing us changes no other package for the rest of the user's process."""

import subprocess
import sys

# Notes each installed module's functions, classes, methods and patterns as its own package's import
# ends, and prints those that are something else once all of ours have been imported.
CHECK = """
import builtins, importlib, pkgutil, re, sys

noted, before, real_import = set(), [], builtins.__import__

def note():
    for name in sys.modules.keys() - noted:
        noted.add(name)
        if "-packages" in str(vars(sys.modules[name]).get("__file__")) and name[:12] != OURS:
            space = vars(sys.modules[name])
            classes = [each for each in space.values() if type(each) is type]
            for owner in [space, *(vars(each) for each in classes if each.__module__ == name)]:
                for key, value in owner.items():
                    if callable(value) or type(value) is re.Pattern:
                        before.append((name, owner, key, value))

def importing(name, globals=None, *rest, **options):
    module = real_import(name, globals, *rest, **options)
    if (globals or {}).get("__name__", "").startswith(OURS) and len(noted) != len(sys.modules):
        note()
    return module

OURS, builtins.__import__ = "orchestrator", importing
import orchestrator
for found in pkgutil.walk_packages(orchestrator.__path__, "orchestrator."):
    if not re.search(r"__main__|[.](guest|inside|migrations)[.]", found.name):  # programs
        importlib.import_module(found.name)

def changed():
    return [f"{name}.{key}" for name, owner, key, value in before if owner.get(key) is not value]

print(changed())
sys.modules["h11._readers"].header_field_re = None
print(changed())
"""


def test_importing_every_module_leaves_other_packages_as_they_were():
    done = subprocess.run([sys.executable, "-c", CHECK], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "['h11._readers.header_field_re']"], done.stderr

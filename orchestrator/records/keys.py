"""The host's Ed25519 key, which signs audit trails. The private half never leaves its file.

The public half is kept beside it, so that trails still verify once the key is lost or replaced.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from orchestrator.config.paths import home
from orchestrator.errors import ConfigError, OrchestratorError, SandboxError
from orchestrator.guard.trail import HEAD_FILE
from orchestrator.store.disk import replace_durably

_MEND = "Restore it, or get a new one with `orchestrator rebuild --accept-loss`."


def signing_key() -> Ed25519PrivateKey:
    """This host's key. It is made on first use, and never in the place of one that was lost."""
    file = _key_file()
    try:
        # Asked twice, since another process may make the key and use it in between.
        if not file.exists() and was_used() and not file.exists():
            raise SandboxError(f"The key that signed this host's trails, {file}, is gone. {_MEND}")
        if not file.exists():
            _create(file)
        key = _read(file)
    except OSError as error:
        raise SandboxError(f"Cannot use the audit key {file}: {error.strerror}.") from None
    if key is None:
        raise ConfigError(f"{file} is not an Ed25519 private key. {_MEND}")
    public, copy = public_pem(key), _public_file(key)
    with suppress(OSError):  # the folder may be read-only
        if not copy.exists() or copy.read_bytes() != public:
            replace_durably(copy, public)
    return key


def public_pem(key: Ed25519PrivateKey) -> bytes:
    return _as_pem(key.public_key())


def id_of(key: Ed25519PublicKey) -> str:
    """The SHA-256 of what `audit key` prints."""
    return hashlib.sha256(_as_pem(key)).hexdigest()


def known_keys() -> tuple[Ed25519PublicKey, ...]:
    """This host's public key, its earlier ones, and any that were put beside them.

    Makes no key: a new one could only call every trail forged.
    """
    if not (_key_file().exists() or _public_files()):
        raise ConfigError(
            f"This host has no audit key. Restore {_key_file()}, or run `orchestrator audit key > "
            "host.pem` on the host that wrote the trail and give that to `audit verify --key`."
        )
    try:
        own = [signing_key()]  # which raises, if there are only public halves
    except OrchestratorError:
        if not _public_files():
            raise
        own = []
    others = [file for file in _public_files() if file not in map(_public_file, own)]
    return *(key.public_key() for key in own), *map(read_public_key, others)


def read_public_key(file: Path) -> Ed25519PublicKey:
    try:
        with suppress(ValueError, UnsupportedAlgorithm):
            if isinstance(key := pem.load_pem_public_key(file.read_bytes()), Ed25519PublicKey):
                return key
    except OSError as error:
        raise ConfigError(f"Cannot read the key {file}: {error.strerror}.") from None
    raise ConfigError(
        f"{file} is not the public key that `orchestrator audit key` prints. Restore it."
    )


def is_genuine(keys: Iterable[Ed25519PublicKey], signature: bytes, message: bytes) -> bool:
    for key in keys:
        with suppress(InvalidSignature):
            key.verify(signature, message)
            return True
    return False


def was_used() -> bool:
    return bool(_public_files()) or any(home().glob(f"runs/*/{HEAD_FILE}"))


def is_lost() -> bool:
    return _read(_key_file()) is None if _key_file().exists() else was_used()


def replace_lost(aside: Path) -> None:
    with suppress(FileNotFoundError):
        _key_file().rename(aside / _key_file().name)
    _create(_key_file())
    signing_key()


def _as_pem(key: Ed25519PublicKey) -> bytes:
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)


def _key_file() -> Path:
    return home() / "keys" / "audit.pem"


def _public_file(key: Ed25519PrivateKey) -> Path:
    return _key_file().with_name(f"{id_of(key.public_key())[:16]}.pub")


def _public_files() -> list[Path]:
    return sorted(_key_file().parent.glob("*.pub"))


def _read(file: Path) -> Ed25519PrivateKey | None:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = pem.load_pem_private_key(file.read_bytes(), password=None)
        return key if isinstance(key, Ed25519PrivateKey) else None
    return None


def _create(file: Path) -> None:
    """The key appears whole or not at all, and of two processes that race, the first wins."""
    file.parent.mkdir(mode=0o700, exist_ok=True)
    form = pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    with tempfile.NamedTemporaryFile(dir=file.parent, buffering=0) as draft:  # mode 0600
        draft.write(Ed25519PrivateKey.generate().private_bytes(*form))
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, file)

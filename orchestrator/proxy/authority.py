"""A certificate authority that lives as long as one sandbox, and that only that sandbox trusts.

Its key exists in this process's memory and nowhere else.
"""

import functools
import secrets
import ssl
import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from orchestrator.config.hosts import address_of

CACHED_HOSTS = 64  # under a wildcard rule, the container chooses how many names there are

_PEM = serialization.Encoding.PEM
_CLOCK_SKEW = timedelta(days=1)  # a remote engine has its own clock
_LIFETIME = timedelta(days=365)
_NEVER = ["content_commitment", "key_encipherment", "data_encipherment", "key_agreement"]
_NEVER += ["encipher_only", "decipher_only"]


class Authority:
    """Making a context writes a file, so ask for one in a thread."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = f"sandbox-orchestrator CA {secrets.token_hex(4)}"
        self.certificate = self._issue(self._name, self._key, [])
        self.server_context = functools.lru_cache(CACHED_HOSTS)(self._for_host)
        self.notice_context = functools.cache(self._context)
        """Answers for no host, with the given text as its name."""

    def _for_host(self, host: str) -> ssl.SSLContext:
        address = address_of(host)
        name = x509.IPAddress(address) if address else x509.DNSName(host)
        return self._context("sandbox-orchestrator proxy", x509.SubjectAlternativeName([name]))

    def _context(self, subject: str, *names: x509.ExtensionType) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        for_servers = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION
        # `ssl` loads a key only from a file, so this one goes there under a password we forget.
        password = secrets.token_hex().encode()
        locked = serialization.BestAvailableEncryption(password)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked))
            file.write(self._issue(subject, key, [*names, for_servers]))
            context.load_cert_chain(file.name, password=password)
        return context

    def _issue(
        self, subject: str, key: ec.EllipticCurvePrivateKey, extensions: list[x509.ExtensionType]
    ) -> bytes:
        now, ca = datetime.now(UTC), key is self._key
        usage = x509.KeyUsage(
            digital_signature=True, key_cert_sign=ca, crl_sign=ca, **dict.fromkeys(_NEVER, False)
        )
        builder = (
            x509.CertificateBuilder()
            .issuer_name(_common_name(self._name))
            .subject_name(_common_name(subject))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _LIFETIME)
            .add_extension(x509.BasicConstraints(ca, path_length=0 if ca else None), critical=True)
            .add_extension(usage, critical=True)
        )
        identifiers = [  # Python 3.13 and later insist on these
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in [*extensions, *identifiers]:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])

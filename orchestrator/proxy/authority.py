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


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _common_name(f"sandbox-orchestrator CA {secrets.token_hex(4)}")
        self.certificate = self._issue(
            self._name,
            self._key,
            critical=[x509.BasicConstraints(ca=True, path_length=0), _usage(signs_others=True)],
            other=[],
        )
        self.server_context = functools.lru_cache(CACHED_HOSTS)(self._server_context)
        self.notice_context = functools.cache(self._notice_context)

    def _notice_context(self, text: str) -> ssl.SSLContext:
        """Answers for no host, with `text` as its name. Call it in a thread."""
        return self._context(text, [])

    def _server_context(self, host: str) -> ssl.SSLContext:
        """What answers for this canonical host. It writes a file, so call it in a thread."""
        address = address_of(host)
        name = x509.IPAddress(address) if address else x509.DNSName(host)
        return self._context("sandbox-orchestrator proxy", [x509.SubjectAlternativeName([name])])

    def _context(self, subject: str, names: list[x509.ExtensionType]) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self._issue(
            _common_name(subject),
            key,
            critical=[
                x509.BasicConstraints(ca=False, path_length=None),
                _usage(signs_others=False),
            ],
            other=[*names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])],
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION
        # `ssl` loads a key only from a file, so this one goes there under a password we forget.
        password = secrets.token_hex().encode()
        locked = serialization.BestAvailableEncryption(password)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, locked))
            file.write(certificate)
            context.load_cert_chain(file.name, password=password)
        return context

    def _issue(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: list[x509.ExtensionType],
        other: list[x509.ExtensionType],
    ) -> bytes:
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder()
            .issuer_name(self._name)
            .subject_name(subject)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _LIFETIME)
        )
        identifiers = [  # Python 3.13 and later insist on these
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in [*critical, *other, *identifiers]:
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _usage(*, signs_others: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_others,
        crl_sign=signs_others,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )

"""Tells public addresses from all the others.

The tables follow IANA's special-purpose registries. `ipaddress.is_global` is not used: its answers
change between Python releases, and it passes NAT64, which can wrap any IPv4 address.
"""

from ipaddress import ip_network

from orchestrator.config.hosts import Address

_RANGES = [
    ("loopback", "127.0.0.0/8 ::1/128"),
    ("private", "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 fc00::/7"),
    # Clouds serve their metadata here. Azure also uses one address that looks public.
    ("link-local", "169.254.0.0/16 168.63.129.16/32 fe80::/10"),
    ("multicast", "224.0.0.0/4 ff00::/8"),
    ("translated", "::ffff:0:0/96 64:ff9b::/96 64:ff9b:1::/48"),  # mapped, and NAT64
    ("translated", "2001::/32 2002::/16 192.88.99.0/24"),  # Teredo, and 6to4 with its relays
    ("reserved", "0.0.0.0/8"),  # Linux takes 0.0.0.0 for loopback
    ("reserved", "192.0.0.0/24 198.18.0.0/15 240.0.0.0/4 2001::/23"),
    ("reserved", "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20"),  # examples
    ("reserved", "::/3 4000::/2 8000::/1"),  # all outside 2000::/3, the only global IPv6 range
]
_NOT_PUBLIC = [(ip_network(text), kind) for kind, ranges in _RANGES for text in ranges.split()]
_ISATAP = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")  # under any prefix, before an IPv4 address


def non_public_kind(address: Address) -> str | None:
    """A word for what the address is, such as "loopback", or None if it is public."""
    for network, kind in _NOT_PUBLIC:
        if address in network:
            return kind
    return "translated" if address.packed[8:12] in _ISATAP else None

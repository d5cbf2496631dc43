"""Classifies IP addresses as public or not."""

from ipaddress import IPv4Address, IPv6Address, ip_network

type Address = IPv4Address | IPv6Address

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
_RESERVED_NETWORKS = [  # not public, although `is_global` is true in some or all Python versions
    ip_network("168.63.129.16/32"),  # Azure's host services
    ip_network("192.0.0.0/24"),
    ip_network("192.88.99.0/24"),
    ip_network("2002::/16"),  # 6to4, a tunnel to any IPv4 address
    ip_network("3fff::/20"),
]


def unwrap_ipv4(address: Address) -> Address:
    """Return the IPv4 address in an IPv4-mapped or NAT64 `address`, and otherwise `address`."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def is_public(address: Address) -> bool:
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    is_reserved = address.is_multicast or any(address in network for network in _RESERVED_NETWORKS)
    return address.is_global and not is_reserved

"""Tells the internet's addresses from those that only this machine or its network can reach."""

from ipaddress import IPv4Address, ip_address, ip_network

# Listed here, since `is_global` passes multicast, and has changed between releases of Python.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        "0.0.0.0/8",  # this machine
        "10.0.0.0/8",  # private
        "100.64.0.0/10",  # shared by a carrier, a cloud or a VPN
        "127.0.0.0/8",  # loopback
        "168.63.129.16/32",  # Azure's service to its own machines
        "169.254.0.0/16",  # link-local, where clouds keep a machine's credentials
        "172.16.0.0/12",  # private
        "192.0.0.0/24",  # protocols
        "192.0.2.0/24",  # documentation
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",  # private
        "198.18.0.0/15",  # benchmarks
        "198.51.100.0/24",  # documentation
        "203.0.113.0/24",  # documentation
        "224.0.0.0/3",  # multicast, reserved and broadcast
        "2001::/23",  # protocols, among them Teredo, which wraps an IPv4 address
        "2001:db8::/32",  # documentation
        "2002::/16",  # 6to4, which also wraps an IPv4 address
        "3fff::/20",  # documentation
    )
]
_GLOBAL_IPV6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")  # how a machine with only IPv6 reaches an IPv4 site


def is_public(host: str) -> bool:
    """Returns False unless `host` is an address in its usual spelling.

    Libraries differ on the rest.
    """
    try:
        address = ip_address(host)
    except ValueError:
        return False
    if address in _NAT64:
        address = IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_IPV6:
        return False
    return not any(address in network for network in _NOT_PUBLIC)

"""Who may use the server: by which names, from which web pages, and with which key.

Any page in a browser can send requests to loopback, and the browser then names the page's site in
`Origin`. A site can also point its own name at loopback, to pass for the server itself. That name
then stands in `Host`.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from pinfer_tune.system.errors import InputError

ANY = "*"
_NULL_ORIGIN = "null"  # the origin of a local file, but also of any site's sandboxed frame
_DEFAULT_PORTS = {"http": 80, "https": 443}
_AUTHORITY = re.compile(
    r"(?P<name>\[[0-9a-f:.]+\]|[\w.-]+)(:(?P<port>[0-9]{1,5})?)?", re.IGNORECASE
)


class _Authority(NamedTuple):
    name: str
    port: int | None


def _parse_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(name: str) -> bool:
    address = _parse_ip(name)
    # No site can have a name under `localhost`.
    return address.is_loopback if address else name.rpartition(".")[2] == "localhost"


def _parse_authority(text: str) -> _Authority | None:
    """Normalises `name` or `name:port`. Returns None if it is malformed."""
    if not (found := _AUTHORITY.fullmatch(text)):
        return None
    name, port = found["name"].strip("[]"), int(found["port"]) if found["port"] else None
    try:
        name = str(_parse_ip(name) or name.removesuffix(".").encode("idna").decode().lower())
    except UnicodeError:
        return None
    return _Authority(name, port) if name and (port or 0) < 1 << 16 else None


def _parse_origin(text: str) -> tuple[str, _Authority] | None:
    """Normalises `scheme://name:port`. Returns None if it is malformed."""
    scheme, _, rest = text.lower().removesuffix("/").partition("://")
    if not (re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme) and (authority := _parse_authority(rest))):
        return None
    return scheme, authority._replace(port=authority.port or _DEFAULT_PORTS.get(scheme))


def _allowed_origin(text: str) -> object:
    if text.lower() in (ANY, _NULL_ORIGIN):
        return text.lower()
    if not (origin := _parse_origin(text)):
        raise InputError(
            f"--allow-origin {text!r} is not an origin; "
            "give a scheme, a host and no path, such as http://localhost:3000"
        )
    return origin


def _host_name(text: str) -> str | None:
    authority = _parse_authority(f"[{text}]" if ":" in text and _parse_ip(text) else text)
    return authority.name if authority else None


def _allowed_host(text: str) -> str:
    if not (name := ANY if text == ANY else _host_name(text)):
        raise InputError(f"--allow-host {text!r} is not a host's name, such as llm.example.com")
    return name


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = field(default=(), repr=False)
    origins: frozenset[object] = frozenset()
    hosts: frozenset[str] = frozenset()
    on_a_network: bool = False

    @classmethod
    def of(cls, keys: Iterable[str], origins: Iterable[str], hosts: Iterable[str]) -> Self:
        return cls(
            tuple(keys),
            frozenset(_allowed_origin(origin.strip()) for origin in origins),
            frozenset(_allowed_host(host.strip()) for host in hosts),
        )

    def listening_at(self, host: str, address: str) -> Self:
        """Adds the server's own names. `host` is the --host that resolved to `address`."""
        on_a_network = not _is_loopback(address)
        names = [host, socket.gethostname()] if on_a_network else [host]
        own = {name for name in map(_host_name, names) if name}
        return replace(self, hosts=self.hosts | own, on_a_network=on_a_network)

    def allows_host(self, host: str) -> bool:
        """Any port is allowed, since a tunnel or a container may forward another port here."""
        if not (authority := _parse_authority(host)):
            return False
        # Any IP address is safe, since a site cannot use one as its name. Behind NAT, ours varies.
        is_ours = _is_loopback(authority.name) or (self.on_a_network and _parse_ip(authority.name))
        return bool(is_ours or self.hosts & {ANY, authority.name})

    def allows_origin(self, text: str, host: str) -> bool:
        """`host` is the request's Host. A page on another port of this machine is foreign too."""
        origin, own = _parse_origin(text), _parse_origin(f"http://{host}")
        if self.origins & {ANY, origin or text}:
            return True
        if not (origin and own) or (origin[0], origin[1].port) != (own[0], own[1].port):
            return False
        return origin == own or (_is_loopback(origin[1].name) and _is_loopback(own[1].name))

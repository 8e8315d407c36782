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
_NO_SITE = "null"  # the origin of a local file, but also of any site's sandboxed frame
_DEFAULT_PORTS = {"http": 80, "https": 443}
_AUTHORITY = re.compile(
    r"(?P<name>\[[0-9a-f:.]+\]|[\w.-]+)(:(?P<port>[0-9]{1,5})?)?", re.IGNORECASE
)


class _Authority(NamedTuple):
    name: str
    port: int | None


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(name: str) -> bool:
    address = _address(name)
    # No site can have a name under `localhost`.
    return address.is_loopback if address else name.rpartition(".")[2] == "localhost"


def _authority(text: str) -> _Authority | None:
    """A name and perhaps a port, in one spelling. None if it is malformed."""
    if not (found := _AUTHORITY.fullmatch(text)):
        return None
    name, port = found["name"].strip("[]"), int(found["port"]) if found["port"] else None
    try:
        name = str(_address(name) or name.removesuffix(".").encode("idna").decode().lower())
    except UnicodeError:
        return None
    return _Authority(name, port) if name and (port or 0) < 1 << 16 else None


def _origin(text: str) -> tuple[str, _Authority] | None:
    """A scheme and what follows it, in one spelling. None if it is malformed."""
    scheme, _, rest = text.lower().removesuffix("/").partition("://")
    if not (re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme) and (authority := _authority(rest))):
        return None
    return scheme, authority._replace(port=authority.port or _DEFAULT_PORTS.get(scheme))


def _allowed_origin(text: str) -> object:
    if text.lower() in (ANY, _NO_SITE):
        return text.lower()
    if not (origin := _origin(text)):
        raise InputError(
            f"--allow-origin {text!r} is not an origin; "
            "give a scheme, a host and no path, such as http://localhost:3000"
        )
    return origin


def _host_name(text: str) -> str | None:
    authority = _authority(f"[{text}]" if ":" in text and _address(text) else text)
    return authority.name if authority else None


def _allowed_host(text: str) -> str:
    if not (name := ANY if text == ANY else _host_name(text)):
        raise InputError(f"--allow-host {text!r} is not a host's name, such as llm.example.com")
    return name


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    origins: frozenset[object] = frozenset()
    hosts: frozenset[str] = frozenset()
    on_a_network: bool = False

    @classmethod
    def of(cls, key: str | None, origins: Iterable[str], hosts: Iterable[str]) -> Self:
        return cls(
            key,
            frozenset(_allowed_origin(origin.strip()) for origin in origins),
            frozenset(_allowed_host(host.strip()) for host in hosts),
        )

    def listening_at(self, asked: str, address: str) -> Self:
        """Adds the server's own names. `asked` is the --host that led to `address`."""
        on_a_network = not _is_loopback(address)
        names = [asked, socket.gethostname()] if on_a_network else [asked]
        own = {name for name in map(_host_name, names) if name}
        return replace(self, hosts=self.hosts | own, on_a_network=on_a_network)

    def allows_host(self, host: str) -> bool:
        """With any port, since a tunnel or a container may lead another one here."""
        if not (authority := _authority(host)):
            return False
        # No site can pass an address off as its own name, and a router may have changed ours.
        is_ours = _is_loopback(authority.name) or (self.on_a_network and _address(authority.name))
        return bool(is_ours or self.hosts & {ANY, authority.name})

    def allows_origin(self, text: str, host: str) -> bool:
        """`host` is the request's Host. A page on another port of this machine is foreign too."""
        origin, own = _origin(text), _origin(f"http://{host}")
        if self.origins & {ANY, origin or text}:
            return True
        if not (origin and own) or (origin[0], origin[1].port) != (own[0], own[1].port):
            return False
        return origin == own or (_is_loopback(origin[1].name) and _is_loopback(own[1].name))

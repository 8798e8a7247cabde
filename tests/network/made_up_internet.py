"""A host with addresses of its own, and a second network namespace that plays everything else."""

import ctypes
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler

from envfarm.guest import dns

PUBLIC, OTHER_PUBLIC, PUBLIC_IPV6 = "11.0.0.2", "11.0.0.3", "2a00:1::2"
PRIVATE, LINK_LOCAL = "10.9.0.2", "169.254.77.2"
OWN_PUBLIC, OWN_PRIVATE, OWN_BY_ROUTE = "11.0.0.1", "10.9.0.1", "11.0.9.9"
GREET, OTHER_GREET, ECHO, CUT, HTTPS, CLOSED = 7001, 7002, 7003, 7004, 443, 7009

NAMES = {
    "pypi.test": PUBLIC,
    "a.cdn.test": PUBLIC,
    "other.test": OTHER_PUBLIC,
    "mirror.test": PRIVATE,
    "private.cdn.test": PRIVATE,
    "link.test": LINK_LOCAL,
    "own.test": OWN_PUBLIC,
    "loop.test": "127.0.0.1",
    "zero.test": "0.0.0.0",
}
HOSTS = f"127.0.0.1 localhost\n{PUBLIC_IPV6} six.test\n::ffff:127.0.0.1 mapped.test\n"
_CLONE_NEWNET = 0x40000000


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    request_queue_size = 256
    daemon_threads = True


class Internet:
    def __init__(self, folder):
        self.www = folder / "www"
        self.www.mkdir()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _run(f"""cd {folder}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
            -subj /CN=pypi.test -addext subjectAltName=DNS:pypi.test -keyout key -out cert""")
        self._tls.load_cert_chain(folder / "cert", folder / "key")
        self.certificate = (folder / "cert").read_bytes()
        self.names = dict(NAMES)
        """A list of addresses is answered from in turn."""
        self.lookups, self.greeted, self.echoing = [], [], set()

    def greet(self, place, connection, *_):
        self.greeted.append(place)
        with suppress(OSError):
            connection.sendall(place.encode())

    def echo(self, connection, *_):
        self.echoing.add(connection)
        with suppress(OSError):
            while data := connection.recv(1 << 16):
                connection.sendall(data)
            connection.sendall(b"end")
        self.echoing.remove(connection)

    def cut(self, connection, *_):
        connection.recv(1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()

    def serve_files(self, connection, *place):
        with suppress(OSError), self._tls.wrap_socket(connection, server_side=True) as secure:
            SimpleHTTPRequestHandler(secure, *place, directory=self.www)
            secure.unwrap()

    def resolve(self, request, client, _):
        message, server = request
        query = dns.parse_query(message)
        self.lookups.append(query.name)
        if not (found := self.names.get(query.name)):
            reply = query.no_such_name()
        elif query.wants_address:
            address = found if isinstance(found, str) else found.pop(0)
            reply = query.answer(socket.inet_aton(address))
        else:
            reply = query.no_records()
        server.sendto(reply, client)


@contextmanager
def made_up_internet(folder):
    interfaces = [name for _, name in socket.if_nameindex()]
    routes = _run("ip route show table all").strip()
    assert "lo" in interfaces and not routes, "run this through test_sealed.py"
    _use_own_resolver(folder)
    internet = Internet(folder)
    # A socket stays in the namespace of the thread that made it.
    with ThreadPoolExecutor(1) as outside, ExitStack() as stack:
        servers = outside.submit(_start_outside, internet).result()
        _run(f"""ip link set lo up; ip link set near up
            ip address add {OWN_PUBLIC}/24 dev near; ip address add {OWN_PRIVATE}/24 dev near
            ip address add 169.254.77.1/24 dev near; ip address add 2a00:1::1/64 dev near nodad
            ip route add local {OWN_BY_ROUTE} dev lo""")
        servers.append(Server(("::", GREET), partial(internet.greet, "host")))
        servers.append(socketserver.UDPServer(("127.0.0.1", 53), internet.resolve))
        for server in servers:
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
            stack.callback(server.shutdown)
        yield internet


def _start_outside(internet):
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
    _run(f"""ip link add name far type veth peer name near netns {os.getpid()}
        ip link set lo up; ip link set far up; ip address add {PUBLIC_IPV6}/64 dev far nodad
        for address in {PUBLIC} {OTHER_PUBLIC} {PRIVATE} {LINK_LOCAL}; do
            ip address add $address/24 dev far
        done""")
    greet = partial(internet.greet, "outside")
    handlers = {GREET: greet, OTHER_GREET: greet, ECHO: internet.echo, CUT: internet.cut}
    handlers[HTTPS] = internet.serve_files
    return [Server(("::", port), handler) for port, handler in handlers.items()]


def _use_own_resolver(folder):
    files = {"hosts": HOSTS, "resolv.conf": "nameserver 127.0.0.1\n"}
    files["nsswitch.conf"] = "passwd: files\ngroup: files\nhosts: files dns\n"
    for name, text in files.items():
        (folder / name).write_text(text)
        _run(f"mount --bind {folder / name} /etc/{name}")
    # This daemon would look names up from outside the namespace.
    _run("if [ -d /run/nscd ]; then mount -t tmpfs none /run/nscd; fi")


def _run(script):
    environment = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    return subprocess.check_output(["sh", "-ec", script], env=environment, text=True)

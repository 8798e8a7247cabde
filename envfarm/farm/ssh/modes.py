"""Translates the terminal that an SSH client asks for (RFC 4254, section 8) to Linux's terms."""

import termios

import asyncssh

from envfarm.farm.ssh.session import Terminal

_FLAGS = {
    0: "IGNPAR PARMRK INPCK ISTRIP INLCR IGNCR ICRNL IXON IXANY IXOFF IMAXBEL",
    1: "OPOST ONLCR OCRNL ONOCR ONLRET",
    3: "ISIG ICANON ECHO ECHOE ECHOK ECHONL NOFLSH TOSTOP IEXTEN ECHOCTL ECHOKE",
}
_CHARACTERS = "VINTR VQUIT VERASE VKILL VEOF VEOL VEOL2 VSTART VSTOP VSUSP VREPRINT VLNEXT"
_NO_CHARACTER = 255


def requested_terminal(channel: asyncssh.SSHServerChannel[bytes]) -> Terminal | None:
    if (kind := channel.get_terminal_type()) is None:
        return None

    def asked(names: str) -> list[tuple[int, int]]:
        modes = channel.get_terminal_modes()
        codes = {getattr(termios, name): getattr(asyncssh, f"PTY_{name}") for name in names.split()}
        return [(linux, modes[ssh]) for linux, ssh in codes.items() if ssh in modes]

    flags = [(word, mask, bool(on)) for word, names in _FLAGS.items() for mask, on in asked(names)]
    characters = [(index, code * (code < _NO_CHARACTER)) for index, code in asked(_CHARACTERS)]
    return Terminal(kind, channel.get_terminal_size(), flags, characters)

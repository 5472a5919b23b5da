import errno
import logging

from kubeletdnat.host import sockets


def test_sockets_that_cannot_be_listed_are_logged(monkeypatch, caplog):
    def unsupported(protocol):
        raise OSError(errno.EPROTONOSUPPORT, "Protocol not supported")

    monkeypatch.setattr(sockets, "Socket", unsupported)
    assert list(sockets.streams()) == []
    assert [(each.levelno, each.msg[:23]) for each in caplog.records] == [
        (logging.WARNING, "cannot list connections")
    ]

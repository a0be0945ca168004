"""TLS for a local cluster, in which one broken connection leaves the others alone.

Python leaves a broken pipe on OpenSSL's error queue, which all of a thread's sockets share
(cpython issue 148594). Healthy sockets then report it, and their workers leave for good.
"""

import ssl
from contextlib import suppress
from typing import Any

import distributed

_SPARE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _clear_errors() -> None:
    with suppress(ssl.SSLError):
        _SPARE.set_ciphers("none")  # its refusal empties the queue


class _Socket(ssl.SSLSocket):
    def read(self, *arguments: Any, **options: Any) -> Any:
        _clear_errors()
        return super().read(*arguments, **options)

    def send(self, *arguments: Any, **options: Any) -> int:
        _clear_errors()
        return super().send(*arguments, **options)


class Security(distributed.Security):  # type: ignore[misc]
    def _get_tls_context(self, *arguments: Any) -> ssl.SSLContext:
        context = super()._get_tls_context(*arguments)
        context.sslsocket_class = _Socket
        return context

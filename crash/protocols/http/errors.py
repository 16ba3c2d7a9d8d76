"""The errors that an HTTP request can get: 429 and 503, as from a rate limiter or a load balancer.

The request never reaches the server, so it has no effect.
"""

from http import HTTPStatus

from ninelives.crash.protocols.errors import ErrorInjection

_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


def plan_errors() -> dict[str, ErrorInjection]:
    return {str(status.value): _Rejection(status) for status in _STATUSES}


class _Rejection(ErrorInjection):
    def __init__(self, status: HTTPStatus) -> None:
        super().__init__()
        self._status = status

    def start(self) -> bytes:
        return b""

    def rewrite_message(self, message: bytes) -> bytes:
        self.on_failure()
        body = f'{{"error": "{self._status.phrase}"}}'
        lines = (
            f"HTTP/1.1 {self._status.value} {self._status.phrase}",
            "Retry-After: 1",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            "",
            body,
        )
        return "\r\n".join(lines).encode()

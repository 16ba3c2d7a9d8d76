"""Records the HTTP requests that reach a server, and tells the interceptor of them."""

from itertools import count

from ninelives.crash.protocols.http.request import HttpRequest
from ninelives.crash.protocols.normalization import ValueFormatter, join_line
from ninelives.crash.redaction import Redactor
from ninelives.harness.execution.interceptor import Interceptor
from ninelives.harness.execution.recorder import Recorder
from ninelives.harness.model.history import Event, EventKind, RecordedRequest


class HttpLog:
    """Implements `crash.proxy.http.RequestObserver`."""

    def __init__(self, recorder: Recorder, interceptor: Interceptor, redactor: Redactor) -> None:
        self._recorder = recorder
        self._interceptor = interceptor
        self._redactor = redactor
        self._formatter = ValueFormatter(redactor)
        self._numbers = count(1)
        self._open_numbers: dict[HttpRequest, int] = {}

    def on_arrival(self, service: str, worker: str, request: HttpRequest) -> None:
        self._open_numbers[request] = number = next(self._numbers)
        self._add_open_request(service, worker, 1)
        self._interceptor.on_inbound_traffic(service, is_arrival=True)
        text = join_line(request.format_request(self._formatter.format_display))
        record = self._create_record(worker, request)
        self._add_event(EventKind.HTTP_REQUEST, service, text, number, request=record)

    def on_end(self, service: str, worker: str, request: HttpRequest, status: int | None) -> None:
        number = self._open_numbers.pop(request)
        self._add_open_request(service, worker, -1)
        self._interceptor.on_inbound_traffic(service, is_arrival=False)
        if status:
            self._add_event(EventKind.HTTP_RESPONSE, service, str(status), number, status=status)

    def _add_open_request(self, service: str, worker: str, difference: int) -> None:
        servers = self._interceptor.servers
        servers[service].inbound_count += difference
        if worker in servers:
            servers[worker].outbound_count += difference

    def _add_event(
        self,
        kind: EventKind,
        service: str,
        detail: str,
        number: int,
        request: RecordedRequest | None = None,
        status: int | None = None,
    ) -> None:
        recorder = self._recorder
        recorder.read_job_events()
        recorder.append_event(
            Event(
                recorder.get_time_ns(),
                kind,
                service,
                recorder.get_incarnation(service),
                detail=detail,
                request_number=number,
                request=request,
                status=status,
            )
        )

    def _create_record(self, worker: str, request: HttpRequest) -> RecordedRequest:
        def redact_bytes(value: bytes) -> bytes:
            text = request.redact_credentials(value).decode(errors="surrogateescape")
            return self._redactor.redact_data(text).encode(errors="surrogateescape")

        headers: dict[str, str] = {}
        for name, value in request.iter_redacted_headers():
            key = name.decode()
            text = redact_bytes(value).decode("latin-1")
            headers[key] = f"{headers[key]}, {text}" if key in headers else text
        method = request.head.method.decode()
        path = redact_bytes(request.head.target).decode("latin-1")
        return RecordedRequest(worker, method, path, headers, redact_bytes(request.body))

"""Calls the registry under test, and compares each result with the expected one.

The client's log names retainers r1, r2, ... in the order of their issue, so the log of a correct
registry is the same on every store. Transcripts store the log, and its tail is a failure's witness.
"""

import hashlib
import inspect
import reprlib
import uuid
from collections.abc import Sequence
from typing import Any, NoReturn

from ninelives.engines.lease import Claim, NotHeld, Pact
from ninelives.harness.conformance.case import ContractViolation, classify_exception
from ninelives.harness.conformance.watchdog import Watchdog
from ninelives.harness.model.result import NotRun
from ninelives.scenarios.lease.conformance.drivers import Driver, resolve_awaitable

LEASE_MILLIS = 1000
DOCKET = "jobs"
HOLDER_OPERATIONS = ("heartbeat", "fulfill", "breach", "release")

# These keep a failure's message short.
_MAX_WITNESS_CALLS = 12
_MAX_LISTED_PACTS = 4


def create_uuid(seed: object) -> str:
    """Return a pseudorandom UUID that depends only on `seed`."""
    return str(uuid.UUID(bytes=hashlib.sha256(str(seed).encode()).digest()[:16], version=4))


def create_pact(number: int, docket: str = DOCKET) -> Pact:
    return Pact(create_uuid(number), docket, "job", b"%d" % number)


def convert_to_claim(result: Any) -> Claim | None:
    """Convert the result of `claim`, which may be any object with the attributes of a `Claim`."""
    if result is None:
        return None
    try:
        source = result.pact
        pact = Pact(str(source.id), source.docket, source.kind, bytes(memoryview(source.clause)))
        hash(result.retainer)
        return Claim(pact, result.retainer, result.lease_expiry, getattr(result, "token", None))
    except (AttributeError, TypeError) as error:
        message = f"claim returned {reprlib.repr(result)}, not a Claim: {error}"
        raise ContractViolation(message) from None


class RegistryClient:
    def __init__(
        self, registry: Any, pacts: Sequence[Pact], watchdog: Watchdog, driver: Driver
    ) -> None:
        self.registry = registry
        self.log: list[str] = []
        self.is_async = False
        self._watchdog = watchdog
        self._driver = driver
        self._pact_names = {pact.id: f"p{number}" for number, pact in enumerate(pacts, 1)}
        self._retainer_names: dict[str, str] = {}

    def call_registry(self, operation: str, *arguments: Any) -> Any:
        """Make one call under the timeout, without logging it or checking its result.

        `NotHeld` from a holder's operation propagates. Any other exception is classified.
        """
        with self._watchdog.guard_backend_call(operation):
            try:
                result = getattr(self.registry, operation)(*arguments)
                self.is_async |= inspect.isawaitable(result)
                return resolve_awaitable(result, self._driver)
            except (Exception, SystemExit) as error:
                if isinstance(error, NotHeld) and operation in HOLDER_OPERATIONS:
                    raise
                line = f"{self.format_call(operation, *arguments)} -> {type(error).__name__}"
                raise classify_exception(operation, error, self._build_witness(line)) from error

    def require_method(self, name: str) -> None:
        if not hasattr(self.registry, name):
            raise NotRun(f"the registry has no {name}(), which is optional")

    def expect_claim(self, now: int, *pacts: Pact, dockets: Sequence[str] = (DOCKET,)) -> Claim:
        """Make a claim that must return one of `pacts`, with a retainer never issued before."""
        retainer_count = len(self._retainer_names)
        claim = self._claim_and_log(dockets, now)
        if claim is None or claim.pact.id not in {pact.id for pact in pacts}:
            names = [self.get_pact_name(pact) for pact in pacts[:_MAX_LISTED_PACTS]]
            if len(pacts) > _MAX_LISTED_PACTS:
                names.append("another")
            self.fail_last_call(f"should give {' or '.join(names)}")
        if len(self._retainer_names) == retainer_count:
            self.fail_last_call("should give a fresh retainer")
        return claim

    def expect_no_claim(self, now: int, dockets: Sequence[str] = (DOCKET,)) -> None:
        if self._claim_and_log(dockets, now) is not None:
            self.fail_last_call("should give nothing")

    def expect_claim_fields(self, claim: Claim, pact: Pact, expiry: int) -> None:
        """`claim`, the result of the last call, must contain `pact` unchanged and `expiry`."""
        for field in ("docket", "kind", "clause"):
            if (actual := getattr(claim.pact, field)) != (expected := getattr(pact, field)):
                self.fail_last_call(
                    f"should have {field} {reprlib.repr(expected)}, not {reprlib.repr(actual)}"
                )
        if claim.lease_expiry != expiry:
            self.fail_last_call(f"should expire at {expiry}")

    def expect_success(self, operation: str, retainer: str, *instant: int) -> None:
        if not self._apply_and_log(operation, retainer, *instant):
            self.fail_last_call("should succeed")

    def expect_refusal(self, operation: str, retainer: str, *instant: int) -> None:
        if self._apply_and_log(operation, retainer, *instant):
            self.fail_last_call("should raise NotHeld")

    def fail_last_call(self, expectation: str) -> NoReturn:
        line = self.log.pop()
        witness = self._build_witness(f"{line}    <- {expectation}")
        raise ContractViolation(f"{line}, but {expectation}", witness)

    def get_pact_name(self, pact: Pact) -> str:
        return self._pact_names.get(pact.id) or f"pact {pact.id}"

    def format_call(self, operation: str, *arguments: Any) -> str:
        texts = [str(argument) for argument in arguments]
        if operation in HOLDER_OPERATIONS:
            texts[0] = self._retainer_names.get(arguments[0], "unissued")
        return f"{operation}({', '.join(texts)})"

    def format_claim(self, claim: Claim | None) -> str:
        """Format `claim`, and assign the next name to its retainer if that is new."""
        if claim is None:
            return "nothing"
        names = self._retainer_names
        retainer = names.setdefault(claim.retainer, f"r{len(names) + 1}")
        return f"{self.get_pact_name(claim.pact)} held by {retainer} until {claim.lease_expiry}"

    def _claim_and_log(self, dockets: Sequence[str], now: int) -> Claim | None:
        claim = convert_to_claim(self.call_registry("claim", list(dockets), now))
        call = self.format_call("claim", list(dockets), now)
        self.log.append(f"{call} -> {self.format_claim(claim)}")
        return claim

    def _apply_and_log(self, operation: str, *arguments: Any) -> bool:
        """Call a holder's operation. Return False if it raised `NotHeld`."""
        try:
            self.call_registry(operation, *arguments)
        except NotHeld:
            self.log.append(f"{self.format_call(operation, *arguments)} -> NotHeld")
            return False
        self.log.append(f"{self.format_call(operation, *arguments)} -> ok")
        return True

    def _build_witness(self, last_line: str) -> list[str]:
        omitted_count = len(self.log) - _MAX_WITNESS_CALLS
        header = [f"({omitted_count} earlier calls)"] if omitted_count > 0 else []
        return [*header, *self.log[-_MAX_WITNESS_CALLS:], last_line]

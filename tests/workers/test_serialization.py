"""A script's functions cannot be imported, so they are serialized by value."""

import subprocess
import sys
from textwrap import dedent, indent

import pytest

from ninelives.workers.serialization import serialize

SERIALIZE_CODE = """
import sys
from ninelives.workers.serialization import serialize
sys.stdout.buffer.write(serialize(work))
"""
DESERIALIZE_CODE = """
import sys
from ninelives.workers.serialization import deserialize
print(deserialize(sys.stdin.buffer.read())())
"""

SCRIPTS = {
    "closure": "work = (lambda answer: lambda: answer)(42)",
    "submodule": "import xml.dom.minidom\n"
    "work = lambda: xml.dom.minidom.parseString('<a>42</a>').firstChild.firstChild.data",
    "lazy module": "lazy import colorsys\nwork = lambda: colorsys.hsv_to_rgb(0, 0, 42)[0]",
    "lazy submodule": "lazy import xml.sax.saxutils\n"
    "work = lambda: (lambda: xml.sax.saxutils.escape('42'))()",
    "lazy name": "lazy from fractions import Fraction\nwork = lambda: Fraction(84, 2)",
    "annotation for a type checker": "def work(ctx: Unimported = 42): return ctx",
    "annotation that is used": "def other(x: int): ...\n"
    "work = lambda: other.__annotations__['x']('042')",
    "generic": "def work[T](answer: T = 42) -> T: return answer",
    "sentinel": "import dataclasses\nfrom dataclasses import MISSING\n"
    "work = lambda: MISSING is dataclasses.MISSING and 42",
    "submodule in nested code": "import xml.dom.minidom\n"
    "work = lambda: (lambda: xml.dom.minidom.Document().createTextNode('42').data)()",
    "weak reference": "import weakref\ncache = weakref.WeakValueDictionary()\n"
    "work = lambda: len(cache) + 42",
    "own sentinel": "UNSET = sentinel('UNSET')\ndef work(x=UNSET): return x is UNSET and 42",
    "unsubscriptable annotation": "def work(x: int[str] = 42): return x",
    "recursion with unresolved annotation": "def work(n: Unimported = 42):\n"
    "    return n and work(n - 1) + 1",
    "lock": "import threading\nlocks = threading.Lock(), threading.RLock()\n"
    "work = lambda: all(lock.acquire() for lock in locks) and 42",
    "event": "import threading\nstop = threading.Event()\nwork = lambda: stop.wait(0) or 42",
    "cached function": "import functools\n@functools.cache\n"
    "def count(n): return n and count(n - 1) + 1\nwork = lambda: count(42)",
}

IMPORTS = """
import abc, dataclasses, enum, functools, typing
from typing import *
"""
# Each runs at the top level of a script, and inside a function.
DEFINITIONS = {
    "TypedDict": """
        class Base(TypedDict, total=False):
            note: str
        class Job(Base):
            number: int
            owner: NotRequired[ReadOnly[str]]
        def work():
            assert is_typeddict(Job) and Job.__required_keys__ == {"number"}
            assert get_type_hints(Job) == {"note": str, "number": int, "owner": str}
            return Job(number=42)["number"]""",
    "recursive TypedDict": """
        class Node[T](TypedDict):
            value: T
            children: list[Node]
        def work():
            assert Node.__annotations__["children"] == list[Node]
            return Node[int](value=42, children=[])["value"]""",
    "TypedDict with unresolved annotation": """
        class Job(TypedDict):
            number: Unimported
        work = lambda: Job(number=42)["number"]""",
    "dataclass": """
        @dataclasses.dataclass(frozen=True, slots=True)
        class Job:
            number: int
            tags: list[str] = dataclasses.field(default_factory=list)
        job = Job(41)
        def work():
            assert get_type_hints(Job) == {"number": int, "tags": list[str]}
            assert job == Job(41)
            return dataclasses.asdict(dataclasses.replace(job, number=42))["number"]""",
    "dataclass with unresolved annotation": """
        @dataclasses.dataclass
        class Job:
            number: Unimported
            parent: Job | None = None
        work = lambda: dataclasses.astuple(Job(42))[0]""",
    "NamedTuple": """
        class Job(NamedTuple):
            number: int
            step: int = 2
            def advance(self):
                return self._replace(number=self.number + self.step)
        job = Job(40)
        def work():
            assert job == Job(40) == (40, 2) and get_type_hints(Job)["step"] is int
            return job.advance().number""",
    "generic NamedTuple": """
        class Pair[T](NamedTuple):
            left: T
        work = lambda: Pair[int](42).left""",
    "Enum": """
        class State(enum.StrEnum):
            DONE = enum.auto()
            def get_code(self):
                return 42
        class Mode(enum.Flag):
            READ = 1
            WRITE = 2
        state = State.DONE
        def work():
            assert State("done") is state and Mode.READ in Mode(3)
            return state.get_code()""",
    "Protocol": """
        @runtime_checkable
        class Runnable(Protocol):
            def run(self) -> int: ...
        class Job:
            def run(self):
                return 42
        class Explicit(Runnable):
            pass
        def work():
            assert isinstance(Job(), Runnable) and not isinstance(1, Runnable) and Explicit()
            return Job().run()""",
    "generic class": """
        class Box[T: int, *Ts, **P]:
            def __init__(self, value: T):
                self.value = value
        U = TypeVar("U")
        class Child(Box, Generic[U]):
            def __init__(self):
                super().__init__(42)
        work = lambda: Child[int]().value""",
    "generic with unresolved bound": """
        def work[T: Unimported](answer: T = 42) -> T:
            return answer""",
    "abstract class": """
        class Base(abc.ABC):
            @abc.abstractmethod
            def run(self): ...
        class Job(Base):
            @functools.cached_property
            def number(self):
                return 42
            def run(self):
                return self.number
        work = lambda: Job().run()""",
    "alias and NewType": """
        type Tree[T] = T | list[Tree[T]]
        JobId = NewType("JobId", int)
        type Count = int
        def work(tree: Tree[int] = 0) -> JobId:
            assert Count.__value__ is int
            return JobId(42)""",
}


def run_python(script, **options):
    return subprocess.check_output([sys.executable, "-c", script], timeout=180, **options)


@pytest.mark.parametrize("name", SCRIPTS)
def test_function_defined_in_script_works_in_new_interpreter(name):
    assert run_python(DESERIALIZE_CODE, input=run_python(SCRIPTS[name] + SERIALIZE_CODE)) == b"42\n"


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_class_defined_in_script_works_in_new_interpreter(name, is_local):
    source = dedent(DEFINITIONS[name])
    if is_local:
        source = f"def build():{indent(source, '    ')}\n    return work\nwork = build()"
    assert (
        run_python(DESERIALIZE_CODE, input=run_python(IMPORTS + source + SERIALIZE_CODE)) == b"42\n"
    )


def test_serialize_leaves_unresolved_annotations_unchanged():
    def work(job: Job):
        return job

    serialize(work)

    class Job:
        pass

    assert work.__annotations__ == {"job": Job}

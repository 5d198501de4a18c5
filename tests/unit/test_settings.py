"""What a script has set reaches its code in another process, or is refused by name."""

import importlib
import os
import pickle
import shutil
import socket
import sys
import threading
import uuid

import numpy as np
import pytest
from elsewhere import Elsewhere
from reading import saved

from raydist import serialization
from raydist.serialization import pickling
from raydist.util.redact import is_secret

# Not literals, since the source of this module is sent too.
SECRET, OTHER = uuid.uuid4().hex, uuid.uuid4().hex


@pytest.fixture(scope="module")
def worker():
    with Elsewhere() as process:
        yield process


@pytest.fixture
def write(tmp_path, monkeypatch, request):
    """`write(config=source, ...)` makes a new package with these modules, and returns it."""
    package = "package_" + "".join(filter(str.isalnum, request.node.name))

    def make(*, unimported=(), **sources):
        files = {f"{package}/{name}.py": source for name, source in sources.items()}
        monkeypatch.syspath_prepend(
            saved(tmp_path / "code", {f"{package}/__init__.py": "", **files})
        )
        for name in [name for name in sources if name not in unimported]:
            importlib.import_module(f"{package}.{name}")
        return sys.modules[package]

    yield make
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


def sent(fn):
    return pickle.dumps(serialization.serialize(fn, "model_fn"))


CONFIG = """
import argparse, dataclasses, enum, functools, threading

class Mode(enum.Enum):
    SLOW, FAST = 1, 2

@dataclasses.dataclass(frozen=True)
class Options:
    rate: int = 0

class Base:
    inherited = 0

class CFG(Base):
    rate = 0

class Guarded:
    def __init__(self):
        self.rate, self.lock, self.others = 0, threading.Lock(), [self] * 50

@functools.cache
def cached():
    return Guarded()

def negated(x):
    return -x

RATE, MODE, ACTIVATION = 0, Mode.SLOW, abs
SETTINGS, LOCKED = {"rate": 0, "inner": [0]}, {"rate": 0, "lock": threading.Lock()}
CHAIN = [threading.Lock(), 0]
OPTIONS, ARGS, GUARDED = Options(), argparse.Namespace(rate=0), Guarded()
"""
# How the script makes a setting 7, and a module whose `read` gives it.
CHANGES = {
    "attribute": ("config.RATE = 7", "read = lambda: config.RATE"),
    "taken by name": (
        "config.SETTINGS['inner'][0] = 7",
        "from .config import SETTINGS\ndef read(): return SETTINGS['inner'][0]",
    ),
    "late import": ("config.RATE = 7", "def read():\n from .config import RATE\n return RATE"),
    "new name": ("config.NEW = 7", "def read(): return getattr(config, 'NEW', 0)"),
    "computed name": ("config.RATE = 7", "def read(): return getattr(config, 'rate'.upper())"),
    "class": ("config.CFG.rate = 7", "def read(): return config.CFG.rate"),
    "base class": ("config.Base.inherited = 7", "def read(): return config.CFG().inherited"),
    "dataclass": ("config.OPTIONS = config.Options(7)", "def read(): return config.OPTIONS.rate"),
    "namespace": ("config.ARGS.rate = 7", "def read(args=config.ARGS): return args.rate"),
    "enum": (
        "config.MODE = config.Mode.FAST",
        "def read(): return 7 * (config.MODE is config.Mode.FAST)",
    ),
    "function": (
        "config.ACTIVATION = config.negated",
        "def read(): return config.ACTIVATION(7) + 14",
    ),
    "beside a lock": ("config.LOCKED['rate'] = 7", "def read(): return config.LOCKED['rate']"),
    "removed beside a lock": (
        "del config.LOCKED['rate']",
        "def read(): return config.LOCKED.get('rate', 7)",
    ),
    "appended beside a lock": ("config.CHAIN.append(7)", "def read(): return config.CHAIN[-1]"),
    "object with a lock": ("config.GUARDED.rate = 7", "def read(): return config.GUARDED.rate"),
    "cached result": ("config.cached().rate = 7", "def read(): return config.cached().rate"),
    "method": (
        "config.RATE = 7",
        "class Model:\n @property\n def rate(self): return config.RATE\ndef read(): return Model().rate",
    ),
    "decorated": (
        "config.RATE = 7",
        "import functools\ndef timed(fn): return functools.wraps(fn)(lambda: fn())\n"
        "@timed\n@functools.lru_cache(0)\ndef read(): return config.RATE",
    ),
    "table of lambdas": (
        "config.RATE = 7",
        "TABLE = {'a': lambda: config.RATE}\ndef read(): return TABLE['a']()",
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_changed_setting_arrives_and_then_its_next_value(kind, write, worker):
    change, reader = CHANGES[kind]
    package = write(config=CONFIG, model=f"from . import config\n{reader}")
    assert worker.call(sent(package.model.read)) == package.model.read() != 7
    exec(change, {"config": package.config})
    assert worker.call(sent(package.model.read)) == package.model.read() == 7


def test_an_import_sees_what_was_set_before_it(write, worker):
    model = """
import threading
from . import config
SLOTS = threading.Semaphore(config.RATE)
def read():
    return sum(SLOTS.acquire(False) for _ in range(9))
"""
    package = write(config=CONFIG, model=model, unimported=["model"])
    package.config.RATE = 7
    assert worker.call(sent(importlib.import_module(f"{package.__name__}.model").read)) == 7


def test_a_default_that_differs_leaves_the_sentinels_beside_it(write, worker):
    model = """
import dataclasses
from . import config
@dataclasses.dataclass
class Options:
    rate: int = config.RATE
    layers: list = dataclasses.field(default_factory=list)
def read():
    return vars(Options())
"""
    package = write(config=CONFIG, model=model, unimported=["model"])
    package.config.RATE = 7
    read = importlib.import_module(f"{package.__name__}.model").read
    package.config.RATE = 8
    assert worker.call(sent(read)) == {"rate": 7, "layers": []}


def test_a_global_from_the_machine_is_sent_once_the_script_assigns_it(write, worker):
    own = "import os\nPID = os.getpid()\ndef read(): return PID"
    package = write(host=own, script="from . import host\nhost.PID = 7", unimported=["script"])
    assert worker.call(sent(package.host.read)) != os.getpid()
    importlib.import_module(f"{package.__name__}.script")
    assert worker.call(sent(package.host.read)) == 7


def test_a_module_that_only_workers_import_sees_the_settings(write, worker):
    package = write(
        config=CONFIG,
        late="from . import config\ndef read(): return config.RATE",
        model="def read():\n from . import late\n return late.read()",
        unimported=["late"],
    )
    package.config.RATE = 7
    assert worker.call(sent(package.model.read)) == 7
    assert not hasattr(package, "late")


def test_a_name_that_was_deleted_again_is_gone(write, worker):
    package = write(
        config=CONFIG, model="from . import config\ndef read(): return hasattr(config, 'NEW')"
    )
    package.config.NEW = 1
    assert worker.call(sent(package.model.read))
    del package.config.NEW
    assert not worker.call(sent(package.model.read))


OWN = """
import logging, os, pathlib, socket, threading
import numpy as np

UNNAMED, UNNAMED_LINK = np.zeros(1 << 20), None
LOCK, LOG, NOTHING = threading.Lock(), logging.getLogger(__name__), object()
PID = os.getpid()
PATHS = {"data": pathlib.Path(__file__).parent / "data", "rate": 0}
CALLS, CACHE = [], {}
client, is_connected = None, False

def read(given=NOTHING):
    global client, is_connected
    if not is_connected:
        client, is_connected = threading.Event(), True
    if "model" not in CACHE:
        CACHE["model"] = threading.Lock()
    with LOCK, CACHE["model"]:
        LOG.debug("read")
        client.set()
        CALLS.append(1)
    return given is NOTHING, PID == os.getpid(), len(CALLS), PATHS
"""


def test_what_a_process_makes_for_itself_stays_its_own(write, worker, tmp_path):
    package = write(own=OWN)
    package.own.read()
    package.own.PATHS["rate"], package.own.UNNAMED_LINK = 7, threading.Lock()
    moved = shutil.copytree(tmp_path / "code", tmp_path / "moved")
    worker.call(sent(lambda: importlib.import_module("sys").path.append(str(moved))))
    payload = sent(package.own.read)
    assert len(payload) - len(sent(abs)) < 10_000
    paths = {"data": moved / package.__name__ / "data", "rate": 7}
    assert worker.call(payload) == (True, True, 2, paths)
    assert worker.call(payload) == (True, True, 3, paths)


LINKS = """
import numpy as np, threading
LINK, LOCK, OPTIONS, TABLE, PASSWORD = None, threading.Lock(), {}, np.zeros(2000), "default"
def read():
    return LINK, LOCK.locked(), OPTIONS.get("link"), len(TABLE), PASSWORD
"""


def test_what_was_changed_and_cannot_be_sent_is_refused_by_name(write, worker, monkeypatch):
    monkeypatch.setattr(pickling, "MOST_BYTES", 10_000)
    script = "from . import links\ndef change(lock):\n    links.LOCK = lock"
    links = (package := write(links=LINKS)).links
    assert worker.call(sent(links.read)) == (None, False, None, 2000, "default")
    write(script=script).script.change(threading.Lock())
    with socket.socket() as link:
        links.LINK = links.OPTIONS["link"] = link
        links.TABLE, links.PASSWORD = np.ones(2000), SECRET
        payload = sent(links.read)
    assert SECRET.encode() not in payload
    error = worker.refusal(payload).replace(f"{package.__name__}.", "")
    for part in (
        "links.LINK holds a socket",
        "links.LOCK holds a lock",
        "links.OPTIONS['link'] holds a socket",
        "links.TABLE takes more than",
        "links.PASSWORD looks like a credential",
        "Make each inside the function",
    ):
        assert part in error


VARIABLES = """
import os
from os import environ
AT_IMPORT, NAME = os.environ["AT_IMPORT"], "BY_NAME"
def read(name="RATE"):
    read = AT_IMPORT, os.getenv("PLAIN"), environ.get(NAME), os.getenv(f"APP_{name}")
    return *read, os.path.expandvars("$FOLDER/x"), os.getenv("CUDA_VISIBLE_DEVICES")
"""


def test_the_variables_that_code_reads_arrive_and_no_others(write, worker, monkeypatch):
    for name in ("AT_IMPORT", "PLAIN", "BY_NAME", "APP_RATE", "FOLDER", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("UNREAD", OTHER)
    read = write(variables=VARIABLES).variables.read
    assert OTHER.encode() not in sent(read)
    assert worker.call(sent(read)) == ("1", "1", "1", "1", "1/x", "own")
    monkeypatch.setenv("APP_RATE", "2")
    monkeypatch.delenv("PLAIN")
    assert worker.call(sent(read)) == ("1", None, "1", "2", "1/x", "own")


def test_a_function_that_holds_the_environment_takes_no_copy_of_it(worker, monkeypatch):
    monkeypatch.setenv("UNREAD", OTHER)
    environ = os.environ
    payload = sent(lambda: environ["CUDA_VISIBLE_DEVICES"])
    assert OTHER.encode() not in payload
    assert worker.call(payload) == "own"


READERS_OF_SECRETS = {
    "function": "def read(): return os.getenv('NAME')",
    "import": "HELD = os.environ['NAME']\ndef read(): return HELD",
    "lenient import": "HELD = os.getenv('NAME')\ndef read(): return HELD",
    "dict": "ALL = {'header': f\"as {os.getenv('NAME')}\"}\ndef read(): return ALL['header'][3:]",
}


@pytest.mark.parametrize("kind", READERS_OF_SECRETS)
def test_a_worker_uses_its_own_credential_or_refuses(kind, write, worker, monkeypatch):
    name = kind.upper().replace(" ", "_") + "_API_KEY"
    monkeypatch.setenv(name, SECRET)
    payload = sent(
        write(reader="import os\n" + READERS_OF_SECRETS[kind].replace("NAME", name)).reader.read
    )
    assert SECRET.encode() not in payload
    error = worker.refusal(payload)
    assert name in error and "env_vars" in error and SECRET not in error
    worker.set_variable(name, "the worker's")
    assert worker.call(payload) == "the worker's"


def test_a_credential_that_only_the_driver_uses_is_neither_sent_nor_missed(
    write, worker, monkeypatch
):
    monkeypatch.setenv("TRACKER_API_KEY", SECRET)
    source = "import os\nALL = {'key': os.getenv('TRACKER_API_KEY'), 'rate': 0}\n"
    config = write(config=source + "def read(): return ALL['rate']").config
    config.ALL |= {"rate": 7, "password": OTHER}
    payload = sent(config.read)
    assert SECRET.encode() not in payload and OTHER.encode() not in payload
    assert worker.call(payload) == 7


PARSED = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=int, required=True)
parser.add_argument("--api-key")
ARGS = parser.parse_args()
def at_top(): return ARGS.rate
def inside(): return parser.parse_args().rate
def key_at_top(): return ARGS.api_key
def key_inside(): return parser.parse_args().api_key
"""


def test_the_command_line_arrives_without_its_credentials(write, worker, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--rate", "7", "--api-key", SECRET])
    parsed = write(parsed=PARSED).parsed
    assert parsed.ARGS.api_key == SECRET
    for fn in parsed.at_top, parsed.inside:
        assert SECRET.encode() not in sent(fn)
        assert worker.call(sent(fn)) == 7
    assert "ARGS.api_key looks like a credential" in worker.refusal(sent(parsed.key_at_top))
    assert "--api-key" in worker.refusal(sent(parsed.key_inside))


FLAGS = """
from absl import flags
FLAGS = flags.FLAGS
flags.DEFINE_integer("settings_width", 0, "", lower_bound=0)
DEPTH = flags.DEFINE_integer("settings_depth", 0, "")
def read():
    return FLAGS.settings_width, DEPTH.value, FLAGS.settings_of_script
"""


def test_absls_flags_arrive_wherever_they_were_defined(write, worker):
    from absl import flags
    from absl.testing import flagsaver

    with flagsaver.flagsaver():
        read = write(defined=FLAGS).defined.read
        flags.DEFINE_string("settings_of_script", "", "")
        flags.FLAGS(
            ["train.py", "--settings_width=7", "--settings_depth=8", "--settings_of_script=a"]
        )
        assert worker.call(sent(read)) == (7, 8, "a")
        values, values.settings_width = flags.FLAGS, 9
        assert worker.call(sent(lambda: values.settings_width)) == 9


def test_a_pinned_function_keeps_its_settings_for_a_call_and_then_notices_a_change(write, worker):
    package = write(config=CONFIG, model="from . import config\ndef read(): return config.RATE")
    pinned = serialization.PinnedFunction(package.model.read, "model_fn")
    sent(pinned)
    package.config.RATE = 7
    assert worker.call(sent(pinned)) == 0
    pinned.pause()
    package.config.CFG.rate = 1
    assert not pinned.has_changed()
    pinned.pause()
    package.config.RATE = 8
    assert pinned.has_changed()
    assert worker.call(sent(pinned)) == 8


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("AWS_SECRET_ACCESS_KEY", "x", True),
        ("HF_TOKEN", "x", True),
        ("DB_PASS", "x", True),
        ("SLACK_TOKEN", "a1b2c3d4e5f6g7h8i9", True),
        ("DATABASE", "postgres://me:word@host/db", True),
        ("ANYTHING", "ghp_" + "a" * 36, True),
        ("PAD_TOKEN", "<pad>", False),
        ("MAX_TOKENS", "20000", False),
        ("LABEL_KEY", "median_house_value_2020", False),
        ("TOKENIZER", "bert-base-uncased", False),
        ("DATA", "s3://bucket/2024/train", False),
    ],
)
def test_credentials_are_told_from_settings(name, value, expected):
    assert is_secret(name, value) == expected

"""`raydist run` runs a script as Python does."""

import argparse
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from raydist import cli
from raydist.runtime import connection, ray_compat

SHOWS_ITSELF = """
    '''Its docstring.'''
    import atexit, pickle, sys
    import beside

    class Own:
        pass

    print(sys.argv, __name__, __file__, __doc__, __spec__, sys.path[0], input(), sorted(globals()))
    print({"tensorflow", "keras", "tf_keras"} & set(sys.modules))
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
"""


def both_ways(tmp_path, body):
    """Returns the exit status, stdout and stderr under `raydist run`, and under Python."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code/beside.py").touch()
    (tmp_path / "code/train.py").write_text(textwrap.dedent(body))
    line = ["code/train.py", "--workers", "x", "--", "-h"]
    options = {"cwd": tmp_path, "input": "typed\n", "capture_output": True, "text": True}
    done = [
        subprocess.run([sys.executable, *start, *line], **options)
        for start in (["-m", "raydist", "run", "--workers", "3"], [])
    ]
    # A shell shows a signal's number in this way.
    statuses = [each.returncode if each.returncode >= 0 else 128 - each.returncode for each in done]
    return [(status, each.stdout, each.stderr) for status, each in zip(statuses, done, strict=True)]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        pytest.param("(lambda: {}['key'])()", 1, marks=pytest.mark.slow),
        pytest.param("raise KeyboardInterrupt", 130, marks=pytest.mark.slow),
        pytest.param("if", 1, marks=pytest.mark.slow),
    ],
)
def test_a_script_sees_and_ends_as_under_python(tmp_path, ending, status):
    ours, pythons = both_ways(tmp_path, f"{SHOWS_ITSELF}    {ending}\n")
    assert ours == pythons
    assert ours[0] == status


@pytest.mark.slow
def test_a_script_sets_up_tensorflow_before_it_imports_it(tmp_path):
    body = """
    import os, sys
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones")])
    print(type(model).__module__, model.predict([[2.0]], verbose=0))
    model.evaluate([[2.0]], [[2.0]])
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(body))
    command = [sys.executable, "-m", "raydist", "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "tf_keras.src.engine.sequential [[2.]]\n")
    log, _, traceback = done.stderr.partition("Traceback (most recent call last):\n")
    assert log.count("raydist: predict runs in this process where it is too small") == 1
    assert traceback.startswith(f'  File "{tmp_path}/train.py", line 8')
    assert os.path.dirname(cli.__file__) + os.sep not in traceback


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, {"num_workers": 2}),
        ({"gpus": 4}, {"num_workers": 4, "use_gpu": True, "resources_per_worker": {"GPU": 1}}),
        (
            {"gpus": 8, "workers": 2},
            {"num_workers": 2, "use_gpu": True, "resources_per_worker": {"GPU": 4}},
        ),
        ({"tpu": True}, {"use_tpu": True}),
    ],
)
def test_the_options_choose_the_workers(options, fields):
    given = argparse.Namespace(**{"workers": None, "gpus": None, "tpu": False} | options)
    assert cli._scaling_fields(given) == fields


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([], "run needs a script"),
        (["python", __file__], "can't read the script 'python'"),
        (["--workers", "0", __file__], "--workers must be a whole number, 1 or more"),
        (["--workers", "3", "--gpus", "4", __file__], "can't be divided evenly"),
        (["--workers", "2", "--tpu", __file__], "Leave out --workers"),
    ],
)
def test_a_bad_command_is_refused(line, message, capsys):
    assert cli.main(["run", *line]) == 1
    assert message in capsys.readouterr().err


def test_only_the_scripts_own_lines_go_to_stdout(monkeypatch, capsys):
    worker = ray_compat.ray_worker
    monkeypatch.setattr(worker, "print_worker_logs", worker.print_worker_logs)
    monkeypatch.setattr("builtins.print", print)  # Ray wraps it when it first prints.
    ray_compat.keep_stdout_for_script()
    for source in {"pid": "raylet"}, {"pid": 1, "actor_name": "worker"}:
        line = {"lines": [f"from {source['pid']}"], "is_err": False, **source}
        worker.print_to_stdstream(line, ignore_prefix=False)
    out, err = capsys.readouterr()
    assert out == "from 1\n"
    assert "from raylet" in err


def test_the_scripts_handler_of_sigterm_outlasts_rays_start(monkeypatch):
    monkeypatch.setattr(connection.ray, "is_initialized", lambda: False)
    monkeypatch.setattr(connection, "_start", lambda: signal.signal(signal.SIGTERM, sys.exit))
    before = signal.signal(signal.SIGTERM, max)
    connection.connect()
    assert signal.signal(signal.SIGTERM, before) is max

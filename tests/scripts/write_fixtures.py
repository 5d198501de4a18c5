"""Has a release store the jobs of `released.SCRIPTS`, its exports and its manual's samples.

    PYTHONPATH=<checkout of the release>:$PWD/tests python tests/scripts/write_fixtures.py <its commit>

Whatever is in that release's folder of `tests/fixtures` is replaced.
"""

import contextlib
import json
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import ray
import released
from ray.train import ScalingConfig

import raydist
from raydist.checkpoint import arrays

CHECKOUT = Path(raydist.__file__).parents[1]


class SameCode(raydist.Hook):
    """Fails if a worker has imported another raydist than the driver."""

    def begin(self, context):
        def imported(_):
            return sys.modules["raydist"].__file__

        actors = getattr(context._executor.group, "_actors", [])
        found = ray.get([each.__ray_call__.remote(imported) for each in actors]) if actors else []
        assert set(found) <= {raydist.__file__}, found
        print(f"{len(found)} workers run {CHECKOUT}")


def write_csv(folder):
    table, lines = released.columns(), []
    for at, (a, y) in enumerate(zip(table["a"], table["y"], strict=True)):
        size = "" if at % 9 == 4 else str(a).replace(".", ",")
        place = ["café", "hôtel", "forêt", "", "café"][at % 5]
        lines.append(f"{size};{place};{'élevé' if y > 0.5 else 'moyen' if y > -0.5 else 'bas'}")
    folder.mkdir(parents=True)
    for part, half in enumerate([lines[:24], lines[24:]]):
        text = "\n".join(["size;place;level", *half, ""])
        (folder / f"{part}.csv").write_text(text, encoding="latin-1")


def write_job(folder, name, script):
    """Returns how it ends, once the release itself is seen to get there from the stopped job."""
    scaling = ScalingConfig(num_workers=script.workers) if script.workers else None

    def run(model_dir, stop=None):
        return script.run(model_dir, scaling=scaling, hooks=[released.Watch(stop), SameCode()])

    weights, figures = run(folder / "finished" / name)
    with contextlib.suppress(KeyboardInterrupt):
        run(folder / "stopped" / name, script.stop)
        raise AssertionError(f"{name} was not stopped")
    with tempfile.TemporaryDirectory() as scratch:
        again, _ = run(shutil.copytree(folder / "stopped" / name, Path(scratch, name)))
    for ours, theirs in zip(again, weights, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6, equal_nan=False)
    return {"figures": figures, "weights": [each.tolist() for each in weights]}


def write_exports(folder):
    with tempfile.TemporaryDirectory() as scratch:
        job = shutil.copytree(folder / "finished/csv", Path(scratch, "job"))
        trainer = raydist.Trainer(released.places, job)
        trainer.export(folder / "exports/saved_model")
        trainer.export(folder / "exports/model.keras")


def write_json(path, content):
    lines = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in sorted(content.items()))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def check_nothing_names_this_machine(folder):
    paths = [CHECKOUT, released.FIXTURES.parents[1], sys.prefix, tempfile.gettempdir()]
    words = [*(re.escape(f"{each}/") for each in paths), rf'"{re.escape(socket.gethostname())}"']
    for file in filter(Path.is_file, folder.rglob("*")):
        found = re.search("|".join(words).encode(), file.read_bytes())
        assert not found, f"{file} holds {found[0]}"


def main(commit):
    folder = released.FIXTURES / commit
    assert released.FIXTURES.parents[1] != CHECKOUT, "This is not the release's raydist."
    shutil.rmtree(folder, ignore_errors=True)
    write_csv(folder / "data")
    write_json(folder / "samples.json", released.samples(CHECKOUT))
    ends = {}
    for name, script in released.SCRIPTS.items():
        # So that each worker writes its own share, as those of a large model do.
        with mock.patch.object(
            arrays, "SMALL_BYTES", 0 if name == "sharded" else arrays.SMALL_BYTES
        ):
            ends[name] = write_job(folder, name, script)
    write_json(folder / "ends.json", ends)
    write_exports(folder)
    check_nothing_names_this_machine(folder)


if __name__ == "__main__":
    # Ray's workers import from the driver's folder first, so that must not be a checkout.
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        main(sys.argv[1])

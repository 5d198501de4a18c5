"""Whether a `model_dir` can be written, and whether every node can read the input."""

import uuid
from collections.abc import Sequence

import pyarrow as pa
import ray

from raydist.data.sources.files import find_files
from raydist.doctor.nodes import ANSWER_SECS, Examiner
from raydist.doctor.report import Findings
from raydist.errors import RaydistError
from raydist.util import outputs, paths
from raydist.util.redact import redacted

_ACCESS = "Check the bucket's name, and give the machine's role or service account access to it."
_SHARE = "Put the input in a bucket, or in a folder that all nodes mount."


def check(
    report: Findings, examiners: Sequence[Examiner], model_dir: str | None, inputs: Sequence[str]
) -> None:
    if not (model_dir or inputs):
        report.say("storage is not checked: give --model-dir or --input")
    if model_dir:
        _check_model_dir(report, examiners, paths.lasting(model_dir))
    for location in inputs:
        # As a job's driver would, since other nodes have another working directory.
        location = location if "://" in location else paths.resolve(location)[1]
        _check_read(report, examiners, location, paths.shown(location))


def _check_model_dir(report: Findings, examiners: Sequence[Examiner], model_dir: str) -> None:
    shown = paths.shown(model_dir)
    probe = paths.join(model_dir, f"doctor-{uuid.uuid4().hex}")
    is_bucket = "://" in model_dir and not model_dir.startswith("file://")
    try:
        outputs.write(probe, b"raydist doctor")
        filesystem, path = paths.resolve(probe)
        try:
            find_files([model_dir])
            # Only the driver needs a model_dir, but a bucket is there to be reached from anywhere.
            if is_bucket:
                _check_read(report, examiners, probe, shown)
        finally:
            filesystem.delete_file(path)
    except (OSError, pa.ArrowException, RaydistError) as error:
        fix = _ACCESS if is_bucket else "Choose a folder that this user may write to."
        report.problem(f"{shown} can't be a model_dir: {redacted(str(error))} {fix}")
    else:
        lasts = "" if is_bucket else " (a folder of this machine is lost with it)"
        report.say(f"this machine writes, lists and deletes in {shown}{lasts}")


def _check_read(report: Findings, examiners: Sequence[Examiner], location: str, shown: str) -> None:
    refs = [each.actor.call.remote(_why_unread, location) for each in examiners]
    ready, _ = ray.wait(refs, num_returns=len(refs), timeout=ANSWER_SECS)
    causes = [ray.get(ref) if ref in ready else "It gets no answer." for ref in refs]
    for cause in dict.fromkeys(filter(None, causes)):
        ips = [each.ip for each, its in zip(examiners, causes, strict=True) if its == cause]
        advice = _ACCESS if "://" in location else _SHARE
        report.problem(f"{', '.join(ips)} can't read {shown}: {cause} {advice}")
    if not any(causes):
        report.say(f"every node reads {shown}")


def _why_unread(location: str) -> str | None:
    try:
        find_files([location])[0].codec()
    except (OSError, pa.ArrowException, RaydistError) as error:
        return redacted(str(error))
    return None

"""A process that opens and calls serialized functions, as a warm worker does, but with no Ray."""

import os
import pickle
import subprocess
import sys
import traceback

from raydist.errors import ConfigError


class Elsewhere:
    """It has none of the variables or folders that a test adds after it has started."""

    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "own"},
        )
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def _ask(self, request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def call(self, payload):
        outcome, result = self._ask(payload)
        assert outcome == "returned", result
        return result

    def refusal(self, payload):
        outcome, result = self._ask(payload)
        assert outcome == "refused", result
        return result

    def set_variable(self, name, value):
        self._ask({name: value})


def answer(request):
    try:
        if isinstance(request, dict):
            return "returned", os.environ.update(request)
        return "returned", pickle.loads(request).open()()
    except ConfigError as error:
        return "refused", str(error)
    except Exception:
        return "failed", traceback.format_exc()


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):
        pickle.dump(answer(pickle.load(sys.stdin.buffer)), replies)
        replies.flush()

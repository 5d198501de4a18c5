"""Takes the secrets out of URIs in any text that is shown or stored."""

import re

MASK = "***"
_URI = re.compile(r"""([A-Za-z][A-Za-z0-9+.-]*://)([^\s'"]*)""")
_OPTION = re.compile(r"(?i)([?&][^=&]*(?:sig|secret|token|key|password|credential)[^=&]*=)[^&]*")
_HOST_AND_PORT = re.compile(r"[^:@/]*:\d+/")


def redacted(text: str) -> str:
    return _URI.sub(lambda found: found[1] + _redacted(found[1].lower(), found[2]), text)


def _redacted(scheme: str, rest: str) -> str:
    authority = rest.partition("/")[0]
    # A secret may hold a slash, so it runs to the last "@". A bucket has no port to take it for.
    has_password = ":" in authority and (scheme == "s3://" or not _HOST_AND_PORT.match(rest))
    if "@" in rest and (has_password or (scheme.startswith("http") and "@" in authority)):
        rest = f"{MASK}@{rest.rpartition('@')[2]}"
    # An option's value may be a URI too.
    return redacted(_OPTION.sub(rf"\g<1>{MASK}", rest))

"""Recognizes credentials, and takes those in URIs out of any text that is shown or stored."""

import re

MASK = "***"
_URI = re.compile(r"""([A-Za-z][A-Za-z0-9+.-]*://)([^\s'"]*)""")
_OPTION = re.compile(r"(?i)([?&][^=&]*(?:sig|secret|token|key|password|credential)[^=&]*=)[^&]*")
_HOST_AND_PORT = re.compile(r"[^:@/]*:\d+/")
_SECRET_NAME = re.compile(
    r"(?i)secret|passw(or)?d|passphrase|credential|authorization|(api|access|private)_?key"
    r"|(^|auth_?|access_?|api_?|hf_?)token$|_(pass|pwd)$"
)
# These also name plain settings, such as `PAD_TOKEN` and `LABEL_KEY`, so the value decides.
_AMBIGUOUS_NAME = re.compile(r"(?i)(token|key|auth|cookie|pat|sas|dsn|webhook(_url)?)s?(_|$)")
_RANDOM = re.compile(r"(?=[A-Za-z+=-]*\d)(?=[\d+=-]*[A-Za-z])[A-Za-z\d+=-]{16}")
_SECRET_VALUE = re.compile(
    r"PRIVATE KEY-----|\bBearer \S{8}|\beyJ[\w-]{8,}\.[\w-]{8}|(?i:password|accountkey)=\S"
    r"|\b(AKIA|ASIA|AIza|gh[pousr]_|github_pat_|glpat-|hf_|sk-(\w+-)*|xox[a-z]-)[A-Za-z\d]{16}"
)


def is_secret(name: str, value: str) -> bool:
    """Returns whether a setting looks like a credential, by its name or by its value."""
    is_random = _AMBIGUOUS_NAME.search(name) and _RANDOM.search(value)
    is_in_uri = "://" in value and redacted(value) != value
    looks_secret = (
        _SECRET_NAME.search(name) or is_random or is_in_uri or _SECRET_VALUE.search(value)
    )
    return bool(value and looks_secret)


def redacted(text: str) -> str:
    """Returns the text with the credentials in its URIs masked."""
    return _URI.sub(lambda found: found[1] + _redacted(found[1].lower(), found[2]), text)


def _redacted(scheme: str, rest: str) -> str:
    """Masks the credentials in `rest`, which is the part of a URI after its scheme."""
    authority = rest.partition("/")[0]
    # A secret may hold a slash, so it runs to the last "@". In S3, a colon never starts a port.
    has_password = ":" in authority and (scheme == "s3://" or not _HOST_AND_PORT.match(rest))
    if "@" in rest and (has_password or (scheme.startswith("http") and "@" in authority)):
        rest = f"{MASK}@{rest.rpartition('@')[2]}"
    # An option's value may be a URI too.
    return redacted(_OPTION.sub(rf"\g<1>{MASK}", rest))

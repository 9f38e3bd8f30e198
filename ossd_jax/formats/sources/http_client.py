"""HTTP GET requests with timeouts and retries. No error or log record holds the credentials of a URL."""

import functools
import http
import math
import os
import time
from collections.abc import Callable

import requests

from ossd_jax.errors import InputError, NetworkError
from ossd_jax.formats.sources.credentials import redact_logs

redact_logs("urllib3")

RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 2, 4)
_DEFAULT_TIMEOUT_SECONDS = 15.0
_MAX_RETRY_AFTER_SECONDS = 60
_TRANSIENT_STATUSES = (408, 425, 429)
_ACCESS_HINT = "; check the credentials, or sign the URL again if it has expired"
_STATUS_HINTS = {401: _ACCESS_HINT, 403: _ACCESS_HINT}


class HttpStatusError(NetworkError):
    """The server refused a request with a status that a retry would not change, such as 403 or 404."""


def get_timeout() -> float:
    """Returns how many seconds a server may send nothing: `OSSD_HTTP_TIMEOUT`, or the default."""
    text = os.environ.get("OSSD_HTTP_TIMEOUT") or str(_DEFAULT_TIMEOUT_SECONDS)
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"OSSD_HTTP_TIMEOUT must be a number of seconds above 0, got {text!r}")


@functools.cache
def _get_session(process_id: int) -> requests.Session:
    """Returns the session of `process_id`. A forked process must not share the connections of its parent."""
    session = requests.Session()
    # Byte ranges would refer to the compressed body.
    session.headers.update({"Accept-Encoding": "identity", "User-Agent": "ossd-jax"})
    return session


def _describe_status(status: int) -> str:
    phrase = http.HTTPStatus(status).phrase if status in http.HTTPStatus else ""
    return f"HTTP {status} {phrase}".strip()


def _describe_exception(error: requests.RequestException) -> str:
    """Returns the cause of `error` in words of our own or of the operating system, since its message has the URL."""
    cause: BaseException = error
    while inner := cause.__cause__ or cause.__context__:
        cause = inner
    if isinstance(error, requests.Timeout) or isinstance(cause, TimeoutError):
        return f"timeout: no data from the server for {get_timeout():g} s"
    if isinstance(error, requests.exceptions.SSLError):
        return f"TLS error: {getattr(cause, 'verify_message', None) or 'the handshake failed'}"
    if isinstance(error, requests.TooManyRedirects):
        return "too many redirects"
    return f"connection failed: {getattr(cause, 'strerror', None) or 'closed before the response was complete'}"


def _parse_retry_after(response: requests.Response) -> int:
    text = response.headers.get("Retry-After", "")
    return min(int(text), _MAX_RETRY_AFTER_SECONDS) if text.isdecimal() else 0


def fetch_url[Result](
    url: str, label: str, read_response: Callable[[requests.Response], Result], *, byte_range: range | None = None
) -> Result:
    """Requests `url` and returns `read_response(response)`. A transient failure of either is retried.

    Args:
        url: The URL, with any credentials.
        label: What error messages call it.
        read_response: Consumes a successful response, whose body is not yet downloaded.
        byte_range: The bytes to request. None is the whole file.
    """
    headers = {"Range": f"bytes={byte_range[0]}-{byte_range[-1]}"} if byte_range else {}
    timeout = get_timeout()
    for delay in (*RETRY_DELAYS_SECONDS, None):
        retry_after = 0
        try:
            with _get_session(os.getpid()).get(url, headers=headers, timeout=timeout, stream=True) as response:
                if response.ok:
                    return read_response(response)
                status = response.status_code
                reason = _describe_status(status)
                if status < 500 and status not in _TRANSIENT_STATUSES:
                    raise HttpStatusError(f"{label}: {reason}{_STATUS_HINTS.get(status, '')}")
                retry_after = _parse_retry_after(response)
        except InputError:
            raise
        except ValueError:  # The base class of every error about a malformed URL.
            raise InputError(f"{label}: not a valid URL; percent-encode any special characters") from None
        except requests.RequestException as error:
            reason = _describe_exception(error)
        if delay is not None:
            time.sleep(max(delay, retry_after))
    raise NetworkError(f"{label}: {reason} ({len(RETRY_DELAYS_SECONDS) + 1} attempts)")

"""Removal of credentials from URLs, and from the messages and log records of libraries that quote URLs.

A user name, a password, a query, a fragment and the options of `/vsicurl?` all count as credentials.
"""

import logging
import re
import urllib.parse

# The second alternative is a password with an unescaped `/`, `?` or `#`, which would otherwise pass for a port.
_USERINFO_PATTERN = re.compile(r"(?<=://)(?:[^/?#\s]*@|[^/?#\s:\[]*:(?!\d+[/?#}])\S*@)")
# In `/vsizip/{/vsicurl/URL}/member`, the brace ends the query.
_LOCATION_QUERY_PATTERN = re.compile(r"[?#][^}]*")
_OPTIONS_PATTERN = re.compile(r"/vsicurl\?([^}]*)")
_MESSAGE_QUERY_PATTERN = re.compile(r"(?<=\S)\?[^\s'\"]*[^\s'\",.:]")
_MIN_SECRET_LENGTH = 4

_query_tails: set[str] = set()


def redact_location(location: str) -> str:
    """Returns the URL or `/vsi` path `location` without its credentials."""

    def replace_options(match: re.Match[str]) -> str:
        return "/vsicurl/" + dict(urllib.parse.parse_qsl(match[1])).get("url", "")

    location = _OPTIONS_PATTERN.sub(replace_options, location)
    return _LOCATION_QUERY_PATTERN.sub("", _USERINFO_PATTERN.sub("", location))


def register_location(location: str) -> None:
    """Makes `redact_message` remove what follows a slash in the query of `location`: GDAL takes it for a file name."""
    query = location.partition("?")[2].partition("}")[0]
    tail = query.rpartition("/")[2]
    if "/" in query and len(tail) >= _MIN_SECRET_LENGTH:
        _query_tails.add(tail)


def redact_message(message: str) -> str:
    """Returns `message` without the credentials of any URL in it."""
    message = _MESSAGE_QUERY_PATTERN.sub("", _USERINFO_PATTERN.sub("", message))
    for tail in tuple(_query_tails):
        message = message.replace(tail, "")
    return message


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redact_message(record.getMessage())
    record.args = ()
    return True


def redact_logs(library: str) -> None:
    """Applies `redact_message` to the records of all loggers of the imported package `library`."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == library:
            logging.getLogger(name).addFilter(_redact_record)

"""fsspec's file system for HTTP, set up for large downloads, and to tell a failure from an absence."""

import contextlib
import posixpath
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import aiohttp
import tenacity
from fsspec.implementations.http import HTTPFileSystem

_SILENCE = aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=300)  # Only a server that is silent times out.
_LOST = (aiohttp.ServerConnectionError, aiohttp.ClientOSError, aiohttp.ClientPayloadError, ConnectionResetError)
_LONGEST_WAIT = 300  # Seconds.
FIRST_WAIT = 0.5
_DEEPEST = 32  # Folders in a URL. Linux follows 40 symbolic links, so a loop of them gets this far.
_KINDS = ("directory", "file")
_NO_PLACES = ("mailto:", "javascript:", "tel:")  # fsspec takes such links for the names of files.


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status == 429 or error.status >= 500
    if isinstance(error, aiohttp.ClientConnectorError):  # A wrong host, port or certificate stays wrong.
        return isinstance(error.os_error, ConnectionResetError)
    return isinstance(error, _LOST)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    headers = getattr(state.outcome and state.outcome.exception(), "headers", None) or {}
    asked = headers.get("Retry-After", "")
    return min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else FIRST_WAIT * 2 ** (state.attempt_number - 1)


# Around whole operations and not requests, since a connection may be lost in the middle of a reply.
_retried = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(6),
    wait=_seconds_to_wait,
    reraise=True,
)


async def _client(**_: object) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(trust_env=True, timeout=_SILENCE, headers={"Accept-Encoding": "identity"})


def _resolved(path: str) -> str:
    """Returns a URL's path without `.`, `..` and a closing slash."""
    with_dots = re.sub("%2[eE]", ".", path)
    return posixpath.normpath(f"/{with_dots.lstrip('/')}").rstrip("/")


def _entry(folder: str, link: str) -> str | None:
    """Returns the URL of the file or subfolder that a link names, or None if it leads to the folder or out of it."""
    parts, root = urlsplit(link), _resolved(urlsplit(folder).path)
    path = _resolved(parts.path)
    if not path.startswith(f"{root}/") or path.removeprefix(f"{root}/").startswith(_NO_PLACES):
        return None
    if parts.path.endswith(("/", "/.", "/..")):
        return parts._replace(path=f"{path}/", query="", fragment="").geturl()
    return parts._replace(path=path, fragment="").geturl()


class Web(HTTPFileSystem):
    def __init__(self) -> None:
        super().__init__(get_client=_client)

    @_retried
    async def _info(self, url: str, **options: object) -> dict[str, object]:
        try:
            return await super()._info(url, **options)
        except FileNotFoundError as error:  # fsspec raises it for any failure.
            if error.__cause__ is None or getattr(error.__cause__, "status", None) in (404, 410):
                raise
            raise error.__cause__ from None

    @_retried
    async def _ls(self, url: str, detail: bool = True, **options: object) -> Sequence[str | dict[str, str | None]]:
        """Lists a folder. fsspec's own appends each link as it is written, and so takes `./` for a subfolder."""
        if urlsplit(url).path.count("/") > _DEEPEST:
            raise ValueError(f"a link leads back to its own folder, so name the files. {_DEEPEST} folders deep: {url}")
        links = await super()._ls(url, detail=False, **options)
        names = sorted({entry for link in links if (entry := _entry(url, link))})
        if not detail:
            return names
        return [{"name": name, "size": None, "type": "directory" if name.endswith("/") else "file"} for name in names]

    async def _walk(
        self, path: str, maxdepth: int | None = None, *, detail: bool = True, **options: object
    ) -> AsyncIterator[object]:
        """Walks a folder. fsspec's own skips one that it cannot list, and keeps only one of en/a.txt and fr/a.txt."""
        entries: Sequence[Any] = await self._ls(path, **options)
        folders, files = ({own["name"]: own for own in entries if own["type"] == kind} for kind in _KINDS)
        yield (path, folders, files) if detail else (path, list(folders), list(files))
        for folder in folders if maxdepth != 1 else ():
            deeper = self._walk(folder.rstrip("/"), maxdepth and maxdepth - 1, detail=detail, **options)
            async with contextlib.aclosing(deeper) as levels:  # type: ignore[type-var]
                async for level in levels:
                    yield level

    @_retried
    def download(self, url: str, target: BinaryIO, *, is_gzip: bool) -> None:
        """Fetches a file. A gzip file stays compressed, even if the server calls that its `Content-Encoding`."""
        target.seek(0)
        target.truncate()
        self.get_file(url, target, auto_decompress=not is_gzip)

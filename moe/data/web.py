"""fsspec's file system for HTTP, set up for large downloads, and to tell a failure from an absence."""

import contextlib
from collections.abc import AsyncIterator
from typing import BinaryIO

import aiohttp
from aiohttp_retry import ExponentialRetry, RetryClient
from fsspec.implementations.http import HTTPFileSystem

_SILENCE = aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=300)  # Only a server that is silent times out.
_LONGEST_WAIT = 300  # Seconds.
FIRST_WAIT = 0.5


class _Patience(ExponentialRetry):
    def get_timeout(self, attempt: int, response: aiohttp.ClientResponse | None = None) -> float:
        asked = "" if response is None else response.headers.get("Retry-After", "")
        return min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else FIRST_WAIT * 2 ** (attempt - 1)


class _Client(RetryClient):
    @property
    def _connector(self) -> aiohttp.BaseConnector | None:
        """What fsspec closes once its loop has ended."""
        return self._client.connector


async def _client(**_: object) -> RetryClient:
    session = aiohttp.ClientSession(trust_env=True, timeout=_SILENCE, headers={"Accept-Encoding": "identity"})
    retries = _Patience(attempts=6, statuses={429}, exceptions={aiohttp.ServerConnectionError})
    return _Client(session, retry_options=retries)


class Web(HTTPFileSystem):
    def __init__(self) -> None:
        super().__init__(get_client=_client)

    async def _info(self, url: str, **options: object) -> dict[str, object]:
        try:
            return await super()._info(url, **options)
        except FileNotFoundError as error:  # fsspec raises it for any failure.
            if error.__cause__ is None or getattr(error.__cause__, "status", None) in (404, 410):
                raise
            raise error.__cause__ from None

    async def _walk(self, path: str, *arguments: object, **options: object) -> AsyncIterator[object]:
        """fsspec would pass over a folder that it cannot list."""
        async with contextlib.aclosing(super()._walk(path, *arguments, **options, on_error="raise")) as levels:
            async for level in levels:
                yield level

    def download(self, url: str, target: BinaryIO, *, is_gzip: bool) -> None:
        """Some servers call a gzip file's own compression its `Content-Encoding`."""
        self.get_file(url, target, auto_decompress=not is_gzip)

"""The objects under one `s3://` or `gs://` URL."""

import contextlib
import datetime
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, cast

from moe.errors import RunError, UsageError, import_extra

if TYPE_CHECKING:
    from obstore import UpdateVersion
    from obstore.store import ObjectStore

RETRIES = 4  # Of one request, within a few seconds.
PART_BYTES = 8 << 20
_SCHEME = re.compile(r"(s3|gs):/+", re.IGNORECASE)  # `Path` makes one slash of the two.


class BucketError(RunError):
    """A request to a bucket has failed."""


class Conflict(BucketError):
    """An object is not the one that a conditional write expected."""


class Object(NamedTuple):
    content: bytes
    tag: str  # It changes with the content.
    written: datetime.datetime


def is_bucket(place: str | os.PathLike[str]) -> bool:
    return bool(_SCHEME.match(os.fspath(place)))


def checked_url(place: str | os.PathLike[str]) -> str:
    """Returns the one spelling of a bucket's URL."""
    scheme, _, rest = os.fspath(place).partition(":")
    bucket, *folders = [part for part in rest.split("/") if part] or [""]
    # The message leaves the URL out, since it may hold a secret.
    if not re.fullmatch(r"\w[\w.-]*", bucket) or "?" in rest or {".", ".."} & {*folders}:
        raise UsageError(
            f"Write the URL as {scheme}://BUCKET/FOLDER, without '..' or a query. "
            "Keys and the endpoint come from the environment."
        )
    return "/".join([f"{scheme.lower()}:/", bucket, *folders])


def _tag(e_tag: str | None) -> str:
    return (e_tag or "").strip('"')


def _cause(error: Exception) -> str:
    """Returns why a request failed, without the server's reply, which can quote the keys that signed it."""
    text = str(error).partition("Debug source")[0]
    words = re.sub(r"(?<=//)[^/\s]*@|(?<=\S)\?\S*", "", re.split(r"[<{\n]", text)[0]).strip(" :.")
    return f"{words}: {code[1]}" if (code := re.search(r"<Code>(\w+)</Code>", text)) else words


class Bucket:
    """Reads and writes objects by their keys below `url`. A server that is silent for `patience` seconds has failed."""

    def __init__(self, url: str, patience: int = 120) -> None:
        self.url = url
        self._library = import_extra("obstore", url, "buckets")
        scheme, _, bucket, *folders = url.split("/")
        with self._explained():
            kind = self._library.store.S3Store if scheme == "s3:" else self._library.store.GCSStore
            self._store: ObjectStore = kind(
                bucket,
                prefix="/".join(folders) or None,
                client_options={"allow_http": True, "timeout": "1day", "read_timeout": f"{patience}s"},
                retry_config={"max_retries": RETRIES, "retry_timeout": datetime.timedelta(seconds=patience)},
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        errors = self._library.exceptions
        try:
            yield
        except (errors.PreconditionError, errors.AlreadyExistsError):
            raise Conflict(f"{self.url} was changed by another writer.") from None
        except (errors.PermissionDeniedError, errors.UnauthenticatedError) as error:
            raise BucketError(f"Cannot use {self.url}: {_cause(error)}. Check the keys in the environment.") from None
        except (errors.BaseError, FileNotFoundError) as error:
            raise BucketError(f"Cannot use {self.url}: {_cause(error)}.") from None

    def tags(self) -> dict[str, str]:
        """Returns the tag of each object that can be a file, by its key."""
        with self._explained():
            found = {meta["path"]: _tag(meta["e_tag"]) for batch in self._store.list() for meta in batch}
        for key in found:
            if key.startswith("/") or ".." in key.split("/"):
                raise UsageError(f"{self.url} holds {key!r}, which would lead out of its folder. Delete it.")
        folders = {str(parent) for key in found for parent in PurePosixPath(key).parents}  # Consoles make them objects.
        return {key: tag for key, tag in found.items() if key and key not in folders}

    def is_empty(self, but_for: str) -> bool:
        """Returns whether there is no other object. It lists only the first few."""
        with self._explained():
            return all(meta["path"] in ("", but_for) for meta in next(self._store.list(chunk_size=3), []))

    def read(self, key: str) -> Object | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            reply = self._store.get(key)
            meta = reply.meta
            return Object(bytes(reply.bytes()), _tag(meta["e_tag"]), meta["last_modified"])
        return None

    def download(self, key: str, target: Path) -> str | None:
        """Returns the tag of what it wrote to `target`, or None if the object has gone."""
        with target.open("wb") as file, self._explained(), contextlib.suppress(FileNotFoundError):
            reply = self._store.get(key)
            tag = _tag(reply.meta["e_tag"])
            file.writelines(reply.stream(PART_BYTES))
            return tag
        return None

    def write(self, key: str, content: bytes, replaces: str | None) -> str:
        """Writes an object if its tag is still `replaces`, or for None if there is none. Returns the new tag."""
        with self._explained():
            if replaces is None:
                return _tag(self._store.put(key, content, mode="create")["e_tag"])
            meta = self._store.head(key)  # Google's condition is a version, which no listing gives.
            if _tag(meta["e_tag"]) != replaces:
                raise Conflict(f"{self.url} was changed by another writer.")
            condition = {name: value for name, value in meta.items() if name in ("e_tag", "version") and value}
            return _tag(self._store.put(key, content, mode=cast("UpdateVersion", condition))["e_tag"])

    def write_parts(self, key: str, parts: Iterator[bytes]) -> str:
        """Writes a large object, which takes no condition. It appears only if `parts` ends without an error."""
        with self._explained():
            return _tag(self._store.put(key, parts, chunk_size=PART_BYTES, max_concurrency=4)["e_tag"])

    def delete(self, keys: list[str]) -> None:
        with self._explained():
            self._store.delete(keys)

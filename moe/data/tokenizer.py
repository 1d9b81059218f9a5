"""Finding and training a tokenizer of the `tokenizers` library."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe.buckets.client import is_bucket
from moe.buckets.mirror import address, local_path
from moe.errors import UsageError, first_line, import_extra
from moe.files import read_json, read_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BYTES, BPE = "bytes", "bpe"
BYTE_IDS = 256
BPE_END = "<|endoftext|>"
_BPE_SAMPLE = 50_000_000  # Bytes.
_MAX_FILE = 256 << 20


def _library() -> Any:
    library = import_extra("tokenizers", "data.tokenizer")
    if not hasattr(library.Tokenizer, "no_truncation"):
        raise UsageError("data.tokenizer needs tokenizers before 1.0. Run: pip install 'tokenizers<0.24'")
    return library


def find_tokenizer(name: str) -> Path:
    """Returns the `tokenizer.json` that a file, a folder or a model on the Hugging Face hub stands for."""
    if (path := local_path(name)).exists():
        return path / "tokenizer.json" if path.is_dir() else path
    if path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        fault = "is not the tokenizer of a run. Download it" if is_bucket(name) else "does not exist"
        raise UsageError(f"data.tokenizer: {address(path)} {fault}.")
    hub = import_extra("huggingface_hub", "data.tokenizer")
    try:
        return Path(hub.hf_hub_download(name, "tokenizer.json"))
    except Exception as error:
        raise UsageError(
            f"data.tokenizer={name!r} is not {BYTES}, {BPE} or a file, and the Hugging Face hub gave no tokenizer.json "
            f"for it: {type(error).__name__}, {first_line(error)}"
        ) from error


def folder_with(name: str, companions: Iterable[str]) -> Path:
    """Returns the tokenizer's folder. From the hub, it gets those of the `companions` that the model has."""
    file = find_tokenizer(name)
    if not is_bucket(name) and not Path(name).expanduser().exists():
        for companion in companions:
            # Offline, a cache may not know of a file that is absent. Only one that could change those tokens matters.
            if (error := _why_unknown(name, companion, file.parent.name)) and not _names_start_and_end(file.parent):
                raise UsageError(
                    f"The hub did not say whether {name} has a {companion}, which may name its start and end tokens: "
                    f"{type(error).__name__}, {first_line(error)} Try again, or set data.start_token and "
                    "data.end_token."
                ) from error
    return file.parent


def _why_unknown(name: str, file: str, revision: str) -> Exception | None:
    """Fetches a file from the hub. Returns the error, unless it is there now or known to be absent."""
    hub, errors = (import_extra(module, "data.tokenizer") for module in ("huggingface_hub", "huggingface_hub.errors"))
    try:
        if hub.try_to_load_from_cache(name, file, revision=revision) is None:
            hub.hf_hub_download(name, file, revision=revision)
    except errors.LocalEntryNotFoundError as error:  # That of an outage, and also of a mirror's plain 404.
        return None if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404 else error
    except errors.EntryNotFoundError:
        pass
    except Exception as error:
        return error
    return None


def _names_start_and_end(folder: Path) -> bool:
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    return all(config.get(f"{kind}_token_id") is not None for kind in ("bos", "eos"))


def read_tokenizer(path: Path) -> "Tokenizer":
    return parse_tokenizer(read_text(path, _MAX_FILE), str(path))


def parse_tokenizer(text: str, source: str) -> "Tokenizer":
    library = _library()
    try:
        tokenizer = library.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more exact.
        raise UsageError(f"{source} is no tokenizer.json: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # Text that spells a special token stays text.
    return tokenizer


def are_alike(one: Path | None, other: Path | None) -> bool:
    """Tells whether two files hold one tokenizer, however they are laid out. None stands for bytes."""
    if one is None or other is None:
        return one == other
    return read_tokenizer(one).to_str() == read_tokenizer(other).to_str()


def vocab_size(tokenizer: "Tokenizer") -> int:
    return max(tokenizer.get_vocab().values(), default=0) + 1


def size_of(name: str | None, bpe_size: int) -> int:
    if name is None or name == BYTES:
        return BYTE_IDS
    return bpe_size if name == BPE else vocab_size(read_tokenizer(find_tokenizer(name)))


def train_bpe(passages: Iterable[str], text_bytes: int, size: int) -> "Tokenizer":
    """Trains a byte-level BPE, which can spell anything, on an evenly spread sample, which keeps memory flat."""
    library = _library()
    byte_level = library.pre_tokenizers.ByteLevel
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[BPE_END], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(itertools.islice(passages, 0, None, 1 + text_bytes // _BPE_SAMPLE), trainer)
    return tokenizer

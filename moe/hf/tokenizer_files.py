"""An export's tokenizer, and a run's start and end tokens, in the files where `transformers` looks for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from moe.data import special_tokens as specials
from moe.data.tokenizer import read_tokenizer
from moe.errors import import_extra
from moe.files import read_json, write_json
from moe.hf import hub

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_AS_IT_IS = {"tokenizer_class": "PreTrainedTokenizerFast"}  # Another class would rebuild it in its family's style.


def keep_as_it_is(export: Path) -> None:
    if (export / "tokenizer.json").exists():
        _update(export / "tokenizer_config.json", _AS_IT_IS)


def allow_length(export: Path, context: int) -> None:
    """Raises the tokenizer's limit, which would truncate to a context that has since been extended."""
    file = export / "tokenizer_config.json"
    limit = read_json(file).get("model_max_length") if file.exists() else None
    if isinstance(limit, int) and limit < context:
        _update(file, {"model_max_length": context})


def write_those_of_run(run: Path, export: Path, *, reads_bytes: bool) -> dict[str, object]:
    """Writes a run's special tokens into the export's copies of its files. Returns the keys for `config.json`."""
    file = run / "tokenizer.json"
    tokenizer = read_tokenizer(file) if file.exists() else None
    if reads_bytes and tokenizer is None:
        write_json(export / "tokenizer.json", hub.BYTE_TOKENIZER)
    keep_as_it_is(export)  # As the run read it.
    special_tokens = specials.of_folder(run, tokenizer)
    if special_tokens.before is None:
        return {}
    inherited = specials.declared_ids(run, "eos", tokenizer)
    stops = [id_ for id_ in dict.fromkeys([special_tokens.end, *inherited]) if id_ is not None]
    ids: dict[str, object] = {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    names: dict[str, object] = {}
    # A chat template may spell out the tokens that the source names, so those stay unless the run chose others.
    keeps_its_name = tokenizer and special_tokens.end in inherited and specials.named_ids(run, "eos", tokenizer)
    if tokenizer and special_tokens.end is not None and not keeps_its_name:
        names["eos_token"] = tokenizer.id_to_token(special_tokens.end)
    # Version 1 taught no model how a document begins, so one that was imported begins as it was published.
    is_of_version_1 = read_json(run / "run.json").get("documents", {}).get("version", 1) == 1
    is_imported = bool(hub.lasting_keys(run))
    if not (is_of_version_1 and is_imported):
        ids["bos_token_id"] = special_tokens.before
        if tokenizer and (special_tokens.start is not None or not is_imported):
            names["bos_token"] = tokenizer.id_to_token(special_tokens.before)
        if tokenizer:
            _begin_texts_with(special_tokens.start, tokenizer, export)

    _update(export / "generation_config.json", ids)
    if tokenizer:
        _update(export / "tokenizer_config.json", names)
    if (export / "special_tokens_map.json").exists():
        _update(export / "special_tokens_map.json", names)
    return ids


def _begin_texts_with(start: int | None, tokenizer: "Tokenizer", export: Path) -> None:
    before, _ = specials.added_by(tokenizer)
    if before == ([] if start is None else [start]):
        return
    processors = import_extra("tokenizers.processors", "Saving a tokenizer")
    if start is None:
        tokenizer.post_processor = processors.TemplateProcessing(single="$A")
    else:
        special = {"id": "start", "ids": [start], "tokens": [tokenizer.id_to_token(start)]}
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[special])
    tokenizer.save(str(export / "tokenizer.json"))
    _update(export / "tokenizer_config.json", {"add_bos_token": start is not None})


def _update(path: Path, changes: Mapping[str, object]) -> None:
    write_json(path, {**(read_json(path) if path.exists() else {}), **changes})

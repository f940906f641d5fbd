"""The stored forms of a sample and of a result, shared by jobs, the journal, results and exports.

These are released formats: every later release must load what an earlier one wrote. A container
has its own version number, and stores each media file once, under its SHA-256 hash.
"""

lazy from ldai._storage.migration import migrate_sample
lazy from ldai._storage.results import dump_result, load_result
lazy from ldai._storage.samples import (
    decode_media,
    dump_sample,
    dump_variables,
    encode_media,
    get_media_hashes,
    load_sample,
)

__all__ = [
    "decode_media",
    "dump_result",
    "dump_sample",
    "dump_variables",
    "encode_media",
    "get_media_hashes",
    "load_result",
    "load_sample",
    "migrate_sample",
]

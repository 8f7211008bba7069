"""Escaping against CSV formula injection, and its inverse.

Text that a spreadsheet would evaluate is prefixed with an apostrophe. So is text that already looks
escaped, which makes the round trip lossless.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_FORMULA = r"^'*\s*[-+=@]"
_SIGNED_NUMBER = r"^'*\s*[-+][$€£¥]?([\d.,\s\x{a0}]*(\d[eE][-+]?\d+)?)[%$€£¥]?\s*$"
_IS_FORMULA_PREFIX = np.isin(np.arange(256), list(b"'-+=@ \t\n\f\r"))  # indexed by byte value


def escape_formulas(text: pa.StringArray) -> pa.StringArray:
    if _has_no_formulas(text):
        return text
    return pc.if_else(_are_formulas(text), pc.binary_join_element_wise("'", text, ""), text)


def unescape_formulas(text: pa.StringArray) -> pa.StringArray:
    if not has_character(text, "'"):
        return text
    escaped = pc.and_(pc.starts_with(text, "'"), _are_formulas(text))
    return pc.if_else(escaped, pc.utf8_slice_codeunits(text, 1), text)


def has_character(text: pa.StringArray, character: str) -> bool:
    """Whether any cell contains the ASCII `character`, in one scan of the data buffer."""
    return bool((_get_buffers(text)[0] == ord(character)).any())


def _are_formulas(text: pa.StringArray) -> pa.BooleanArray:
    has_prefix = pc.match_substring_regex(text, _FORMULA)
    return pc.and_not(has_prefix, pc.match_substring_regex(text, _SIGNED_NUMBER))


def _has_no_formulas(text: pa.StringArray) -> bool:
    """Fast path: whether only plain negative numbers start with a formula prefix.

    Regex matching on every column would take longer than reading and writing the file.
    """
    data, offsets = _get_buffers(text)
    is_candidate = offsets[:-1] < offsets[1:]
    first = data[offsets[:-1][is_candidate]]
    is_prefix = _IS_FORMULA_PREFIX[first]
    if not is_prefix.any():
        return True
    is_candidate[is_candidate] = is_prefix
    subset = text.filter(is_candidate)
    data, _ = _get_buffers(subset)
    is_digit = (data == ord(".")) | ((data >= ord("0")) & (data <= ord("9")))  # or "."
    return bool((first[is_prefix] == ord("-")).all() and np.count_nonzero(~is_digit) == len(subset))


def _get_buffers(text: pa.StringArray) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return the concatenated bytes of all cells, and each cell's offset into them."""
    _, offset_buffer, data = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, 4 * text.offset)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]

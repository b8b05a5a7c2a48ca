"""Finds the sums in a kernel's PTX whose rounding is left to ptxas."""

import re

# Without a rounding mode, ptxas may fuse either of these with the other.
_PRODUCT = re.compile(r"\bmul(?:\.ftz)?\.f32\s+(%\w+),")
_SUM = re.compile(r"\b(?:add|sub)(?:\.ftz)?\.f32\s+%\w+,\s*(\S+),\s*(\S+);")
_COPY = re.compile(r"\b(?:neg|mov)(?:\.ftz)?\.[fb]32\s+(%\w+),\s*(%\w+);")


def fusable_sums(ptx: str) -> int:
    """Those that take a product as it is, or negated. Two kernels with one could round the same source differently."""
    products = set(_PRODUCT.findall(ptx))
    for to, source in _COPY.findall(ptx):
        if source in products:
            products.add(to)
    return sum(not products.isdisjoint(operands) for operands in _SUM.findall(ptx))

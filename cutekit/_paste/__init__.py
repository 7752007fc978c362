"""Finding what a log, a compiler's error or a piece of source says about layouts.

_scan walks the text, and reads each printed layout with core's notation and each spelled one with _source.
_printouts rebuilds MMA and copy atoms from their fields, and _failures answers the DSL's error messages.
"""

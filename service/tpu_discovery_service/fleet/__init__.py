"""Immutable values and the rules of resolution. No I/O, no Flask, no Google."""

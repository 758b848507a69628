"""Makes text from outside safe for a terminal or a log."""


def printable(text: str) -> str:
    """Return `text` on one line, with control characters and other invisible ones spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in " ".join(text.split()))

"""Bytes, for people."""


def size_text(size: float) -> str:
    """Three digits, in the decimal unit that suits them."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"

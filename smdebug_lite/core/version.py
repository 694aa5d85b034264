"""The package's version, and that of the files it writes."""

VERSION = "0.1.0"

# Raise this only together with a reader for every earlier number. smdebug's own runs count as 0.
FORMAT_VERSION = 1

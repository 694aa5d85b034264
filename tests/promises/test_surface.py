"""A program that was written against a release keeps working."""

from tests.promises.surface import lines, pinned


def test_the_public_surface_is_as_pinned():
    present = set(lines())
    assert not sorted(pinned() - present), "Programs that use these would break."
    assert not sorted(present - pinned()), "To make these public: python -m tests.promises.surface"

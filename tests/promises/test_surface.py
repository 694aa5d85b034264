"""A program that was written against a release keeps working."""

from tests.promises.surface import lines, pinned, shown


def test_the_public_surface_is_as_pinned():
    assert not sorted(pinned() - set(lines())), "Programs that use these would break."
    assert not sorted(shown() - pinned()), "To pin these: python -m tests.promises.surface"

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.storage.background import Ring
from tests.scripts import run_script


@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 5)), max_size=60))
def test_live_leases_never_overlap_and_an_empty_ring_lends_everything(moves):
    ring, live = Ring(1024), []
    for number, (size, release) in enumerate(moves):
        if release < len(live):
            live.pop(release)[0].release()
        if lease := ring.take(size):
            assert len(lease.memory) == size
            lease.memory[:] = number
            live.append((lease, number))
        else:
            assert live
        assert all((lease.memory == mark).all() for lease, mark in live)
    for lease, _ in live:
        lease.release()
    assert ring.take(1024) and not ring.take(1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's madvise")
def test_a_forked_child_does_not_share_the_ring(tmp_path):
    source = """
        import os
        from smdebug_lite.storage.background import Ring

        lease = Ring(1 << 20).take(100)
        lease.memory[:] = 7
        if os.fork():
            os.wait()
        print(lease.memory.max())
    """
    assert run_script(tmp_path, source)[0].split() == ["0", "7"]

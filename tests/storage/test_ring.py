from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.storage.ring import Ring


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

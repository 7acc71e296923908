from isv_lens.core.progress import progress_bar


def test_a_bar_stops_at_its_total():
    with progress_bar("Working", 0.3, True) as bar:
        for _ in range(4):
            bar.update(0.1)
        assert bar.n == 0.3

from types import SimpleNamespace

from univ_ray import terminal


def test_a_second_stage_of_the_same_name_is_timed_from_its_own_start(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(terminal, "time", clock)
    progress = terminal.Progress()
    for seconds, part in [(60, 0.25), (120, 0.75), (180, 0), (240, 0.25), (300, 0.5)]:
        clock.monotonic = lambda now=seconds: now
        progress.show(0, [("train", part)])
    lines = capsys.readouterr().err.splitlines()
    assert lines[1].endswith("train 75% about 0:30 left")
    assert lines[4].endswith("train 50% about 2:00 left")

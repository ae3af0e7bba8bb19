from tiny import tiny_policy

from rlkit import LocalEngine
from rlkit.engines import Request, Sampling


def test_many_aborts_pass_over_the_rows_once_and_a_request_may_come_back(monkeypatch):
    engine = LocalEngine(tiny_policy())
    asked = [Request([4, 5, i], 6, i, Sampling(ignore_eos=True)) for i in range(5)]
    expected, scans, retire = engine.generate(asked)[0], [], engine.decoder.retire
    monkeypatch.setattr(engine.decoder, "retire", lambda requests: scans.append(1) or retire(requests))
    for request in asked:
        engine.add(request)
    engine.step()
    for request in asked:
        engine.abort(request)
    engine.add(asked[0])
    finished = [(request, drawn.ids) for _ in range(8) for request, drawn in engine.step()]
    assert finished == [(asked[0], expected.ids)]
    assert len(scans) == 2  # The aborted ones, and the one that finished.

import random
import time

from tests.protocol.calls import inputs, refused, streaming


def step(triton, model, id, x, start=False, end=False):
    result = triton.infer(model, inputs(x=[[x]]), sequence_id=id, sequence_start=start, sequence_end=end)
    return result.as_numpy("y")[0].tolist()


def test_interleaved_sequences_keep_their_own_two_states(triton):
    """Every request is sent before any answer is read, so those of one sequence wait for each other."""
    generator, ids, length = random.Random(0), [1, 2, "1", "a/b", 2**63 - 1], 8
    order = generator.sample(ids * length, len(ids) * length)
    states, sent, expected = {}, dict.fromkeys(ids, 0), []
    with streaming(triton) as reply:
        for id in order:
            x, (total, product) = generator.randint(1, 5), states.get(id, (0, 1))
            states[id], sent[id] = [total + x, product * x], sent[id] + 1
            expected.append(states[id])
            flags = {"sequence_start": sent[id] == 1, "sequence_end": sent[id] == length}
            triton.async_stream_infer("recurrent", inputs(x=[[x]]), sequence_id=id, **flags)
        assert [reply()[0].as_numpy("y")[0].tolist() for _ in order] == expected
    with refused("INVALID_ARGUMENT", "sequence 1 is not open"):
        step(triton, "recurrent", 1, 1)


def test_an_expired_sequence_leaves_nothing_to_inherit(triton):
    assert step(triton, "brief", 7, 5, start=True) == [5, 0]
    time.sleep(0.5)
    with refused("INVALID_ARGUMENT", "after 0.2 s idle"):
        step(triton, "brief", 7, 1)
    assert step(triton, "brief", 7, 1, start=True) == [1, 0]


def test_a_failure_keeps_the_state_and_a_new_start_or_a_reload_drops_it(triton):
    step(triton, "recurrent", 9, 3, start=True)
    with refused("INVALID_ARGUMENT", "input 'x'"):
        triton.infer("recurrent", inputs(x=[[1, 2]]), sequence_id=9)
    assert step(triton, "recurrent", 9, 2) == [5, 6]
    assert step(triton, "recurrent", 9, 2, start=True) == [2, 2]
    triton.load_model("recurrent")
    with refused("INVALID_ARGUMENT", "not open"):
        step(triton, "recurrent", 9, 2)


def test_open_sequences_are_bounded(triton):
    for id in (1, 2):
        step(triton, "few", id, id, start=True)
    with refused("UNAVAILABLE", "2 sequences are open"):
        step(triton, "few", 3, 1, start=True)
    assert step(triton, "few", 2, 1, end=True) == [3, 0]
    assert step(triton, "few", 3, 1, start=True) == [1, 0]


def test_state_is_hidden_from_clients(triton):
    metadata = triton.get_model_metadata("few")
    assert [each.name for each in (*metadata.inputs, *metadata.outputs)] == ["x", "y"]
    assert triton.get_model_config("few").config.HasField("sequence_batching")


def test_control_inputs(triton):
    def call(id, **flags):
        return triton.infer("controlled", inputs(x=[0]), sequence_id=id, **flags).as_numpy("y").item()

    assert [call(100, sequence_start=True), call(100), call(100, sequence_end=True)] == [101, 100, 110]
    for id in ("text", 2**40):
        with refused("INVALID_ARGUMENT", "does not fit the type of input 'id'"):
            call(id, sequence_start=True, sequence_end=True)

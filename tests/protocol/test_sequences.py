"""Sequences as config.pbtxt describes them. tests/server/test_behaviour.py has what every protocol shares."""

import random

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


def test_state_is_hidden_from_clients(triton):
    metadata = triton.get_model_metadata("by_settings")
    assert [each.name for each in (*metadata.inputs, *metadata.outputs)] == ["x", "y"]
    assert triton.get_model_config("by_settings").config.HasField("sequence_batching")


def test_dims_size_the_state_where_the_network_and_the_request_do_not(triton):
    x = inputs(x=[[[1, 2]], [[3, 4]]])
    triton.infer("sized", x, sequence_id=1, sequence_start=True)
    result = triton.infer("sized", x, sequence_id=1, sequence_end=True)
    assert result.as_numpy("y").tolist() == [[[-2, -4]] * 3, [[-6, -8]] * 3]


def test_control_inputs(triton):
    def call(id, **flags):
        return triton.infer("controlled", inputs(x=[0]), sequence_id=id, **flags).as_numpy("y").item()

    assert [call(100, sequence_start=True), call(100), call(100, sequence_end=True)] == [101, 100, 110]
    for id in ("text", 2**40):
        with refused("INVALID_ARGUMENT", "does not fit the type of input 'id'"):
            call(id, sequence_start=True, sequence_end=True)

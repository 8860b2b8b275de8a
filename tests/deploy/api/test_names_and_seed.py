"""What --served-model-name and --seed do to the answers."""

from tests.kit.routed import routed


def complete(client, **fields):
    body = {"prompt": "Hi", "max_tokens": 8, "temperature": 2, "ignore_eos": True} | fields
    return client.post("/v1/completions", json=body).json()


def test_any_served_name_will_do_and_replies_carry_the_first(text_model):
    with routed(text_model, served_model_name=["a", "b"]) as client:
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["a", "b"]
        assert client.get("/v1/models/b").json()["id"] == "b"
        assert complete(client, model="b")["model"] == "a"
        assert "'a' or 'b' is" in complete(client, model="c")["error"]["message"]


def test_a_servers_seed_repeats_its_answers_and_a_requests_seed_overrides_it(text_model):
    def texts(seed):
        with routed(text_model, seed=seed) as client:
            return [complete(client, seed=own)["choices"][0]["text"] for own in (None, None, 5)]

    first, again, other = texts(0), texts(0), texts(1)
    assert first == again
    assert len({*first[:2], *other[:2]}) == 4
    assert first[2] == other[2]

"""`ray up`, a lost node and `ray down`, on a head and two workers that are namespaces of one host.

sudo .venv/bin/python -m tests.e2e.three_nodes
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from tests.kit import tiny
from tests.kit.hub import by_module, files_in, write_in_files
from tests.kit.launched import Launched
from tests.kit.machines import network, obstacle
from tests.kit.rig import chat, replies
from tests.kit.server import wait_until

STAGE_LAYERS = [3, 5]
SHARDS = {
    "encoder": ["vision"],
    "stage-0": ["embed_tokens", 0, 1, 2],
    "stage-1": [3, 4, 5, 6, 7, "norm", "lm_head"],
    "drafter": ["norm"],
}
GREEDY = chat(tiny.WIDE, "?", max_tokens=40)
SEEDED = chat(tiny.TALL, "?", temperature=1, seed=7, max_tokens=450, ignore_eos=True)
PIECES_BEFORE_LOSS = 10


def main():
    if reason := obstacle():
        sys.exit(f"This cannot run here: {reason}")
    with network("head", "worker-1", "worker-2", "operator") as (*nodes, operator):
        cluster, expected = prepare(operator, nodes)
        try:
            check_ray_up(cluster)
            cached = check_downloads(cluster, {node.name: set() for node in nodes})
            check_answers(cluster, expected)
            check_nodes_keep_to_themselves(cluster)
            lost = check_a_stream_outlives_a_node(cluster, expected[-1].text)
            del cached[lost.name]
            check_downloads(cluster, cached)
            check_ray_down(cluster, [node for node in nodes if node is not lost])
        except Exception:
            print(cluster.logs(), file=sys.stderr)
            raise


def prepare(operator, nodes):
    """Also returns what one machine replies."""
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_idefics3(Path(folder, "model"))
        drafter = tiny.write_drafter(Path(folder, "drafter"))
        expected = replies([GREEDY, SEEDED], model, drafter, STAGE_LAYERS[:1])
        cluster = Launched(operator, nodes)
        cluster.change_settings(
            model=cluster.publish(write_in_files(model, Path(folder, "sharded"), by_module)),
            drafter=cluster.share(drafter),
            stage_layers=STAGE_LAYERS,
            mm_processor_kwargs={},
            host="0.0.0.0",
            placement_timeout=240,
        )
    return cluster, expected


def check_ray_up(cluster):
    started = time.monotonic()
    assert "Eyrie is serving" in cluster.ray("up", "--yes")
    say(f"ray up ended, serving, after {time.monotonic() - started:.0f} s")
    first, second = stage_nodes(cluster)
    assert first is not second, f"both stages are on {first.name}"
    say(f"The stages are on {first.name} and {second.name}")


def check_downloads(cluster, earlier):
    """Each node has the shards that it had, and those of its workers. Returns them."""
    expected = {name: set(shards) for name, shards in earlier.items()}
    (replica,) = cluster.ask("/cluster")["replicas"]
    for worker in replica["workers"]:
        stems = SHARDS[worker["name"]]
        expected[cluster.by_ray_id[worker["node"]].name] |= {f"{s}.safetensors" for s in stems}
    caches = {node.name: node.path(".cache/huggingface/hub") for node in cluster.nodes}
    found = {name: files_in(caches[name]) for name in expected}
    assert found == expected, found
    say(f"Each node has only its workers' shards: { ({n: len(s) for n, s in found.items()}) }")
    return found


def check_answers(cluster, expected):
    bodies = [GREEDY, SEEDED]
    answers = [cluster.ask("/v1/chat/completions", body) for body in bodies]
    assert [a["choices"][0]["message"]["content"] for a in answers] == [r.text for r in expected]
    refusal = cluster.operator.shell(cluster.request("/cluster", key="wrong") + " --include")
    assert refusal.startswith("HTTP/1.1 401"), refusal

    token_ids = cluster.python(f"""
import eyrie
client = eyrie.Client.connect("{cluster.head.address}:6379")
print([list(client.chat(body.pop("messages"), **body).token_ids) for body in {bodies}])
""")
    assert token_ids == [list(reply.token_ids) for reply in expected]
    say("HTTP and a handle give one machine's answers")


def check_nodes_keep_to_themselves(cluster):
    for node in cluster.nodes:
        assert not (contacts := cluster.outside_contacts(node)), f"{node.name} tried {contacts}"
    say("No Python process on a node tried an outside address")
    for node in cluster.nodes:
        secrets = "~/.ray/auth_token /tmp/ray/session_latest/logs/raylet.out"
        stranger = "setpriv --reuid 65534 --regid 65534 --clear-groups"
        readable = node.shell(f"ls {secrets} >&2 && ({stranger} head -c 9 -q {secrets} || true)")
        assert not readable, f"another user of {node.name} can read the token or the logs"
    say("Another user can read neither Ray's token nor its logs")


def check_a_stream_outlives_a_node(cluster, undisturbed):
    """Returns the node that was lost."""
    (coordinator,) = [n for n in cluster.nodes if "ray::ServeReplica" in str(n.programs())]
    victims = [node for node in stage_nodes(cluster) if node not in (coordinator, cluster.head)]
    assert victims, f"the stages are on the head and with the coordinator, on {coordinator.name}"
    victim = victims[-1]

    pieces, times = [], []
    request = cluster.request("/v1/chat/completions", SEEDED | {"stream": True})
    for line in cluster.operator.start(request).stdout:
        if line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            assert "error" not in event, event
            pieces.append(event["choices"][0]["delta"].get("content") or "")
            times.append(time.monotonic())
            if len(pieces) == PIECES_BEFORE_LOSS:
                victim.lose()
    assert "".join(pieces) == undisturbed
    pause = max(later - earlier for earlier, later in pairwise(times[PIECES_BEFORE_LOSS - 1 :]))
    assert pause > 1, "the answer was complete before the node was lost"
    survivors = stage_nodes(cluster)
    assert victim not in survivors
    say(
        f"{victim.name} was lost. The stream paused for {pause:.0f} s, and its text is the same. "
        f"The stages are now on {' and '.join(node.name for node in survivors)}"
    )
    return victim


def check_ray_down(cluster, nodes):
    assert all("raylet" in str(node.programs()) for node in nodes)
    started = time.monotonic()
    cluster.ray("down", "--yes")
    try:
        wait_until(lambda: not any(node.programs() for node in nodes), seconds=150)
    except AssertionError:
        raise AssertionError({node.name: node.programs() for node in nodes}) from None
    say(f"No process is left, {time.monotonic() - started:.0f} s after the start of ray down")


def stage_nodes(cluster):
    (replica,) = cluster.ask("/cluster")["replicas"]
    return [cluster.by_ray_id[w["node"]] for w in replica["workers"] if w["role"] == "stage"]


def say(text):
    print(text, flush=True)


if __name__ == "__main__":
    main()

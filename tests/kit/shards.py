"""A stage's shards as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor

from eyrie.actors.factory import load_worker
from eyrie.actors.local import LocalPipeline

_TIMEOUT_S = 120  # shards that make different calls would otherwise wait for ever


class ThreadedPipeline(LocalPipeline):
    """Only the thread that holds `turn` computes, since Triton's interpreter has global state."""

    def __init__(self, plan):
        self.turn, self.barrier = threading.Lock(), threading.Barrier(plan.num_shards)
        self.offers = [None] * plan.num_shards
        self.calls = []  # the leaders' collectives
        self._followers, self._following = ThreadPoolExecutor(plan.num_shards - 1), []
        super().__init__(plan)

    def run(self, command):
        try:
            return self._take_turns(super().run, command)
        finally:
            while self._following:
                self._following.pop().result()

    def _take_turns(self, job, *arguments):
        with self.turn:
            try:
                return job(*arguments)
            except BaseException:
                self.barrier.abort()
                raise

    def _load(self, plan, address):
        group = _Group(self, address.shard)
        return load_worker(plan, address, "local", self._post, lambda job: job(), group)

    def _post(self, to, message, tensors):
        if not to.shard:
            super()._post(to, message, tensors)
            return
        handle = self.by_address[to].handle
        self._following.append(self._followers.submit(self._take_turns, handle, message, tensors))


class _Group:
    def __init__(self, pipeline, rank):
        self._pipeline, self._rank = pipeline, rank

    def all_reduce(self, tensor):
        tensor.copy_(sum(self._exchange("all_reduce", tensor)))

    def broadcast(self, tensor):
        tensor.copy_(self._exchange("broadcast", tensor)[0])

    def _exchange(self, name, tensor):
        pipeline = self._pipeline
        assert tensor.is_contiguous()
        pipeline.calls += [name] * (self._rank == 0)
        pipeline.offers[self._rank] = name, tensor.clone()
        pipeline.turn.release()
        try:
            pipeline.barrier.wait(_TIMEOUT_S)
            offers = list(pipeline.offers)
            pipeline.barrier.wait(_TIMEOUT_S)
        finally:
            pipeline.turn.acquire()
        assert {(n, t.shape, t.dtype) for n, t in offers} == {(name, tensor.shape, tensor.dtype)}
        return [offer for _, offer in offers]

"""Works out what every worker will load, from the settings and the checkpoints' config files."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, Self

from eyrie.actors.adapter_choice import add_adapters, find_base_target
from eyrie.actors.drafter_choice import choose_drafter
from eyrie.cluster.cores import describe_cores, divide_cores
from eyrie.cluster.errors import SettingsError, StartupError
from eyrie.cluster.placement import WorkerGroup, assign_devices, check_worker_resources
from eyrie.cluster.scheduler.config import CacheGroup, SchedulerConfig
from eyrie.cluster.settings import NO_DRAFTER, Settings, TransportChoice
from eyrie.cluster.topology import DRAFTER, ENCODER, Address, balance_stages, split_layers
from eyrie.cluster.watchdog import TimeBudget
from eyrie.models.device import DeviceConfig
from eyrie.models.drafters.interface import DrafterPlan
from eyrie.models.errors import CheckpointError
from eyrie.models.footprint import Footprint
from eyrie.models.kv_layout import KVLayout
from eyrie.models.learning.plan import LearningPlan
from eyrie.models.loading.checkpoint import Checkpoint
from eyrie.models.loading.downloads import download
from eyrie.models.loading.hub import HubFile, Snapshot
from eyrie.models.multimodal import MultimodalModel
from eyrie.models.sharding import Sharding, possible_shard_counts
from eyrie.models.target import Target

PAGE_SIZE = 16
CPU_KV_BYTES, CPU_ENCODER_CACHE_BYTES = 1 << 30, 256 << 20
_SLOWEST_CPU, _SLOWEST_GPU = 2e9, 2e11  # multiply-adds per second
_MAX_PATCHES_PER_EMBEDDING = 16
_MAX_STATES_PER_SEQ = 4  # its own, and checkpoints of its images, its prompt and its answer
_MAX_COPY_LENGTH = 16


@dataclass(frozen=True)
class PipelinePlan:
    """Plain data. Each worker builds itself from its own copy."""

    target: Target
    drafter: DrafterPlan | None
    stages: tuple[range, ...]
    device_config: DeviceConfig
    scheduler_config: SchedulerConfig
    max_model_len: int
    image_settings: Mapping[str, Any]
    stage_cores: tuple[frozenset[int], ...] = ()
    gpus: tuple[WorkerGroup, ...] = ()
    transport: TransportChoice = "auto"
    footprints: Mapping[Address, Footprint] = field(default_factory=dict)  # see `with_footprints`
    max_encodable_embeddings: int | None = None  # what the encoders' GPUs have working memory for
    num_shards: int = 1  # of each stage
    kv_layout: KVLayout = field(init=False)  # of one shard

    def __post_init__(self) -> None:
        """Derive these here, so that the scheduler and the workers always agree on them."""
        drafter = self.drafter
        needs = (drafter.attention_range, drafter.kv_size_per_token) if drafter else ()
        caches = Sharding(size=self.num_shards).caches(self.target.spec.caches)
        layout = KVLayout.choose(caches, self.stages, *needs)
        groups = tuple(starmap(CacheGroup, layout.group_ranges))
        object.__setattr__(self, "kv_layout", layout)
        lookahead = drafter.lookahead if drafter else 1
        config = replace(self.scheduler_config, cache_groups=groups, lookahead=lookahead)
        config = replace(config, min_draft_slots=drafter.min_draft_slots if drafter else 0)
        config = replace(config, whole_image_tokens=self.target.whole_image_tokens)
        if not config.num_states and any(cache.state for cache in layout.caches):
            config = replace(config, num_states=1)
        object.__setattr__(self, "scheduler_config", config)

    @classmethod
    def build(cls, settings: Settings, num_gpus: int = 0) -> Self:
        """Refuse settings and checkpoints that cannot work. It downloads only adapters."""
        check_cores(settings)
        return cls.validate(settings, num_gpus).with_footprints()

    @classmethod
    def validate(cls, settings: Settings, num_gpus: int = 0) -> Self:
        """Make the plan without checking the target's tensors, unless it has adapters.

        Its cache sizes are provisional until the workers have loaded and their memory is measured.
        """
        model = Checkpoint.find(settings.target_name, settings.revision)
        target, own_drafter = find_base_target(model)
        spec = target.spec
        faults: list[Exception] = []
        with _noting(faults):
            sizes = settings.stage_layers or balance_stages(
                spec.layer_sizes, settings.num_stages, spec.last_cut
            )
            stages = split_layers(spec.num_layers, sizes, spec.last_cut)
        with _noting(faults):
            _check_shards(settings, target, num_gpus)
        with _noting(faults):
            drafter = choose_drafter(settings, target, own_drafter)
            if settings.learn_drafter:
                folder = Path(settings.learn_drafter).expanduser()
                drafter = LearningPlan.read(folder, target, drafter)
        with _noting(faults):
            device_config = _device_config_for(settings, target, on_gpus=num_gpus > 0)
        with _noting(faults):  # after the drafter has taken its target, so it stays unadapted
            target = add_adapters(settings, model, target)
        if (wanted := settings.max_model_len or spec.max_positions) > spec.max_positions:
            message = f"--max-model-len is {wanted}, but the model's limit is {spec.max_positions}"
            faults.append(StartupError(message))
        if faults:
            lines = (" ".join(str(fault).split()) for fault in faults)
            raise SettingsError("\n".join(lines)) if faults[1:] else faults[0]
        self = cls(
            target,
            drafter,
            stages,
            device_config,
            _scheduler_config_for(settings, drafter, on_gpus=num_gpus > 0),
            wanted,
            settings.image_settings,
            tuple(settings.stage_cores or ()),
            transport=settings.tensor_transport,
            num_shards=settings.tensor_parallel_size,
        )
        check_worker_resources(self.addresses, settings.worker_resources)
        if num_gpus:
            return replace(self, gpus=assign_devices(self.addresses, num_gpus))
        return self._with_cpu_pages(settings)

    def with_footprints(self) -> Self:
        """Build every worker's model with no data, to check it and to learn what it needs."""
        measure = partial(self.target.footprints, device_config=self.device_config)
        *leaders, encoder = measure([*self.stages, None], sharding=Sharding(0, self.num_shards))
        followers = []  # a stage's are so alike that one stands for them all
        if self.num_shards > 1:
            followers = measure(self.stages, sharding=Sharding(1, self.num_shards))
        footprints = {
            a: (followers if a.shard else leaders)[a.rank] if a.role == "stage" else encoder
            for a in self.addresses
            if a != DRAFTER
        }
        if self.drafter:
            load = partial(self.drafter.load, num_pages=1, page_size=1)
            try:
                footprints[DRAFTER] = self.target.footprint_of(load, self.device_config)
            except CheckpointError as error:
                raise CheckpointError(
                    f"cannot load the drafter {self.drafter.name}: {error}; "
                    f"--drafter {NO_DRAFTER} serves without it"
                ) from None
        return replace(self, footprints=footprints)

    def with_cache(self, num_pages: int, num_states: int) -> Self:
        scheduler_config = replace(
            self.scheduler_config, num_pages=num_pages, num_states=num_states
        )
        room = scheduler_config.max_request_tokens
        return replace(
            self, scheduler_config=scheduler_config, max_model_len=min(self.max_model_len, room)
        )

    def checked_against(self, settings: Settings) -> Self:
        if self.max_model_len < (settings.max_model_len or 2):
            raise StartupError(
                f"--kv-cache-memory-bytes {settings.kv_cache_memory_bytes} holds "
                f"{self.max_model_len} tokens, but {settings.max_model_len or 'at least 2'} are "
                "needed; raise it or lower --max-model-len"
            )
        return self

    def count_states(self, rooms: Mapping[WorkerGroup, int], max_model_len: int | None) -> int:
        """The slots for recurrent states, given the bytes that each group has for its cache.

        They get half of those, or less if one request of `max_model_len` needs more for its pages.
        """
        config = self.scheduler_config
        min_pages = config.pages_needed(max_model_len or 0)
        counts = [
            min(room // 2, room - min_pages * self.page_bytes(workers)) // slot_bytes
            for workers, room in rooms.items()
            if (slot_bytes := self.state_bytes(workers))
        ]
        return max(1, min(*counts, _MAX_STATES_PER_SEQ * config.max_num_seqs)) if counts else 0

    def fetch_here(self, addresses: Collection[Address]) -> None:
        """Download what these workers read and this node lacks, many files at a time."""
        files, model = self.weight_files(addresses), self.target.checkpoint
        tokenizer = model.tokenizer_source or model
        for source in {model.source, tokenizer.source, *(file.snapshot for file in files)}:
            if isinstance(source, Snapshot):
                source.fetch_small_files()
        download(files)

    @property
    def addresses(self) -> list[Address]:
        ranks = range(self.scheduler_config.num_encoders if self.target.vision else 0)
        leaders = (Address("stage", rank) for rank in range(len(self.stages)))
        stages = [shard for leader in leaders for shard in self.shards_of(leader)]
        encoders = [Address("encoder", rank) for rank in ranks]
        return encoders + stages + ([DRAFTER] if self.drafter else [])

    def shards_of(self, address: Address) -> list[Address]:
        """All the shards of the worker's stage. Any other worker is its own only shard."""
        count = self.num_shards if address.role == "stage" else 1
        return [address._replace(shard=shard) for shard in range(count)]

    def followers_of(self, address: Address) -> list[Address]:
        """The shards that this worker passes its batches on to."""
        return [] if address.shard else self.shards_of(address)[1:]

    def cores_of(self, address: Address) -> frozenset[int] | None:
        """The drafter shares the last stage's cores. Encoders are not pinned."""
        if address.role == "encoder" or not self.stage_cores:
            return None
        if address == DRAFTER:
            return self.stage_cores[-1]
        return divide_cores(self.stage_cores[address.rank], self.num_shards)[address.shard]

    def page_bytes(self, addresses: Collection[Address]) -> int:
        """The memory that one KV page takes on all these workers together."""
        stages = (self.stages[address.rank] for address in addresses if address.role == "stage")
        slot_bytes = sum(self.kv_layout.slot_bytes(layers, self.device_config) for layers in stages)
        if self.drafter and DRAFTER in addresses:
            sizes = self.drafter.kv_size_per_token, self.drafter.activation_size_per_token
            slot_bytes += self.device_config.cache_bytes(*sizes)
        return self.scheduler_config.page_size * slot_bytes

    def state_bytes(self, addresses: Collection[Address]) -> int:
        """The memory that one slot for a recurrent state takes on all these workers together."""
        sizes = self.scheduler_config.max_drafts, self.device_config.dtype
        stages = (self.stages[address.rank] for address in addresses if address.role == "stage")
        return sum(self.kv_layout.state_bytes(layers, *sizes) for layers in stages)

    def weight_bytes(self, addresses: Collection[Address]) -> int:
        """The least memory that these workers' weights take together."""
        return sum(self.footprints[address].weight_bytes for address in addresses)

    def weight_files(self, addresses: Collection[Address]) -> set[HubFile]:
        return {file for address in addresses for file in self.footprints[address].files}

    def time_budget(self, grace_s: float) -> TimeBudget:
        spec, rate = self.target.spec, _SLOWEST_GPU if self.gpus else _SLOWEST_CPU
        num_encoder_weights = self.footprints[ENCODER].num_weights if self.target.vision else 0
        return TimeBudget(
            grace_s,
            per_token=sum(spec.layer_costs) / rate,
            per_token_pair=2
            * sum(cache.heads.num_heads * cache.heads.head_dim for cache in spec.caches)
            / rate,
            per_image_embedding=_MAX_PATCHES_PER_EMBEDDING * num_encoder_weights / rate,
        )

    def vision_model(self) -> MultimodalModel | None:
        if self.target.vision is None:
            return None
        return self.target.vision(self.target.checkpoint, self.target.spec, self.image_settings)

    def max_image_embeddings(self, model: MultimodalModel) -> int:
        """The front end scales a larger image down, so an encoder never gets one."""
        embedding_bytes = model.embedding_size * self.device_config.dtype.itemsize
        num_cached = self.scheduler_config.encoder_cache_bytes // embedding_bytes
        num_encodable = self.max_encodable_embeddings or num_cached
        return max(1, min(num_cached, num_encodable, self.max_model_len))

    def _with_cpu_pages(self, settings: Settings) -> Self:
        """On CPUs, one memory budget covers the pages and the states of all the workers."""
        asked, memory = settings.kv_cache_memory_bytes, self.device_config.memory().total_bytes
        if asked and asked > memory:
            raise StartupError(
                f"--kv-cache-memory-bytes is {asked}, but the machine has {memory} bytes"
            )
        workers, budget = tuple(self.addresses), asked or CPU_KV_BYTES
        num_states = self.count_states({workers: budget}, settings.max_model_len)
        kv_bytes = max(0, budget - num_states * self.state_bytes(workers))
        sized = self.with_cache(kv_bytes // self.page_bytes(workers), num_states)
        return sized.checked_against(settings) if asked else sized


@contextmanager
def _noting(faults: list[Exception]) -> Iterator[None]:
    """Goes on after a refusal, so that the user learns of the others too."""
    try:
        yield
    except SettingsError as error:
        faults += map(SettingsError, error.faults)
    except (StartupError, CheckpointError) as error:
        faults.append(error)


def check_cores(settings: Settings) -> None:
    """Call it on the machine that the stages will run on."""
    for cores in settings.stage_cores or ():
        if absent := cores - (usable := frozenset(os.sched_getaffinity(0))):
            raise StartupError(
                f"--stage-cores names core {min(absent)}, "
                f"but this process may use only {describe_cores(usable)}"
            )


def _check_shards(settings: Settings, target: Target, num_gpus: int) -> None:
    count, possible = settings.tensor_parallel_size, possible_shard_counts(target.spec.caches)
    if count not in possible:
        raise StartupError(
            f"--tensor-parallel-size is {count}, which does not divide the heads of "
            f"{target.checkpoint.name}; the sizes that do are {', '.join(map(str, possible))}"
        )
    if count > 1 and 0 < num_gpus < (needed := count * settings.num_stages):
        source = "--num-gpus" if settings.num_gpus else "a replica's share of those that were found"
        raise StartupError(
            f"--tensor-parallel-size {count} with --pipeline-parallel-size {settings.num_stages} "
            f"needs {needed} GPUs, but {source} is {num_gpus}; lower those or --num-replicas, give "
            f"--num-gpus {needed} to wait for as many, or --num-gpus 0 to serve on the CPU"
        )


def _device_config_for(settings: Settings, target: Target, on_gpus: bool) -> DeviceConfig:
    if on_gpus:
        device_config = DeviceConfig.on_gpu(settings.dtype, cuda_graphs=not settings.enforce_eager)
    else:
        device_config = DeviceConfig.on_cpu(settings.dtype)
    device_config = device_config.with_kv_cache_dtype(settings.kv_cache_dtype)
    if device_config.has_fp8_kv and device_config.backend == "cpu":
        raise StartupError(
            f"--kv-cache-dtype is {settings.kv_cache_dtype}, but the CPU's kernels keep at least "
            "16 bits; give float16, or add --dtype float32 to try FP8 in plain torch"
        )
    stored = target.quantization.method if target.quantization else None
    if (wanted := settings.quantization) is None or wanted == stored:
        return device_config
    if wanted == "int8" or wanted == "fp8":
        return replace(device_config, quantization=wanted)
    raise StartupError(
        f"--quantization is {wanted}, but {target.checkpoint.name} is "
        + (f"quantised with {stored}; leave the flag out" if stored else "not quantised")
        + ". Only int8 and fp8 can be applied to a checkpoint as it is loaded"
    )


def _scheduler_config_for(
    settings: Settings, drafter: DrafterPlan | None, on_gpus: bool
) -> SchedulerConfig:
    num_tokens, encoder_cache_bytes = (2048, 1 << 30) if on_gpus else (256, CPU_ENCODER_CACHE_BYTES)
    draft_length = (settings.draft_length or drafter.max_draft_length) if drafter else 0
    copy_length = _MAX_COPY_LENGTH if settings.draft_length is None else settings.draft_length
    return SchedulerConfig(
        num_pages=1,
        page_size=PAGE_SIZE,
        encoder_cache_bytes=settings.encoder_cache_memory_bytes or encoder_cache_bytes,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or num_tokens,
        num_encoders=settings.num_encoders,
        num_speculative_tokens=draft_length,
        adaptive_draft_length=draft_length > 0 and settings.draft_length is None,
        enable_prefix_caching=settings.enable_prefix_caching,
        prompt_lookup=settings.prompt_lookup and copy_length > 0,
        max_copy_length=copy_length,
        step_cost_tokens=64 if on_gpus else 4,
        may_defer_drafter=not settings.learn_drafter,
    )
